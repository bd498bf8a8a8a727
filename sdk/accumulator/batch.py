"""A batch, from its first record to its answer: the record that goes in, and the memory it is in.

Records are appended, and the batch is closed, under the producer's lock. Then the transport calls
`seal`, which compresses the batch unless the native worker already has, and writes its header.
"""

import sys
from array import array
from typing import Any, Protocol

from storage_local.io.worker import Compression
from storage_local.records.builder import (
    BatchBuilder,
    encode_headers,
    lone_batch_size,
    view_of,
    write_header,
)
from storage_local.records.codecs import Codec
from storage_local.records.header import HEADER_SIZE

from ..delivery import Delivery, new_delivery
from ..record import Delay, Half, Message, Queue
from ..routing import hints
from ..routing.choice import Choice
from ..runtime.completion import Completion

try:
    import cython
except ImportError:
    from storage_local.io import uncompiled as cython


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class PreparedRecord:
    """A record that has been checked, serialized and measured."""

    __slots__ = (
        "alone", "choice", "deferral", "headers", "key", "mark", "original", "partition",
        "size", "timestamp_ms", "topic", "transaction", "value",
    )  # fmt: skip

    def _fill(
        self, topic: str, value: bytes | None, key: bytes | None, headers: bytes, timestamp_ms: int
    ) -> "PreparedRecord":
        self.topic = topic
        self.value = value
        self.key = key
        self.headers = headers
        self.timestamp_ms = timestamp_ms
        #: The size of a batch that holds only this record.
        self.size = lone_batch_size(key, value, headers)
        #: Below zero unless the caller named one.
        self.partition = -1
        self.choice: Choice | None = None
        #: It must have a batch to itself.
        self.alone = False
        #: Set if the transport must first turn it into a record that readers do not see yet.
        self.deferral: tuple[Message, Delay | Half] | None = None
        #: In a record that stands for a deferred one: that one, without its key and value.
        self.original: Message | None = None
        #: For a spool: how it is placed. A batch holds records of one mark.
        self.mark = 0
        #: The number of the Kafka transaction in which its send began, or 0.
        self.transaction = 0
        return self

    def add_hint(self, hint: bytes) -> None:
        self.headers = hints.appended(self.headers, hint)
        self.size = lone_batch_size(self.key, self.value, self.headers)
        self.mark = hints.HINTED


def prepare_record(
    topic: str, value: bytes | None, key: bytes | None, headers: bytes, timestamp_ms: int
) -> PreparedRecord:
    record = PreparedRecord.__new__(
        PreparedRecord
    )  # compiled, this is far cheaper than calling the class
    return record._fill(topic, value, key, headers, timestamp_ms)


_MOST_KEPT_BYTES = 8 << 20


class Slot(Protocol):
    """The room for one batch."""

    builder: BatchBuilder
    #: From 0 to 3. The embedded store keeps it in the batch's attributes.
    mark: int

    def disown(self) -> None:
        """Make sure that nobody ever stores these records, which were reported as failed."""


class Buffers(Protocol):
    """Where batches are built: the journal if the target has one, or else the heap."""

    def reserve(
        self, capacity: int, topic: str, partition: int, timestamp_ms: int, mark: int = 0
    ) -> Slot | None:
        """Return a slot, or None if there is no room until every slot has been released."""

    def release(self, slot: Any) -> None: ...


@cython.no_gc
@cython.cclass
class HeapSlot:
    """A slot in plain memory. It is hidden from the garbage collector, as there may be millions."""

    __slots__ = ("builder", "mark")

    def __init__(self, builder: BatchBuilder, mark: int = 0) -> None:
        self.builder = builder
        self.mark = mark

    def disown(self) -> None:
        pass

    def replace_records(self, compressed: bytearray) -> bytearray | memoryview:
        """Keep the compressed batch in place of the records, so that it takes no more memory."""
        if len(compressed) > len(self.builder.buffer):
            self.builder.drop_buffer()
            return compressed
        room = view_of(self.builder.buffer, 0, len(compressed))
        room[:] = compressed
        return room


class HeapBuffers:
    """Makes heap slots. It reuses a few buffers, as fresh pages cost more than filling them."""

    def __init__(self, limit: int) -> None:
        self._most_kept_bytes = min(_MOST_KEPT_BYTES, limit // 4)
        self._kept_size = self._missed_size = 0
        self._kept: list[bytearray | memoryview] = []

    def reserve(
        self, capacity: int, topic: str, partition: int, timestamp_ms: int, mark: int = 0
    ) -> HeapSlot:
        if capacity == self._kept_size and self._kept:
            return HeapSlot(BatchBuilder(self._kept.pop(), timestamp_ms), mark)
        if capacity == self._missed_size:  # asked for twice in a row, so it is the usual size
            self._kept_size, self._kept = capacity, []
        self._missed_size = capacity
        return HeapSlot(BatchBuilder(bytearray(capacity), timestamp_ms), mark)

    def release(self, slot: HeapSlot) -> None:
        size = len(slot.builder.buffer)
        kept_bytes = (len(self._kept) + 1) * max(size, 1024)
        if size and size == self._kept_size and kept_bytes <= self._most_kept_bytes:
            self._kept.append(slot.builder.buffer)


_HEADER_ROOM = bytes(HEADER_SIZE)
_NO_HEADERS = encode_headers(())
_MOST_FRAMING = 32  # a record's lengths, deltas and flags
_join = bytearray().join
_IS_FREE_THREADED = "t" in sys.abiflags


class ProducerBatch:
    def __init__(
        self, batch_queue: Any, slot: Slot, completion: Completion, codec: Codec | None, cost: int
    ) -> None:
        #: The BatchQueue that it is in.
        self.batch_queue = batch_queue
        self.slot = slot
        self.builder = slot.builder
        self._capacity = len(self.builder.buffer)
        self.completion = completion
        self.codec = codec
        #: What it holds of `buffer_memory`.
        self.cost = cost
        self.topic = self.completion.topic
        self.queue: Queue = batch_queue.queue
        self.pinned: bool = batch_queue.pinned
        #: Those of the batch queue that it was made in.
        self.generation: int = batch_queue.generation
        self.log: int = batch_queue.log

        #: The size at which it takes no more records.
        self.full_at = self._capacity
        self.mark = slot.mark
        #: By index, as far as any record has one: True for a record that named its partition,
        #: its selector and the argument for that, or None.
        self.choices: list[Any] | None = None
        #: What a failed record's Message needs, and the batch does not say. The latest run of
        #: records that named one partition, and the start, end and partition of each earlier one.
        self._named_start = self._named_end = self._named_partition = 0
        self._earlier_named: array[int] | None = None
        #: By index: `PreparedRecord.original`.
        self.originals: dict[int, Message] | None = None
        #: For failed.py, while parts of it fail.
        self.decoded: Any = None

        self.serial = 0
        self.created = 0.0
        #: When its linger or its backoff ends.
        self.ready_at = 0.0
        self.shipped_at = 0.0
        self.attempts = 0
        #: Set by the transport before a byte of this attempt may leave.
        self.on_the_wire = False
        #: An earlier attempt may have stored it.
        self.in_doubt = False
        #: The brokers on which it has failed, the latest last.
        self.failed_on: tuple[str, ...] = ()
        #: For the transport's own use.
        self.transport_data: Any = None
        self.compressed: bytearray | memoryview | None = None
        #: The same, while it is being written over the records.
        self._replacement: bytearray | None = None
        #: The native worker's job, until the batch is sealed.
        self.compression: Compression | None = None

    @property
    def record_count(self) -> int:
        return self.builder.record_count

    @property
    def unsettled_count(self) -> int:
        """The number of its records that have no outcome of their own."""
        return self.builder.record_count - len(self.completion.parts or ())

    @property
    def size(self) -> int:
        """In bytes, with the header, before compression."""
        return self.builder.size

    @property
    def base_timestamp(self) -> int:
        return self.builder.base_timestamp

    @property
    def finished(self) -> bool:
        """Whether its deliveries are done. For a batch in flight, that means it has expired."""
        return self.completion.done

    def append(self, record: PreparedRecord) -> Delivery | None:
        """Add a record. Returns None if it does not fit."""
        index = self.builder.record_count
        if not self.builder.append(record.timestamp_ms, record.key, record.value, record.headers):
            return None
        if record.partition >= 0:
            self._note_named(index, record.partition)
        if record.original is not None:
            if self.originals is None:
                self.originals = {}
            self.originals[index] = record.original
        return new_delivery(self.completion, index, record.timestamp_ms)

    def _note_named(self, index: int, partition: int) -> None:
        if index != self._named_end or partition != self._named_partition:
            if self._named_end:
                if self._earlier_named is None:
                    self._earlier_named = array("i")
                run = self._named_start, self._named_end, self._named_partition
                self._earlier_named.extend(run)
            self._named_start, self._named_partition = index, partition
        self._named_end = index + 1

    def named_runs(self) -> list[int]:
        """The start, end and partition of each run of records that named their partition."""
        latest = self._named_start, self._named_end, self._named_partition
        return [*(self._earlier_named or ()), *latest]

    def charge_callbacks(self) -> None:
        """Have each callback hold an average record's memory until it has run."""
        self.completion.charge_callbacks(self.builder.size // max(self.builder.record_count, 1))

    def copy_records(self) -> tuple[bytes, Codec | None]:
        """Return the encoded records, and their codec if they are compressed by now."""
        if self.compressed is None:
            plain = bytes(self._records())
            # The sender compresses without the lock, so it may have overwritten them meanwhile.
            if (replacement := self._replacement) is not None:
                return bytes(replacement[HEADER_SIZE:]), self.codec
            if self.compressed is None:
                return plain, None
        return bytes(view_of(self.compressed, HEADER_SIZE, len(self.compressed))), self.codec

    def keep_choice(self, record: PreparedRecord) -> None:
        """Remember how the newest record was placed."""
        if self.choices is None:
            self.choices = []
        while len(self.choices) < self.builder.record_count - 1:
            self.choices.append(None)
        choice = record.choice
        self.choices.append(True if choice is None else (choice.selector, choice.arg))

    def append_with_room_to_spare(
        self, timestamp_ms: int, key: bytes | None, value: bytes
    ) -> Delivery | None:
        """Add a record, unless it might fill the batch: only the accumulator may close one."""
        builder = self.builder
        most = len(value) + (0 if key is None else len(key)) + _MOST_FRAMING
        index = builder.record_count
        if builder.size + most >= self._capacity or self.mark:
            return None
        if not builder.append(timestamp_ms, key, value, _NO_HEADERS):
            return None
        return new_delivery(self.completion, index, timestamp_ms)

    def _records(self) -> memoryview:
        """The encoded records, uncompressed. They may be gone after `compress`."""
        return view_of(self.builder.buffer, HEADER_SIZE, self.builder.size)

    def is_quick_to_seal(self) -> bool:
        """Whether `seal` will neither wait nor run interpreted code. Hold the producer's lock."""
        if self.codec is None or self.compressed is not None:
            return True
        compression = self.native_compression()
        return compression is not None and compression.is_quick()

    def native_compression(self) -> Compression | None:
        """The job that compresses this closed batch, if its codec has such jobs."""
        if self.compression is None and self.codec is not None and self.codec.native is not None:
            self.compression = self.codec.native(self._records())
        return self.compression

    def compresses_in_place(self) -> bool:
        """Whether compressing frees the records. A journal must keep them as they are."""
        return isinstance(self.slot, HeapSlot)

    def compress(self) -> None:
        """Compress it, unless that is done. The sender and a caller may both be doing so."""
        if self.codec is None:
            return
        has_locked = self._lock_if_free_threaded()
        try:
            if self.compressed is not None:
                return
            compression = self.native_compression()
        finally:
            self._unlock(has_locked)
        if compression is None:
            compressed = _join((_HEADER_ROOM, self.codec.compress(self._records())))
        else:
            compressed = compression.result(HEADER_SIZE)
        has_locked = self._lock_if_free_threaded()
        try:
            if self.compressed is None:  # a caller may have collected it meanwhile
                if isinstance(self.slot, HeapSlot):
                    self._replacement = compressed
                    self.compressed = self.slot.replace_records(compressed)
                    self._replacement = None
                else:
                    self.compressed = compressed
            self.compression = None
        finally:
            self._unlock(has_locked)

    def _lock_if_free_threaded(self) -> bool:
        """Take the producer's lock where no GIL keeps callers out. Returns whether it did."""
        if not _IS_FREE_THREADED:
            return False
        lock = self.completion.state.lock
        return not lock.held() and lock.acquire()

    def _unlock(self, has_locked: bool) -> None:
        if has_locked:
            self.completion.state.lock.release()

    def seal(
        self, producer_id: int = -1, epoch: int = -1, sequence: int = -1
    ) -> bytearray | memoryview:
        """Return the batch as it is stored or sent. It may be sealed again with other numbers."""
        builder = self.builder
        if self.codec is None:
            return builder.seal(producer_id, epoch, sequence)
        self.compress()
        assert self.compressed is not None
        write_header(
            self.compressed, self.codec.id, builder.record_count, builder.base_timestamp,
            builder.max_timestamp, producer_id, epoch, sequence,
        )  # fmt: skip
        return self.compressed
