"""A log's batches, as a consumer would see them.

Only synced batches may leave. Otherwise power loss could put other records at the offsets of a
batch in doubt, and the broker would drop them as repeats.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from storage_local import Cursor, OffsetGoneError, Store, StoredBatch, StoreError, Topic
from storage_local.records.header import (
    CODEC_MASK,
    CONTROL,
    LOG_APPEND_TIME,
    MARK_MASK,
    MARK_SHIFT,
    TRANSACTIONAL,
)
from storage_local.records.record import Record

from ...routing.hints import HINTED
from ..kafka.batches import Origin, Sendable

_ABORT, _COMMIT = b"\0\0\0\0", b"\0\0\0\1"  # the keys of transaction markers


class OpenTransactionError(StoreError):
    """A broker's log does not say how a transaction ends."""


class Unsent(NamedTuple):
    """A stored batch's records, from an offset on."""

    batch: StoredBatch
    start: int

    @property
    def mark(self) -> int:
        return _mark(self.batch)

    @property
    def codec_id(self) -> int:
        return self.batch.header.attributes & CODEC_MASK

    def records(self) -> list[Record]:
        return self.batch.records(self.start)

    def sendable(self, origin: Origin) -> Sendable | None:
        """Its stored bytes, unless compaction or a broker's own timestamps have changed it."""
        header = self.batch.header
        is_whole = header.record_count == header.last_offset_delta + 1
        if (
            is_whole
            and header.base_offset >= self.start
            and not header.attributes & LOG_APPEND_TIME
        ):
            offsets = range(header.base_offset, header.last_offset + 1)
            return Sendable.of_bytes(origin, offsets, self.batch.data)
        records = self.records()
        return from_records(origin, records, self.codec_id) if records else None


def from_records(origin: Origin, records: Sequence[Record], codec_id: int) -> Sendable:
    return Sendable.of_records(origin, [record.offset for record in records], records, codec_id)


class Source:
    def __init__(
        self, store: Store, topic: Topic, log: int, offset: int, report: Callable[[str], None]
    ) -> None:
        #: The next offset to read, and the one up to which the log is synced.
        self.offset, self.end = offset, 0
        #: The next batch has hints, and `read` was told to stop there.
        self.is_at_hints = False
        self._store = store
        self._log = topic.name, log
        self._imported = topic.imported
        self._report = report
        self._cursor: Cursor | None = None
        self._markers: _Markers | None = None

    def seek(self, offset: int) -> None:
        self.offset, self.is_at_hints = offset, False
        self._cursor = self._markers = None

    def has_grown(self) -> bool:
        return self._store.end_offset(*self._log) > max(self.end, self.offset)

    def sync(self) -> None:
        """Move `end` to the log's present end."""
        if self._store.end_offset(*self._log) != self.end:
            self.end = self._store.sync(*self._log, self.end)

    def read(self, until: int, with_hints: bool) -> list[Unsent]:
        """The next few batches that end by `until`. Records that are gone are reported."""
        start = self.offset
        taken: list[Unsent] = []
        cursor, self._cursor = self._cursor or self._store.cursor(*self._log, start), None
        try:
            polled = cursor.poll()
        except OffsetGoneError:
            polled = []
        # To a cursor, offset 0 means wherever the log starts.
        if not (polled and start) and (first := self._store.start_offset(*self._log)) > start:
            self._skip(first, "deleted")
            return []
        if not polled:  # the log has been repaired or compacted since
            self.offset = until
        self.is_at_hints = False
        for batch in polled:
            header = batch.header
            self.is_at_hints = not with_hints and _mark(batch) == HINTED
            if self.is_at_hints or header.last_offset >= until:
                if not self.is_at_hints and self.offset == start:  # nothing lies in between
                    self.offset = max(start, until)
                return taken
            if not (header.record_count or self._imported):  # in a broker's log, that is compaction
                self._skip(header.last_offset + 1, "lost to damage")
            elif header.record_count and not header.attributes & CONTROL:
                is_committed = self._is_committed(batch)
                if is_committed is None and self.offset > start:
                    return taken
                if is_committed is None:
                    raise self._open_transaction(batch)
                taken += [Unsent(batch, self.offset)] * is_committed
            self.offset = header.last_offset + 1
        self._cursor = cursor
        return taken

    def _skip(self, end: int, fate: str) -> None:
        topic, log = self._log
        self._report(
            f"{topic}-{log}: offsets {self.offset} to {end - 1} were {fate} before they were "
            "known to be in Kafka"
        )
        self.offset = end

    def _is_committed(self, batch: StoredBatch) -> bool | None:
        header = batch.header
        if not header.attributes & TRANSACTIONAL:
            return True
        if self._markers is None:
            self._markers = _Markers(self._store.cursor(*self._log, header.base_offset))
        return self._markers.outcome(header.producer_id, header.last_offset)

    def _open_transaction(self, batch: StoredBatch) -> OpenTransactionError:
        topic, log = self._log
        return OpenTransactionError(
            f"{topic}-{log} has a transaction that is still open, from offset "
            f"{batch.header.base_offset}: copy the log again once it has ended"
        )


class _Markers:
    """Reads ahead in a broker's log, to learn how its transactions end."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._by_producer: dict[int, deque[tuple[int, bool]]] = defaultdict(deque)

    def outcome(self, producer_id: int, offset: int) -> bool | None:
        """Whether this producer's record is committed, or None if no marker says. Offsets rise."""
        markers = self._by_producer[producer_id]
        while True:
            while markers and markers[0][0] < offset:
                markers.popleft()
            if markers:
                return markers[0][1]
            if not (batches := self._cursor.poll()):
                return None
            for batch in batches:
                if batch.header.attributes & CONTROL:
                    self._by_producer[batch.header.producer_id].extend(
                        (record.offset, record.key == _COMMIT)
                        for record in batch.records(control=True)
                        if record.key in (_ABORT, _COMMIT)
                    )


def _mark(batch: StoredBatch) -> int:
    return (batch.header.attributes & MARK_MASK) >> MARK_SHIFT
