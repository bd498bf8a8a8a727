"""A segment's sparse .index and .timeindex, in Kafka's format, and how they are searched."""

import struct
from bisect import bisect_right

from ...io.fs import FileSystem

OFFSET_ENTRY = struct.Struct(">ii")  # a batch's last offset minus the segment's base; its position
TIME_ENTRY = struct.Struct(">qi")  # the largest timestamp so far; the batch that first had it
NO_TIMESTAMP = -1
INT32_MAX = 2**31 - 1
MAX_INDEX_SIZE = 16 << 20  # the largest segment needs 6 MiB

_WARM_BYTES = 8192
_PAGE_ENTRIES = 2048


class IndexFile:
    """An index on disk. Its entries are hints, which the caller checks against the log."""

    def __init__(self, fs: FileSystem, path: str, entry: struct.Struct) -> None:
        self._fs = fs
        self._path = path
        self._entry = entry

    def entries(self) -> list[tuple[int, int]]:
        """Read all entries, without the zeros that a broker pads the file with."""
        data = self._fs.read(self._path, 0, min(self._fs.size(self._path) or 0, MAX_INDEX_SIZE))
        size = self._entry.size
        count = min(-(-len(data.rstrip(b"\0")) // size), len(data) // size)
        return list(self._entry.iter_unpack(data[: count * size]))

    def floor(self, key: int) -> tuple[int, int, int] | None:
        """Find the last entry whose first field is at most `key`. Return its number and fields."""
        try:
            return self._floor(key)
        except (FileNotFoundError, struct.error):  # deleted or cut while we searched
            return None

    def _floor(self, key: int) -> tuple[int, int, int] | None:
        size = self._entry.size
        high = (self._fs.size(self._path) or 0) // size
        # Most searches are for the newest entries. Kafka's warm section keeps those searches to
        # the file's last pages, which stay cached, where a plain bisection would touch cold ones.
        low = max(0, high - 1 - _WARM_BYTES // size)
        if low and self._key(self._read(low, 1), 0) > key:
            low, high = 0, low
        while high - low > _PAGE_ENTRIES:
            middle = (low + high) // 2
            if self._key(self._read(middle, 1), 0) > key:
                high = middle
            else:
                low = middle
        page = self._read(low, high - low)
        found = bisect_right(range(high - low), key, key=lambda n: self._key(page, n)) - 1
        if found < 0:
            return None
        first, second = self._entry.unpack_from(page, found * size)
        return low + found, first, second

    def _read(self, first: int, count: int) -> bytes:
        return self._fs.read(self._path, first * self._entry.size, count * self._entry.size)

    def _key(self, page: bytes, number: int) -> int:
        first: int
        first, second = self._entry.unpack_from(page, number * self._entry.size)
        return first if first or second else 2**64  # a broker pads with zeros
