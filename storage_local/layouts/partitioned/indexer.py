"""Makes the entries of a segment's indexes.

Both follow from the log alone, entry for entry. So any writer can carry on from any other, and
two that write the same entry write the same bytes to the same place.

This runs for every batch, so it is compiled. `indexer.pxd` gives it C types.
"""

from collections.abc import Iterable

from ...records.header import Summary
from ...topics import INT64_MAX
from ..segment import age_start_after
from .index import INT32_MAX, NO_TIMESTAMP, OFFSET_ENTRY, TIME_ENTRY

_INTERVAL = 4096  # bytes of log between index entries, as in Kafka


class Indexer:
    """Follows a segment batch by batch, and gathers the index entries that are not yet written."""

    def __init__(self, base: int) -> None:
        self.base = base
        self.size = 0
        self.next_offset = base
        self.first_timestamp = NO_TIMESTAMP
        self.max_timestamp = NO_TIMESTAMP
        self.offset_of_max = base
        self.indexed_position = 0
        self.indexed_timestamp = NO_TIMESTAMP
        self.offset_entries = bytearray()
        self.time_entries = bytearray()

    def add(
        self, batches: Iterable[Summary], max_bytes: int = INT32_MAX, max_age: int = INT64_MAX
    ) -> int:
        """Take batches until one belongs in a new segment, and return how many were taken."""
        taken = 0
        position = self.size
        for size, last_offset, timestamp in batches:
            first = self.first_timestamp
            if not position:
                self.first_timestamp = timestamp
            elif position + size > max_bytes or last_offset - self.base > INT32_MAX:
                break
            elif not (0 <= first <= timestamp and timestamp - first <= max_age):
                if (since := age_start_after(first, timestamp, max_age)) is None:
                    break
                self.first_timestamp = since
            if timestamp > self.max_timestamp:
                self.max_timestamp = timestamp
                self.offset_of_max = last_offset
            if position - self.indexed_position > _INTERVAL:
                self.offset_entries += OFFSET_ENTRY.pack(last_offset - self.base, position)
                self.indexed_position = position
                self.index_time()
            position += size
            self.next_offset = last_offset + 1
            taken += 1
        self.size = position
        return taken

    def index_time(self) -> None:
        """Add a time entry if the largest timestamp has risen.

        Call it also when sealing a segment, so that the last entry has the largest timestamp.
        """
        if self.max_timestamp > self.indexed_timestamp:
            self.time_entries += TIME_ENTRY.pack(self.max_timestamp, self.offset_of_max - self.base)
            self.indexed_timestamp = self.max_timestamp
