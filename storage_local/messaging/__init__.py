"""Delayed messages, transactions and named readers, built on what a Store offers anyone."""
