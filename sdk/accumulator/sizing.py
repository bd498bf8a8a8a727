"""How large the next batch is, where `batch_size` is not given.

Batches start small, so that a quiet producer holds little memory and a full batch leaves early.
They double while full ones are queueing, and halve when they leave less than half full.
"""

from ..completion import Completion

FIRST_SIZE = 16 << 10
#: However many queues share the memory.
LEAST_SIZE = 1 << 10


class BatchSizer:
    """For the batches of one queue, or for those of a topic's records that have no key."""

    def __init__(self, first: int, largest: int) -> None:
        self.size = first
        self._first = first
        self._largest = largest
        self._last_full: Completion | None = None

    def filled(self, completion: Completion) -> None:
        if self._last_full is not None and not self._last_full.done:
            self.size = min(2 * self.size, self._largest)
        self._last_full = completion

    def left_early(self, used: int) -> None:
        if 2 * used < self.size:
            self.size = max(self.size // 2, self._first)


def fair_share(memory: int, queues: int) -> int:
    """The largest batch, as a power of two, of which each of these queues can have two."""
    size = LEAST_SIZE
    while size * queues <= memory // 4:
        size *= 2
    return size
