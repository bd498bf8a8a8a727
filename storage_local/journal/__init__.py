"""Open batches live in a mapped file, so that they outlive their process. See docs/journal.md."""
