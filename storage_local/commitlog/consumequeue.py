"""A queue's files under `consumequeue/`: where in the log each of its batches is.

`.units` has one unit for each batch, and `.slots` has, for every 256th offset, the number of the
unit that holds it. So any offset is found with one read of each. Neither is ever synced: a unit
has a CRC, and whoever misses one reads the log instead.
"""

import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

from crc32c import crc32c

from ..drain import Write
from ..errors import DiskError
from ..fs import FileSystem, write_error
from .ledger import NEWEST, NEXT_OFFSET, NUMBER, OFFSET, Queue, Unit

DIRECTORY = "consumequeue"
OFFSETS_PER_SLOT = 256
ITEMS_PER_FILE = 1 << 16

_FIELDS = struct.Struct(">qIqqqQ")  # a Unit but for its number
_UNIT = struct.Struct(_FIELDS.format + "I")  # and a CRC
_SLOT = struct.Struct(">q")
_OWNER = struct.Struct(">Qi")
_ITEM_SIZE = {"units": _UNIT.size, "slots": _SLOT.size}
_NAME = re.compile(r"([0-9]+)-([0-9]{20})\.(units|slots)")

#: "units" or "slots", the number of the first item, and the items.
Run = tuple[str, int, bytes]


class ConsumeQueue:
    def __init__(self, fs: FileSystem, root: str, queue: Queue) -> None:
        self._fs = fs
        self.queue = queue
        self.directory = f"{root}/{DIRECTORY}/{queue.topic}"
        # With this in its CRC, a unit is valid only in its own place.
        self._seed = crc32c(_OWNER.pack(queue.topic_id, queue.partition))

    def place(self, kind: str, number: int) -> tuple[str, int]:
        """The file and the position of a unit or a slot."""
        index = number % ITEMS_PER_FILE
        path = f"{self.directory}/{self.queue.partition}-{number - index:020}.{kind}"
        return path, index * _ITEM_SIZE[kind]

    def units(self, first: int, most: int) -> list[Unit]:
        """Some of the units from `first` on. They stop before one that is missing or damaged."""
        pending = self.queue.pending
        end = min(first + most, self.queue.count)
        if pending and first >= pending[0][NUMBER]:
            at = bisect_left(pending, first, key=itemgetter(NUMBER))
            found = pending[at : at + end - first]
            return [unit for n, unit in enumerate(found, first) if unit[NUMBER] == n]
        if pending:
            end = min(end, pending[0][NUMBER])
        data, found = self.read("units", first, end - first), []
        for number in range(first, first + len(data) // _UNIT.size):
            if (unit := self._unpack(data, number - first, number)) is None:
                break
            found.append(unit)
        return found

    def number_for(self, offset: int, start: Queue) -> int | None:
        """The batch that holds an offset between `start` and the queue's end."""
        pending = self.queue.pending
        if pending and offset >= pending[0][OFFSET]:
            return pending[bisect_right(pending, offset, key=itemgetter(NEXT_OFFSET))][NUMBER]
        slot, into_slot = divmod(offset, OFFSETS_PER_SLOT)
        first = start.count
        if offset - into_slot > start.offset:
            if len(data := self.read("slots", slot, 1)) < _SLOT.size:
                return None
            first = max(first, _SLOT.unpack(data)[0])
        if first >= self.queue.count:
            return None
        data = self.read("units", first, into_slot + 1)
        low, high = 0, len(data) // _UNIT.size
        high = min(high, (pending[0][NUMBER] if pending else self.queue.count) - first)
        while low < high:
            middle = (low + high) // 2
            unit = self._unpack(data, middle, first + middle)
            if unit is None or unit[NEXT_OFFSET] <= offset:
                low = middle + 1
            elif unit[OFFSET] > offset:
                high = middle
            else:
                return first + middle
        return None

    def offset_before_time(self, timestamp: int, start: Queue) -> int:
        """An offset before which every record is older than `timestamp`."""
        offset, low, high = start.offset, start.count, self.queue.count
        while low < high:
            middle = (low + high) // 2
            found = self.units(middle, 1)
            if found and found[0][NEWEST] < timestamp:
                offset, low = found[0][NEXT_OFFSET], middle + 1
            else:
                high = middle
        return offset

    def is_filed(self) -> bool:
        """Whether the files reach as far as a queue that has nothing pending."""
        queue = self.queue
        slot = (queue.offset - 1) // OFFSETS_PER_SLOT
        if slot > 0 and len(self.read("slots", slot, 1)) < _SLOT.size:
            return False
        last = self.units(queue.count - 1, 1)
        return bool(last) and last[0][NEXT_OFFSET] == queue.offset

    def read(self, kind: str, first: int, count: int) -> bytes:
        data = b""
        with suppress(FileNotFoundError, NotADirectoryError):
            while count > 0:
                taken = min(count, ITEMS_PER_FILE - first % ITEMS_PER_FILE)
                piece = self._fs.read(*self.place(kind, first), taken * _ITEM_SIZE[kind], True)
                data += piece
                if len(piece) < taken * _ITEM_SIZE[kind]:
                    break
                first, count = first + taken, count - taken
        return data

    def encode(self, units: Sequence[Unit]) -> Iterator[Run]:
        """The units, and the slots that point to them."""
        seed, pack_fields = self._seed, _FIELDS.pack
        packed: list[bytes] = []
        slots: list[bytes] = []
        first = next_number = first_slot = next_slot = -1
        for number, position, size, offset, end, newest, tags in units:
            if number != next_number:
                if packed:
                    yield "units", first, b"".join(packed)
                packed, first = [], number
            fields = pack_fields(position, size, offset, end, newest, tags)
            packed.append(fields + crc32c(fields, (seed + number) & 0xFFFFFFFF).to_bytes(4))
            next_number = number + 1
            slot, last_slot = (offset - 1) // OFFSETS_PER_SLOT + 1, (end - 1) // OFFSETS_PER_SLOT
            if last_slot >= slot and last_slot:  # slot 0 is always 0, and is not written
                slot = max(slot, 1) if size else last_slot
                if slot != next_slot:
                    if slots:
                        yield "slots", first_slot, b"".join(slots)
                    slots, first_slot = [], slot
                slots.append(_SLOT.pack(number) * (last_slot + 1 - slot))
                next_slot = last_slot + 1
        if slots:
            yield "slots", first_slot, b"".join(slots)
        if packed:
            yield "units", first, b"".join(packed)

    def writes(self, runs: Iterable[Run]) -> Iterator[Write]:
        for kind, first, data in runs:
            while data:
                room = ITEMS_PER_FILE - first % ITEMS_PER_FILE
                size = room * _ITEM_SIZE[kind]
                yield *self.place(kind, first), [data[:size]], False, False
                first, data = first + room, data[size:]

    def save_tags(self, units: Sequence[Unit]) -> None:
        """Any reader may, with no lock: it changes no other field, and a torn unit is no unit."""
        runs = (run for run in self.encode(units) if run[0] == "units")
        with suppress(OSError, DiskError):
            self._fs.write_files(list(self.writes(runs)))

    def _unpack(self, data: bytes, index: int, number: int) -> Unit | None:
        at = index * _UNIT.size
        position, size, offset, end, newest, tags, crc = _UNIT.unpack_from(data, at)
        if crc != crc32c(data[at : at + _FIELDS.size], (self._seed + number) & 0xFFFFFFFF):
            return None
        return (number, position, size, offset, end, newest, tags) if end else None


def file_pending(fs: FileSystem, root: str, queues: Iterable[Queue]) -> None:
    """Write out the queues' pending units. The store's lock is held."""
    waiting = [ConsumeQueue(fs, root, queue) for queue in queues if queue.pending]
    writes = [write for q in waiting for write in q.writes(q.encode(q.queue.pending))]
    if new := [write[0] for write in writes if fs.size(write[0]) is None]:
        fs.make_directory(f"{root}/{DIRECTORY}")
        for directory in {path.rpartition("/")[0] for path in new}:
            fs.make_directory(directory)
        for path in new:
            fs.create(path)
    for write, failure in zip(writes, fs.write_files(writes), strict=True):
        if failure:
            raise write_error(write[0], failure)
    for written in waiting:
        written.queue.pending = []


def remove_before(fs: FileSystem, root: str, topic: str, starts: dict[int, Queue]) -> None:
    """Remove the files that tell only of what retention has deleted, but for a queue's last."""
    directory = f"{root}/{DIRECTORY}/{topic}"
    for match in filter(None, map(_NAME.fullmatch, fs.names(directory))):
        if start := starts.get(int(match[1])):
            needed = (
                (start.offset - 1) // OFFSETS_PER_SLOT if match[3] == "slots" else start.count - 1
            )
            if int(match[2]) + ITEMS_PER_FILE <= needed:
                fs.remove(f"{directory}/{match[0]}")
