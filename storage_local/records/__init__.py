"""The Kafka record batch, format 2. Nothing here does I/O."""
