"""One local log as the forwarder sees it: a LogReader for its batches, and their Progress.

These rules make Kafka store each record once. RocketMQ has no stamps, and needs only the first:
there an offset gives a record its message id.

1. Only synced batches leave. Otherwise power loss could put other records at the offsets of a
   batch in doubt, and the broker would drop them as duplicates.
2. A batch's stamp is saved before the batch leaves. After a kill, the same records go again with
   the same stamp, and the broker drops them if it has them.
3. All later records go under a new producer id. So a stamp never comes to mean other records, even
   if power loss brings back an old position.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from attrs import Factory, define, evolve

from storage_local import Cursor, OffsetGoneError, Store, StoredBatch, StoreError, Topic
from storage_local.forwarding import fingerprint
from storage_local.records.header import (
    CODEC_MASK,
    CONTROL,
    LOG_APPEND_TIME,
    MARK_MASK,
    MARK_SHIFT,
    TRANSACTIONAL,
    set_mark,
)
from storage_local.records.record import Record

from ...routing.hints import HINTED, PINNED
from ..kafka.encoding import encode
from ..kafka.failure import BAD_RECORDS, Code, Failure
from ..kafka.partition import SEQUENCES, BatchListener, Sendable, Stamp
from ..kafka.settings import REMEMBERED_BATCHES
from ..kafka.splitting import split
from .directory import UNKNOWN, Generation, Position, Slot, SpoolDirectory
from .refusals import Refusals
from .upstream import Partition, Sender, log_name

_ABORT, _COMMIT = b"\0\0\0\0", b"\0\0\0\1"  # the keys of transaction markers
# A Produce request gets INVALID_TOPIC_EXCEPTION only for one of Kafka's own topics. A name that
# collides with another gets it for Metadata, which fails no batch, so those records wait.
_NEVER_TAKEN = {*BAD_RECORDS, Code.INVALID_TOPIC_EXCEPTION}


@define
class ForwarderState:
    """What the parts of one forwarder share."""

    directory: SpoolDirectory
    refusals: Refusals
    sender: Sender
    #: "Kafka" or "RocketMQ", for messages.
    cluster_kind: str
    report: Callable[[str], None]
    #: Saves the changed positions at once.
    save: Callable[[], None]
    #: Raises StoreError if the directory no longer holds the store that was opened.
    check_fence: Callable[[], None]
    #: What is left of `buffer_memory`.
    free_memory: int
    #: The fingerprint of the cluster that the sender is talking to.
    cluster: bytes = UNKNOWN
    stored_records: int = 0
    #: The topics to visit in the next step.
    ready: dict[str, None] = Factory(dict)
    unsaved: dict["Progress", None] = Factory(dict)
    #: By topic, the bytes that have been forwarded and may still be on disk.
    untrimmed: dict[str, int] = Factory(dict)
    #: The last error of each part of the forwarder that is stuck.
    errors: dict[object, Failure] = Factory(dict)


class Progress:
    """Keeps one Position up to date with the sender's answers.

    It is the BatchListener for the batches that go from one log to one partition of the cluster.
    """

    is_expired = False

    def __init__(
        self,
        state: ForwarderState,
        topic: str,
        slot: Slot,
        position: Position,
        log_name: str,
        is_for_a_log: bool = True,
    ) -> None:
        """`is_for_a_log` is False if it tracks one partition's share of a Repartition."""
        self.slot = slot
        #: Of the log that the records are from.
        self.log_name = log_name
        self.is_for_a_log = is_for_a_log
        #: What the file holds. `to_save` adds the changes since.
        self.position = position
        self.offset = position.offset
        self._state = state
        self._topic = topic
        self._partition: Partition | None = None
        self._kafka_topic = UNKNOWN
        #: Of each batch that the sender has: the offset at which it ends, and its size.
        self._held: deque[tuple[int, int]] = deque()
        self._stamped: list[Sendable] = []
        #: Saved stamps whose batches have not been read again yet.
        self._restoring = deque(position.in_doubt)

    @property
    def is_busy(self) -> bool:
        return bool(self._held)

    @property
    def handed_over_to(self) -> int:
        """The offset up to which records are settled, or are with the sender."""
        return self._held[-1][0] if self._held else self.offset

    @property
    def restoring_end(self) -> int:
        """The offset at which the batches that an earlier forwarder left in doubt end, or 0."""
        return self._restoring[-1][0] if self._restoring else 0

    def check_stamps(self, kafka_topic: bytes, has_partition: bool) -> None:
        """Forget what was under way for another cluster, or an earlier topic of this name."""
        saved, self._kafka_topic = self.position, kafka_topic
        is_other_topic = len({saved.kafka_topic, kafka_topic, UNKNOWN}) == 3
        is_obsolete = saved.cluster != self._state.cluster or is_other_topic
        if is_obsolete or not has_partition:
            self._restoring.clear()
        if is_obsolete and saved.repartition_count:
            self.set_repartition()

    def send(self, partition: int, batches: Iterable[Sendable]) -> None:
        sender = self._state.sender
        self._partition = sender.partition(self._topic, partition)
        for batch in batches:
            self._held.append((batch.record_ids[-1] + 1, batch.encoded.size))
            self._state.free_memory -= batch.encoded.size
            sender.add(self._topic, partition, self._restore(batch, self._partition))

    def move_to(self, offset: int) -> None:
        """Skip to an offset with nothing to send before it. The sender must have no batch."""
        while self._restoring and self._restoring[0][0] <= offset:
            self._restoring.popleft()
        self.offset = offset
        self._state.unsaved[self] = None

    def set_repartition(self, end: int = 0, count: int = 0) -> None:
        """Record that the records up to `end` go to `count` partitions. No arguments end that."""
        self.position = evolve(self.position, repartition_end=end, repartition_count=count)
        self._state.unsaved[self] = None

    def take_back(self, keep: int) -> int | None:
        """Take back all but `keep` batches from the sender. Return the offset to read from."""
        if self._partition is None or len(self._held) <= keep:
            return None
        while len(self._held) > keep:
            self._state.free_memory += self._held.pop()[1]
        end, batches = self._held[-1][0], self._partition.batches
        while batches and batches[-1].record_ids[0] >= end:
            batches.pop()
        return end

    def forget(self) -> None:
        """Forget our batches, because the sender no longer has them."""
        self._state.free_memory += sum(size for _, size in self._held)
        self._held.clear()
        self._restoring.clear()
        self._stamped, self._partition = [], None
        self._state.errors.pop(self, None)

    def to_save(self) -> Position:
        self._stamped = [batch for batch in self._stamped if batch.stamp]
        stamps = [(batch.record_ids[-1] + 1, batch.stamp) for batch in self._stamped if batch.stamp]
        if self._restoring and not stamps:
            return evolve(self.position, offset=self.offset, in_doubt=tuple(self._restoring))
        self.position = Position(
            self.position.topic,
            self.offset,
            self._state.cluster,
            stamps[0][1].producer if stamps else None,
            self._kafka_topic,
            tuple((end, stamp.sequence) for end, stamp in stamps),
            self._partition.acknowledged_end if self._partition and stamps else None,
            self.position.repartition_end,
            self.position.repartition_count,
        )
        return self.position

    # As a BatchListener:

    def on_send(self, batch: Sendable) -> None:
        if batch not in self._stamped:
            self._stamped.append(batch)
        self._state.unsaved[self] = None

    def on_attempt_failed(self, batch: Sendable) -> None:
        pass

    def on_stored(
        self, batch: Sendable, partition: int, offset: int | None, appended_ms: int | None
    ) -> None:
        self._state.stored_records += len(batch.record_ids)
        self._settle(batch)

    def on_failed(self, batch: Sendable, failure: Failure) -> bool:
        """Retry, unless Kafka will never take the records. An operator can fix other errors."""
        state = self._state
        if failure.code in _NEVER_TAKEN:
            if (disk_failure := self.set_aside(batch, failure.reason)) is None:
                return False
            failure = disk_failure
        if self not in state.errors:
            state.ready[self._topic] = None
        state.errors[self] = failure
        return True

    def set_aside(self, batch: Sendable, reason: str) -> Failure | None:
        """Settle records that the cluster will never take, or return why the disk cannot."""
        assert self._partition
        try:
            self.store_refused(self._partition.partition, batch, PINNED, reason)
        except StoreError as error:
            return Failure(str(error), error.retriable, cause=error)
        self._settle(batch)
        self._state.save()  # only the newest refusal is recognised after a kill
        return None

    def store_refused(self, partition: int, batch: Sendable, mark: int, reason: str) -> None:
        self._state.check_fence()  # or this would make the directory again, open to other users
        refusals = self._state.refusals
        refusals.add(self._topic, partition, batch, mark, self.position.topic.hex() + self.slot[0])
        count = len(batch.record_ids)
        self._state.report(f"{reason}; {count} record(s) are set aside in {refusals.path}")

    def _settle(self, batch: Sendable) -> None:
        state = self._state
        batch.stamp, self.offset = None, batch.record_ids[-1] + 1
        while self._held and self._held[0][0] <= self.offset:
            size = self._held.popleft()[1]
            state.free_memory += size
            state.untrimmed[self._topic] = state.untrimmed.get(self._topic, 0) + size
        state.errors.pop(self, None)
        state.unsaved[self] = state.ready[self._topic] = None

    def _restore(self, batch: Sendable, partition: Partition) -> list[Sendable]:
        """Give a batch, or the parts into which it had been split, their saved stamps."""
        saved, parts = self.position, []
        if self._restoring and not partition.batches:
            is_whole = len(self._restoring) == len(saved.in_doubt)
            partition.acknowledged_end = saved.acknowledged_end if is_whole else None
        while self._restoring:
            end, sequence = self._restoring.popleft()
            count = bisect_left(batch.record_ids, end)
            if not count:  # the log has lost that batch
                partition.acknowledged_end = None
                continue
            if batch.record_ids[count - 1] + 1 != end or saved.producer is None:
                self._restoring.clear()  # these are not the records that were sent
                break
            part, *rest = split(batch, [count]) if count < len(batch.record_ids) else [batch]
            part.stamp, part.in_doubt = Stamp(saved.producer, sequence), True
            self._stamped.append(part)
            parts.append(part)
            if not rest:
                return parts
            (batch,) = rest
        return [*parts, batch]


class OpenTransactionError(StoreError):
    """A log that was copied from a broker does not say how a transaction ends."""


class UnsentBatch(NamedTuple):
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

    def sendable(self, listener: BatchListener) -> Sendable | None:
        """Use the stored bytes if they are exactly what to send, or else encode the records."""
        header = self.batch.header
        is_whole = header.record_count == header.last_offset_delta + 1
        if (
            is_whole
            and header.base_offset >= self.start
            and not header.attributes & LOG_APPEND_TIME
        ):
            offsets = range(header.base_offset, header.last_offset + 1)
            return Sendable.of_bytes(listener, offsets, self.batch.data)
        records = self.records()
        return from_records(listener, records, self.codec_id, self.mark) if records else None


def from_records(
    listener: BatchListener, records: Sequence[Record], codec_id: int, mark: int = PINNED
) -> Sendable:
    data = encode(records, codec_id)
    set_mark(data, mark)
    return Sendable.of_bytes(listener, [record.offset for record in records], data)


class LogReader:
    """Reads a log's synced and committed batches, as a consumer would see them."""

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

    def read(self, until: int, with_hints: bool) -> list[UnsentBatch]:
        """Return the next few batches that end by `until`. Report records that are gone."""
        start = self.offset
        taken: list[UnsentBatch] = []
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
                if is_committed:
                    taken.append(UnsentBatch(batch, self.offset))
            self.offset = header.last_offset + 1
        self._cursor = cursor
        return taken

    def _skip(self, end: int, fate: str) -> None:
        topic, log = self._log
        self._report(
            f"{topic}-{log}: offsets {self.offset} to {end - 1} were {fate} before they were "
            "known to be in the cluster"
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


@define(eq=False)
class LocalLog:
    number: int
    generation: Generation
    reader: LogReader
    progress: Progress
    #: After an error from the store, the log is not read until this time.
    retry_at: float = 0.0

    @property
    def partition(self) -> int:
        return self.number - self.generation.first_log

    @property
    def is_behind(self) -> bool:
        return self.progress.offset < self.reader.end or bool(self.retry_at)


def open_log(state: ForwarderState, topic: Topic, number: int, generation: Generation) -> LocalLog:
    directory, store = state.directory, state.directory.store
    slot, position = directory.slot(topic.name, number), directory.position(topic, number)
    problem = None if position else "is damaged"
    if position and position.offset > store.end_offset(topic.name, number):
        # Syncing makes our own store skip the offsets that it has lost. If the position is still
        # past the end, this is a broker's log that was replaced.
        is_past_end = position.offset > store.sync(topic.name, number)
        problem = "is past the end of its log" if is_past_end else None
    if position is None or problem:
        state.report(f"{slot[0]} {problem}: all that is kept of that log will be sent again")
        position = Position(fingerprint(topic.id))
        directory.save([(slot, position)])
    if position.producer and position.first_sequence is not None and not topic.imported:
        position = evolve(position, in_doubt=_in_doubt_in_format_1(state, topic, number, position))
    reader = LogReader(store, topic, number, position.offset, state.report)
    progress = Progress(state, topic.name, slot, position, log_name(topic, number))
    return LocalLog(number, generation, reader, progress)


def _in_doubt_in_format_1(
    state: ForwarderState, topic: Topic, number: int, position: Position
) -> tuple[tuple[int, int], ...]:
    found: list[tuple[int, int]] = []
    offset, sequence = position.offset, position.first_sequence or 0
    with suppress(StoreError):  # reading the log will raise it again, and report it
        batches = state.directory.store.read_batches(topic.name, number, offset)
        for header in (batch.header for batch in islice(batches, REMEMBERED_BATCHES)):
            if header.base_offset != offset or not header.record_count:
                break
            if header.attributes & MARK_MASK:  # format 1 had no marks, so this batch is newer
                break
            offset = header.last_offset + 1
            found.append((offset, sequence))
            sequence = (sequence + header.record_count) % SEQUENCES
    return tuple(found)
