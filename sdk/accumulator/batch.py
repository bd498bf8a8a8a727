"""A batch from its first record to its answer.

It is closed under the producer's lock, compressed outside it, and stamped last, by `seal`.
"""

from typing import TYPE_CHECKING, Any

from storage_local.records.builder import encode_headers, write_header
from storage_local.records.codecs import Codec
from storage_local.records.header import HEADER_SIZE

from ..completion import Completion
from ..delivery import Delivery, new_delivery
from ..routing.queue import Queue
from .buffers import Slot
from .draft import Draft

if TYPE_CHECKING:
    from .lane import Lane

_HEADER_ROOM = bytes(HEADER_SIZE)
_NO_HEADERS = encode_headers(())
_MOST_FRAMING = 32  # a record's lengths, deltas and flags
_join = bytearray().join


class ProducerBatch:
    def __init__(
        self, lane: "Lane", slot: Slot, completion: Completion, codec: Codec | None, cost: int
    ) -> None:
        self.lane = lane
        self.slot = slot
        self.builder = slot.builder
        self._capacity = len(slot.builder.buffer)
        self.completion = completion
        self.codec = codec
        #: What it holds of `buffer_memory`.
        self.cost = cost
        self.topic = completion.topic
        self.queue: Queue = lane.queue
        self.pinned: bool = lane.pinned

        #: The size at which it takes no more records.
        self.full_at = self._capacity
        self.mark = 0
        #: By index, as far as any record has one: True for a record that named its partition,
        #: its selector and the argument for that, or None.
        self.choices: list[Any] | None = None

        self.serial = 0
        self.created = 0.0
        #: When its linger, its backoff or its loan to a thread that compresses it ends.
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
        self.note: Any = None
        self.compressed: bytearray | None = None

    @property
    def record_count(self) -> int:
        return self.builder.record_count

    @property
    def unsettled_count(self) -> int:
        """The records that have no outcome of their own."""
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
        """Its deliveries are done. In flight, this means that it has expired."""
        return self.completion.done

    def append(self, draft: Draft) -> Delivery | None:
        """None if the record does not fit."""
        index = self.builder.record_count
        if not self.builder.append(draft.timestamp_ms, draft.key, draft.value, draft.headers):
            return None
        return new_delivery(self.completion, index, draft.timestamp_ms)

    def keep_choice(self, draft: Draft) -> None:
        """Remember how the newest record was placed."""
        if self.choices is None:
            self.choices = []
        while len(self.choices) < self.builder.record_count - 1:
            self.choices.append(None)
        choice = draft.choice
        self.choices.append(True if choice is None else (choice.selector, choice.arg))

    def append_with_room_to_spare(
        self, timestamp_ms: int, key: bytes | None, value: bytes
    ) -> Delivery | None:
        """None if the record might fill the batch, which is for the accumulator to see."""
        builder = self.builder
        most = len(value) + (0 if key is None else len(key)) + _MOST_FRAMING
        index = builder.record_count
        if builder.size + most >= self._capacity or self.mark:
            return None
        if not builder.append(timestamp_ms, key, value, _NO_HEADERS):
            return None
        return new_delivery(self.completion, index, timestamp_ms)

    def records(self) -> memoryview:
        """The encoded records, uncompressed."""
        return self.builder.buffer[HEADER_SIZE : self.builder.size]

    def compress(self, keep_gil: bool = False) -> None:
        if self.codec is not None and self.compressed is None:
            compress = self.codec.compress_keeping_gil if keep_gil else self.codec.compress
            compressed = _join((_HEADER_ROOM, compress(self.records())))
            if self.compressed is None:  # or another thread was first, and may have sealed its copy
                self.compressed = compressed

    def seal(
        self, producer_id: int = -1, epoch: int = -1, sequence: int = -1
    ) -> bytearray | memoryview:
        """The whole batch, as it is stored or sent. It may be sealed again with other stamps."""
        builder = self.builder
        if self.codec is None:
            return builder.seal(producer_id, epoch, sequence)
        self.compress(self.completion.reporter.gil_is_scarce)
        assert self.compressed is not None
        write_header(
            self.compressed, self.codec.id, builder.record_count, builder.base_timestamp,
            builder.max_timestamp, producer_id, epoch, sequence,
        )  # fmt: skip
        return self.compressed
