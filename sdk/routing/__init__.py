"""Choosing a queue for each record."""
