"""What `forebay tune` runs on: the real accumulator, fed a sample on simulated time."""
