"""The commit log's format: entries, the queue table, units, and the bytes of an append. No I/O.

An entry is a checksummed header, a topic's name and a body. The header holds its own position in
the log, so neither a stale page nor an entry quoted inside a record's value can pass for one. For
a batch, the header's CRC runs to the end of the batch's own header, and the batch's CRC covers the
rest.

This code runs for every batch, so it is compiled. `format.pxd` gives it C types.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from operator import itemgetter

from crc32c import crc32c

from ...errors import InvalidBatchError, StoreError
from ...records.builder import number_batches
from ...records.decoder import StoredBatch, batch_at
from ...records.header import (
    HEADER_SIZE,
    KEEP_GIL,
    MAX_BATCH_SIZE,
    Bytes,
    check_batch,
    checksum,
    read_header,
)
from ...topics import Topic, is_topic_name
from ..base import Buffers
from ..segment import Framing, age_start_after
from .packing import ENTRY_FORMAT, MAGIC, UNIT_FORMAT, has_header, pack_header, pack_unit, read_unit
from .table import pack_table, unpack_table

#: The body is a record batch.
BATCH = 0
#: The body is a QueueTable. It opens each file but the first.
TABLE = 1
#: The log goes on in the next file.
END = 2
#: The named topic was deleted.
DELETE = 3
#: Written by a repair: the log goes on at the position in `number`.
SKIP = 4

_HEAD = struct.Struct(ENTRY_FORMAT)
_CRC_END = 8
HEAD_SIZE = _HEAD.size
#: The most bytes of a batch's entry that the header's CRC covers.
LONGEST_HEAD = HEAD_SIZE + 255 + HEADER_SIZE
_LARGEST = MAX_BATCH_SIZE + LONGEST_HEAD


def entry_header(
    kind: int, position: int, name: bytes, topic_id: int, partition: int, number: int, body: Bytes
) -> bytes:
    """Make the bytes that go before `body`. `number` counts the batches of one queue, from 0."""
    covered = HEADER_SIZE if kind == BATCH else len(body)
    return pack_header(kind, position, name, topic_id, partition, number, body, covered)


def control_entry(
    kind: int, position: int, name: str = "", number: int = 0, body: bytes = b""
) -> bytes:
    """Make a whole entry of any kind but BATCH."""
    return entry_header(kind, position, name.encode(), 0, 0, number, body) + body


def crc_in(header: bytes) -> int:
    crc = 0
    for at in range(len(MAGIC), _CRC_END):  # compiled, this beats int.from_bytes
        crc = crc << 8 | header[at]
    return crc


class Entry:
    """An entry's header as it was read. `check_header` adds `topic`, `body` and `batch`."""

    def __init__(self, data: Bytes, at: int = 0) -> None:
        if len(data) - at < HEAD_SIZE:
            raise InvalidBatchError("the file ends inside an entry's header")
        (
            magic, self.crc, self.size, self.position, self.topic_id, self.partition, self.number,
            self.kind, self._name_size,
        ) = _HEAD.unpack_from(data, at)  # fmt: skip
        if magic != MAGIC:
            raise InvalidBatchError("no entry starts here")
        if not HEAD_SIZE + self._name_size <= self.size <= _LARGEST:
            raise InvalidBatchError(f"bad length: an entry cannot have {self.size} bytes")
        #: The file that it is in, and the log position at which that file starts.
        self.path, self.base = "", 0

    @property
    def end(self) -> int:
        """The position of the next entry."""
        end: int = self.number if self.kind == SKIP else self.position + self.size
        return end

    def stored(self) -> StoredBatch:
        return StoredBatch(self.batch, self.body, self.path, self.position - self.base)

    def check(self, data: memoryview) -> None:
        """Raise InvalidBatchError unless `data` is the whole entry, and valid."""
        self.check_header(data)
        if self.kind == BATCH and (
            checksum(self.body) != self.batch.crc or self.batch.size != len(self.body)
        ):
            check_batch(self.body)  # raises, with the details

    def check_header(self, data: memoryview) -> None:
        """Check the header's CRC. For a batch, `data` may end after the batch's own header."""
        body_at = HEAD_SIZE + self._name_size
        covered = body_at + HEADER_SIZE if self.kind == BATCH else self.size
        if crc32c(data[_CRC_END:covered], 0, KEEP_GIL) != self.crc:
            raise InvalidBatchError("bad CRC in the entry's header")
        self.topic = str(data[HEAD_SIZE:body_at], "ascii", "replace")
        self.body = data[body_at : self.size]
        if self.kind == BATCH:
            self.batch = batch = read_header(self.body)
            if batch.last_offset_delta < 0 or min(batch.base_offset, self.number) < 0:
                raise InvalidBatchError("bad offsets in the entry's header")
        elif self.kind > SKIP or self.end < self.position + self.size:
            raise InvalidBatchError(f"bad entry of kind {self.kind}")


class EntryFraming(Framing[Entry]):
    head_size = HEAD_SIZE
    start = re.compile(re.escape(MAGIC))

    def head(self, data: Bytes, position: int) -> tuple[Entry, int]:
        entry = Entry(data, position)
        return entry, entry.size

    def check(self, head: Entry, entry: memoryview) -> None:
        head.check(entry)

    def length_proof(self, data: bytes) -> tuple[int, int, int]:
        _, crc, size, _, _, _, _, kind, name_size = _HEAD.unpack_from(data)
        return _CRC_END, HEAD_SIZE + name_size + HEADER_SIZE if kind == BATCH else size, crc


ENTRIES = EntryFraming()


#: A batch's number in its queue, its entry's position and size, its first offset, the offset after
#: it, the largest timestamp in the queue so far, and its tag bits. Size 0 stands for lost batches.
Unit = tuple[int, int, int, int, int, int, int]
NUMBER, POSITION, SIZE, OFFSET, NEXT_OFFSET, NEWEST, TAGS = range(7)
_unit_size = itemgetter(SIZE)
NO_TIMESTAMP = -(2**63)
_WORTH_READING_PAST = 4096  # reading this much of other queues is cheaper than a second read

_HEX_ID = re.compile(r"[0-9a-f]{16}")


class Queue:
    """One partition's totals since its topic was created. Retention does not lower them."""

    def __init__(self, topic: str, topic_id: int, partition: int) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.partition = partition
        self.count = 0
        self.offset = 0
        self.newest = NO_TIMESTAMP
        self.size = 0
        #: The newest units, which the consume queue's files may not have yet.
        self.pending: list[Unit] = []

    def add(self, position: int, entry_size: int, size: int, end: int, timestamp: int) -> None:
        if timestamp > self.newest:
            self.newest = timestamp
        self.pending.append((self.count, position, entry_size, self.offset, end, self.newest, 0))
        self.count += 1
        self.offset = end
        self.size += size

    def skip_to(self, count: int, offset: int) -> None:
        """Skip batches that were lost or deleted. Only the last of them gets a unit."""
        if count > self.count:
            self.pending.append((count - 1, 0, 0, self.offset, offset, self.newest, 0))
            self.count, self.offset = count, offset

    def copy(self) -> "Queue":
        """Copy the totals. The copy shares `pending`, which may still grow."""
        copy = Queue(self.topic, self.topic_id, self.partition)
        copy.count, copy.offset, copy.newest = self.count, self.offset, self.newest
        copy.size, copy.pending = self.size, self.pending
        return copy


def count_adjacent(units: list[Unit], first: int, budget: int, limit: int) -> int:
    """Count the units from `first` on that one read of about `budget` bytes should take.

    `limit` is the position at which their file ends, or 0 if it is the last.
    """
    start = end = units[first][POSITION]
    for index in range(first, len(units)):
        _, position, size, _, _, _, _ = units[index]
        is_near = 0 <= position - end <= _WORTH_READING_PAST
        if not is_near or end - start >= budget or 0 < limit <= position:
            return index - first
        end = position + size
    return len(units) - first


def batches_of_units(
    data: bytes, start: int, units: list[Unit], queue: Queue, path: str, base: int
) -> list[StoredBatch]:
    """Return the units' batches, up to an entry that is not valid or not the one that is named.

    `data` is the log from `start` on. It is from the file at `path`, which starts at `base`.
    """
    batches = []
    name, topic_id, partition = queue.topic.encode(), queue.topic_id, queue.partition
    kind, head_size, covered = BATCH, HEAD_SIZE + len(name), HEADER_SIZE
    # A batch keeps its whole read in memory. If that is mostly other queues', copy the batch out.
    is_sparse = 2 * sum(map(_unit_size, units)) < len(data)
    for number, position, size, offset, _, _, _ in units:
        at = position - start
        if not has_header(
            data, at, size, kind, position, name, topic_id, partition, number, covered
        ):
            break
        if is_sparse:
            batch = batch_at(data[at + head_size : at + size], 0, path, position - base)
        else:
            batch = batch_at(data, at + head_size, path, position - base)
        if batch is None or batch.base_offset != offset or head_size + batch.size != size:
            break
        batches.append(batch)
    return batches


class QueueTable:
    """Every queue's totals at one position of the log.

    It follows from the log alone: decode the table that opens any file, and `apply` what follows.
    """

    def __init__(self) -> None:
        #: By name, the id and the queues of each topic that has had a batch.
        self.topics: dict[str, tuple[int, dict[int, Queue]]] = {}

    def __iter__(self) -> Iterator[Queue]:
        return iter([queue for _, queues in self.topics.values() for queue in queues.values()])

    def copy(self) -> "QueueTable":
        copy = QueueTable()
        for name, (topic_id, queues) in self.topics.items():
            copy.topics[name] = topic_id, {n: queue.copy() for n, queue in queues.items()}
        return copy

    def id_of(self, topic: Topic) -> int:
        """Return the id in a topic's entries. A topic that lost its settings keeps its old id."""
        if topic.imported and topic.name in self.topics:
            return self.topics[topic.name][0]
        return (
            int(topic.id, 16) if _HEX_ID.fullmatch(topic.id) else crc32c(ascii(topic.id).encode())
        )

    def find(self, name: str, topic_id: int, partition: int) -> Queue:
        """Return a queue. If there is none, return an empty one without adding it."""
        found = self.topics.get(name)
        queue = found[1].get(partition) if found and found[0] == topic_id else None
        return queue or Queue(name, topic_id, partition)

    def same(self, queue: Queue) -> Queue:
        """Return this table's version of a queue from another table."""
        return self.find(queue.topic, queue.topic_id, queue.partition)

    def open(self, name: str, topic_id: int, partition: int) -> Queue:
        """Return a queue, adding it if needed. A new id drops the earlier topic of that name."""
        found = self.topics.get(name)
        if found is None or found[0] != topic_id:
            found = self.topics[name] = topic_id, {}
        queues = found[1]
        queue = queues.get(partition)
        if queue is None:
            queue = queues[partition] = Queue(name, topic_id, partition)
        return queue

    def apply(self, entry: Entry) -> bool:
        """Apply the log's next entry. Return False for a batch that does not fit in its queue."""
        if entry.kind == BATCH:
            if entry.topic not in self.topics and not is_topic_name(entry.topic):
                return False
            queue, batch = self.open(entry.topic, entry.topic_id, entry.partition), entry.batch
            offset = batch.base_offset
            if entry.number != queue.count or offset != queue.offset:
                if entry.number <= queue.count or offset <= queue.offset:
                    return False
                queue.skip_to(entry.number, offset)
            end = offset + batch.last_offset_delta + 1
            queue.add(entry.position, entry.size, batch.size, end, batch.max_timestamp)
        elif entry.kind == TABLE and (table := QueueTable.decode(entry.body)):
            self.adopt(table)
        elif entry.kind == DELETE:
            self.topics.pop(entry.topic, None)
        return True

    def adopt(self, later: "QueueTable") -> None:
        """Catch up with a later table. This changes nothing unless entries are missing."""
        for name in self.topics.keys() - later.topics.keys():
            del self.topics[name]
        for theirs in later:
            queue = self.open(theirs.topic, theirs.topic_id, theirs.partition)
            queue.newest, queue.size = max(queue.newest, theirs.newest), theirs.size
            queue.skip_to(theirs.count, theirs.offset)

    def encode(self) -> bytes:
        return pack_table(self.topics)

    @staticmethod
    def decode(data: bytes | memoryview) -> "QueueTable | None":
        table = QueueTable()
        return table if unpack_table(data, table.open) else None


OFFSETS_PER_SLOT = 256

_OWNER = struct.Struct(">Qi")
SLOT = struct.Struct(">q")
UNIT_SIZE = struct.calcsize(UNIT_FORMAT)

#: "units" or "slots", the number of the first item, and the items.
Run = tuple[str, int, bytes]


def queue_seed(topic_id: int, partition: int) -> int:
    """Return a queue's CRC seed. A unit adds its number, so it is valid only in its own place."""
    return crc32c(_OWNER.pack(topic_id, partition))


def pack_units(units: Sequence[Unit], seed: int) -> list[Run]:
    """Pack units, and the slots that point to them."""
    runs: list[tuple[str, int, list[bytes]]] = []
    packed: list[bytes] = []
    slots: list[bytes] = []
    next_number = next_slot = -1
    per_slot = OFFSETS_PER_SLOT
    for number, position, size, offset, end, newest, tags in units:
        if number != next_number:
            packed = []
            runs.append(("units", number, packed))
        unit_seed = (seed + number) & 0xFFFFFFFF
        packed.append(pack_unit(position, size, offset, end, newest, tags, unit_seed))
        next_number = number + 1
        slot, last_slot = (offset - 1) // per_slot + 1, (end - 1) // per_slot
        if last_slot >= slot and last_slot:  # slot 0 is always 0, and is not written
            slot = max(slot, 1) if size else last_slot
            if slot != next_slot:
                slots = []
                runs.append(("slots", slot, slots))
            slots.append(SLOT.pack(number) * (last_slot + 1 - slot))
            next_slot = last_slot + 1
    return [(kind, first, b"".join(items)) for kind, first, items in runs]


def unpack_unit(data: bytes, index: int, number: int, seed: int) -> Unit | None:
    """Unpack the unit at `index` of `data`. Return None if it is damaged or not unit `number`."""
    return read_unit(data, index * UNIT_SIZE, number, seed)


def unpack_units(data: bytes, first: int, seed: int) -> list[Unit]:
    """Unpack units from number `first` on, up to one that is damaged."""
    units: list[Unit] = []
    at, step = 0, UNIT_SIZE
    while (unit := read_unit(data, at, first + len(units), seed)) is not None:
        units.append(unit)
        at += step
    return units


#: A file's start, a position in the log, and the bytes to put there.
Part = tuple[int, int, list[Bytes]]


class LogState:
    """The queue table at position `end`, and what else a reader or writer must know there."""

    def __init__(self, queue_table: QueueTable, end: int) -> None:
        self.queue_table = queue_table
        self.end = end
        #: The consume queues should have every batch before this position.
        self.indexed_to = end
        #: How many entries have come since that position.
        self.unindexed = 0
        #: The position and CRC of the last valid entry.
        self.last: tuple[int, int] | None = None
        #: Whether that entry ends its file.
        self.sealed = False

    def apply(self, entry: Entry) -> bool:
        """Move past the log's next entry. Return False if it does not fit in its queue."""
        self.end, self.last = entry.end, (entry.position, entry.crc)
        self.sealed = entry.kind == END
        self.unindexed += 1
        return self.queue_table.apply(entry)


class AppendPlanner:
    """Turns batches into the bytes that go at the log's end, and starts new files as they fill.

    It updates the LogState at once. So if the bytes are not all written, both must be thrown away.
    """

    def __init__(self, tail: LogState, base: int) -> None:
        self._tail = tail
        #: Where the last file starts.
        self.base = base
        #: A file's size and age count from its first batch, so that its table is left out.
        self.has_batches = False
        self._first_position = self._first_timestamp = 0
        self._parts: list[Part] = []
        self._buffers: list[Bytes] = []
        # Cached fields of the topic that was last appended to.
        self._topic: Topic | None = None
        self._name = b""
        self._topic_id = self._segment_bytes = self._segment_ms = 0

    def note_first_batch(self, position: int, timestamp: int) -> None:
        self.has_batches = True
        self._first_position, self._first_timestamp = position, timestamp

    def add_batches(self, entries: Sequence[tuple[Topic, int, Buffers]]) -> list[int | StoreError]:
        """Plan the append of each entry's batches, and return each entry's base offset."""
        self._begin()
        queue_table = self._tail.queue_table
        offsets: list[int | StoreError] = []
        for topic, partition, batches in entries:
            if topic is not self._topic:
                self._topic, self._name = topic, topic.name.encode()
                self._topic_id = queue_table.id_of(topic)
                self._segment_bytes, self._segment_ms = topic.segment_bytes, topic.segment_ms
            queue = queue_table.open(topic.name, self._topic_id, partition)
            offsets.append(queue.offset)
            self._add_to_queue(queue, batches)
        return offsets

    def add_control_entry(self, kind: int, name: str = "", body: bytes = b"") -> None:
        self._begin()
        tail = self._tail
        entry = control_entry(kind, tail.end, name, body=body)
        self._buffers.append(entry)
        tail.end, tail.last = tail.end + len(entry), (tail.end, crc_in(entry))

    def add_file(self) -> None:
        self.add_control_entry(END)
        self.base, self.has_batches = self._tail.end, False
        self._open_part()

    def take(self) -> list[Part]:
        """Hand over what has been planned. Each part but the first is a new file."""
        parts, self._parts, self._buffers = self._parts, [], []
        return parts

    def _begin(self) -> None:
        if not self._parts:
            self._open_part()

    def _open_part(self) -> None:
        self._buffers = []
        self._parts.append((self.base, self._tail.end, self._buffers))
        if self._tail.end == self.base > 0:
            self.add_control_entry(TABLE, "", self._tail.queue_table.encode())

    def _add_to_queue(self, queue: Queue, batches: Buffers) -> None:
        tail, name = self._tail, self._name
        position = tail.end
        head_size = HEAD_SIZE + len(name)
        summaries = number_batches(batches, queue.offset)
        header, size = b"", 0
        for index in range(len(summaries)):
            size, last_offset, timestamp = summaries[index]
            if self.has_batches and self._is_full(position + head_size + size, timestamp):
                tail.end = position
                self.add_file()
                position = tail.end
            if not self.has_batches:
                self.note_first_batch(position, timestamp)
            batch = batches[index]
            header = entry_header(
                BATCH, position, name, queue.topic_id, queue.partition, queue.count, batch
            )
            self._buffers.append(header)
            self._buffers.append(batch)
            queue.add(position, head_size + size, size, last_offset + 1, timestamp)
            position += head_size + size
        tail.end, tail.last = position, (position - head_size - size, crc_in(header))
        tail.unindexed += len(summaries)

    def _is_full(self, end: int, timestamp: int) -> bool:
        if end - self._first_position > self._segment_bytes:
            return True
        first = self._first_timestamp
        if not (0 <= first <= timestamp and timestamp - first <= self._segment_ms):
            if (since := age_start_after(first, timestamp, self._segment_ms)) is None:
                return True
            self._first_timestamp = since
        return False
