"""Forebay's embedded store: an append-only log of Kafka record batches in a directory."""
