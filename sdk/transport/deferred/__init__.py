"""What a local target does beside appending: delays, transactions and other writers' leavings."""
