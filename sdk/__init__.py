"""Forebay's producer."""
