"""Keep a spool within its size, though other processes write and trim it too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from storage_local import StoreError

if TYPE_CHECKING:
    from ...accumulator.batch import ProducerBatch

#: A process measures again once it has written this share of the cap.
_SHARE = 1 / 64


class Cap:
    def __init__(self, max_bytes: int, measure: Callable[[], int]) -> None:
        self._max_bytes = max_bytes
        self._measure = measure
        self._used = 0
        self._unmeasured = max_bytes

    def start_drain(self) -> None:
        """Call before `admit`, when all that it has let through before is written."""
        if self._unmeasured >= self._max_bytes * _SHARE:
            with suppress(StoreError):  # the append will meet this too, and report it
                self._used, self._unmeasured = self._measure(), 0

    def admit(self, batches: Sequence["ProducerBatch"]) -> int:
        """How many of these fit. An empty spool takes one batch of any size."""
        for count, batch in enumerate(batches):
            batch.compress()
            size = batch.size if batch.compressed is None else len(batch.compressed)
            if self._used and self._used + size > self._max_bytes:
                self._unmeasured = self._max_bytes
                return count
            self._used += size
            self._unmeasured += size
        return len(batches)
