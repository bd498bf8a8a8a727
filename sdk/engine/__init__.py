"""What both facades run on: the lock, the sender thread and the waits."""
