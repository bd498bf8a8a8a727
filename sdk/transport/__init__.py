"""Carrying sealed batches to a target."""
