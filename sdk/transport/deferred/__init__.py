"""A local target's delayed and transactional messages. No thread runs until there are any."""
