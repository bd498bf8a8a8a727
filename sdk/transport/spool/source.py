"""A partition's synced batches, in the form that a broker will take.

Only synced batches may leave. Otherwise power loss would let new records reuse a sequence, and the
broker would drop them as repeats.
"""

from itertools import takewhile

from attrs import frozen

from storage_local import Cursor, OffsetGoneError, Store, StoredBatch, StoreError, Topic
from storage_local.records.builder import BatchBuilder, encode_headers, lone_batch_size
from storage_local.records.codecs import codec_for_id
from storage_local.records.header import (
    CODEC_MASK,
    CONTROL,
    HEADER_SIZE,
    LOG_APPEND_TIME,
    BatchHeader,
    Bytes,
    read_header,
    write_header,
)


@frozen(eq=False)
class Outgoing:
    header: BatchHeader
    data: Bytes
    #: The local offset that follows it.
    end_offset: int

    @property
    def size(self) -> int:
        return len(self.data)

    def stamped(self, producer_id: int = -1, epoch: int = -1, sequence: int = -1) -> bytearray:
        """A new header before the same record bytes."""
        batch, header = bytearray(self.data), self.header
        write_header(
            batch, header.attributes & CODEC_MASK, header.record_count,
            header.base_timestamp, header.max_timestamp, producer_id, epoch, sequence,
        )  # fmt: skip
        return batch


class Gap(StoreError):
    """Records that the log once had are gone, to retention or to a repair."""

    retriable = True

    def __init__(self, start: int, end: int, fate: str) -> None:
        super().__init__(f"offsets {start} to {end - 1} were {fate}")
        self.start, self.end = start, end


class Source:
    def __init__(self, store: Store, topic: Topic, partition: int) -> None:
        #: The next offset to read.
        self.offset = 0
        self._store = store
        self._partition = topic.name, partition
        self._imported = topic.imported
        self._synced = 0
        self._cursor: Cursor | None = None

    def seek(self, offset: int) -> None:
        self.offset, self._cursor = offset, None

    def has_more(self) -> bool:
        if self.offset >= self._synced and self._store.end_offset(*self._partition) > self.offset:
            self._synced = self._store.sync(*self._partition, self._synced)
        return self.offset < self._synced

    def read(self) -> list[Outgoing]:
        """The next few batches. Call it only after `has_more`."""
        cursor = self._cursor or self._store.cursor(*self._partition, self.offset)
        self._cursor = None
        try:
            polled = cursor.poll()
        except OffsetGoneError:
            raise Gap(self.offset, self._store.start_offset(*self._partition), "deleted") from None
        # To a cursor, offset 0 means wherever the log starts.
        if not self.offset and (start := self._store.start_offset(*self._partition)):
            raise Gap(0, start, "deleted")
        if polled and self._is_lost(polled[0]):
            raise Gap(self.offset, polled[0].header.last_offset + 1, "lost to damage")
        batches = list(takewhile(self._may_leave, polled))
        outgoing = [each for batch in batches if (each := _outgoing(batch, self.offset))]
        if len(batches) == len(polled):
            self._cursor = cursor
        if batches:
            self.offset = batches[-1].header.last_offset + 1
        else:  # the log has been repaired or compacted since
            self._synced = self.offset
        return outgoing

    def _may_leave(self, batch: StoredBatch) -> bool:
        return batch.header.last_offset < self._synced and not self._is_lost(batch)

    def _is_lost(self, batch: StoredBatch) -> bool:
        """A repair leaves an empty batch. In a broker's log, so does compaction."""
        return not (batch.header.record_count or self._imported)


def _outgoing(batch: StoredBatch, from_offset: int) -> Outgoing | None:
    header = batch.header
    if header.attributes & CONTROL or not header.record_count:
        return None
    is_whole = header.record_count == header.last_offset_delta + 1
    if is_whole and header.base_offset >= from_offset and not header.attributes & LOG_APPEND_TIME:
        return Outgoing(header, batch.data, header.last_offset + 1)
    data = _rebuilt(batch, from_offset)
    return Outgoing(read_header(data), data, header.last_offset + 1) if data else None


def _rebuilt(batch: StoredBatch, from_offset: int) -> bytearray | None:
    """For a batch from a broker's own log, which compaction or append time may have changed."""
    records = batch.records(from_offset)
    if not records:
        return None
    fields = [(r.timestamp_ms, r.key, r.value, encode_headers(r.headers)) for r in records]
    room = HEADER_SIZE + sum(lone_batch_size(*record[1:]) for record in fields)
    builder = BatchBuilder(memoryview(bytearray(room)), records[0].timestamp_ms)
    for record in fields:
        builder.append(*record)
    codec = codec_for_id(batch.header.attributes & CODEC_MASK)
    data = bytearray(HEADER_SIZE) + codec.compress(builder.buffer[HEADER_SIZE : builder.size])
    write_header(data, codec.id, len(records), builder.base_timestamp, builder.max_timestamp)
    return data
