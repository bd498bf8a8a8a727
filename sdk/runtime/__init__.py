"""Threads, clocks and waits. Nothing here knows of records."""
