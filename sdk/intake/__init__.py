"""send() for both facades: its arguments become a draft, and the draft is offered."""
