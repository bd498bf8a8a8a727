"""Gathering records into batches. No clock, no network, no lock: `now` is an argument."""
