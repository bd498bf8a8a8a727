"""Wakes one waiting thread. The compiled twin is bell.pyx, which can also wait without sleeping."""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Bell:
    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        """End the current or the next wait. It takes no lock, so a signal handler may call it."""
        self._rings.put(None)

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._rings.get(True, seconds)
        while not self._rings.empty():
            self._rings.get()

    def hover(self) -> bool:
        """Stay awake for a moment, without the GIL, for a ring that is expected at once.

        Sleeping and being woken can take longer than writing a record. Returns whether it has rung.
        """
        return not self._rings.empty()
