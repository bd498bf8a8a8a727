"""One partition's batches: their sequence numbers, their order across retries, and splitting.

A batch's stamp is its producer id, epoch and first sequence number. A batch is in doubt if an
attempt may have stored it but no acknowledgement came. The rules are:

1. A batch keeps its stamp for as long as the epoch lasts, so the broker drops a retry as a
   duplicate. A broker remembers only a producer's last five batches in each partition, so at most
   five are in doubt.
2. A broker accepts any sequence from a producer that it does not know, so it could store a later
   batch without an earlier one. So batches go one at a time, unless the broker is sure to know us:
   it has just acknowledged a batch whose timestamp is too recent for our id to have expired.
3. After a restart, a broker remembers only the last batch, and refuses duplicates of the others as
   out of order. We then probe: the later batches in doubt are sent one by one. If one is
   acknowledged as a duplicate, and its offset leaves room for those before it, they are stored
   too. Without that proof, all are sent again in a new epoch. That may store them twice, but
   cannot lose them.
4. In a transaction, only the coordinator gives out epochs. Where a new one is needed, the
   transaction fails instead: see transactions.py.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from time import time
from typing import NamedTuple, Protocol, Self

from attrs import define, evolve

from storage_local.records.builder import mark_transactional
from storage_local.records.header import Bytes
from storage_local.records.record import Record

from ..net.address import Address
from .cluster import Cluster
from .connection import Connection
from .encoding import Encoded, EncodedBytes, encode
from .failure import BAD_RECORDS, OUT_OF_SEQUENCE, TOO_LARGE, Code, Failure
from .protocol import ProducerId
from .settings import Settings
from .splitting import split, split_refused, split_to_fit
from .wire import PartitionResult

SEQUENCES = 2**31
LAST_EPOCH = 2**15 - 1

_new_tuple = tuple.__new__  # calling a NamedTuple runs interpreted code
_RECENT_ACK = 60.0
_FRESH_MS = 12 * 3_600_000  # half of the default producer.id.expiration.ms
_EXPIRED = Failure("it expired while it waited for its broker", retriable=False)


class Stamp(NamedTuple):
    """What a broker recognises a duplicate by. One stamp is never used for other records."""

    producer: ProducerId
    sequence: int


class BatchListener(Protocol):
    """Is told what happens to a batch, and to each of its parts if it is split."""

    @property
    def is_expired(self) -> bool:
        """Whether the records have been given up, and must not be sent any more."""

    def on_send(self, batch: "Sendable") -> None:
        """The batch has its stamp, and will leave after the next call of `before_sending`."""

    def on_attempt_failed(self, batch: "Sendable") -> None:
        """An attempt has ended with no acknowledgement."""

    def on_stored(
        self, batch: "Sendable", partition: int, offset: int | None, appended_ms: int | None
    ) -> None:
        """Kafka has the batch. `appended_ms` is given if the topic uses LogAppendTime."""

    def on_failed(self, batch: "Sendable", failure: Failure) -> bool:
        """Return whether to retry. With a code in BAD_RECORDS, every record is at fault."""


class Transaction(Protocol):
    """What a partition needs of a transactional producer's coordinator."""

    def add(self, partition: "PartitionSender") -> None:
        """Call the partition's `join_transaction` once it may send."""

    def batch_failed(self, failure: Failure) -> None:
        """The transaction cannot commit. Its partitions are held, and their batches will fail."""


class Sendable:
    """A batch as the sender holds it.

    `record_ids` has a rising number for each record, by which the listener knows it: an index in a
    producer's batch, or an offset in a spool.
    """

    def __init__(
        self,
        listener: BatchListener,
        record_ids: Sequence[int],
        encoded: Encoded,
        max_timestamp: int,
    ) -> None:
        self.listener = listener
        self.record_ids = record_ids
        self.encoded = encoded
        self.max_timestamp = max_timestamp
        self.stamp: Stamp | None = None
        #: Failed attempts.
        self.attempts = 0
        #: An earlier attempt may have stored it.
        self.in_doubt = False
        #: The answer to the latest attempt, until the batches before this one are settled.
        self.answer: PartitionResult | Failure | None = None
        #: Set if the broker has refused each of its records by index. It then fails without being
        #: sent.
        self.refusal: Failure | None = None
        #: It was split from another batch.
        self.is_part = False

    @classmethod
    def of_bytes(cls, listener: BatchListener, record_ids: Sequence[int], data: Bytes) -> Self:
        """Wrap a stored batch, whose records are sent as they are."""
        encoded = EncodedBytes(data)
        return cls(listener, record_ids, encoded, encoded.header.max_timestamp)

    @classmethod
    def of_records(
        cls,
        listener: BatchListener,
        record_ids: Sequence[int],
        records: Sequence[Record],
        codec_id: int,
    ) -> Self:
        return cls.of_bytes(listener, record_ids, encode(records, codec_id))

    def part(
        self, record_ids: Sequence[int], records: Sequence[Record], codec_id: int
    ) -> "Sendable":
        part = Sendable.of_records(self.listener, record_ids, records, codec_id)
        part.attempts, part.in_doubt, part.is_part = self.attempts, self.in_doubt, True
        return part


@define
class LearnedTopicConfig:
    """What the brokers' answers have shown about a topic."""

    #: Its brokers put a timestamp in the answer to every duplicate, as Kafka 4 does.
    marks_duplicates: bool = False
    #: Larger batches are split before they are sent.
    largest_batch: float = math.inf
    #: Whether it replaces timestamps with the broker's time. None until that is known.
    has_append_time: bool | None = None


@define
class SenderContext:
    """What the partitions of one sender share."""

    settings: Settings
    cluster: Cluster
    #: Gives the time of the next attempt, from the number of failures and the current time.
    retry_at: Callable[[int, float], float]
    #: Records that were sent with a new stamp, or none, though an earlier attempt may have stored
    #: them.
    possible_duplicates: int = 0
    transaction: Transaction | None = None


class PartitionSender:
    """Decides which batch of one partition leaves next, and handles the answers."""

    def __init__(
        self, topic: str, partition: int, topic_config: LearnedTopicConfig, context: SenderContext
    ) -> None:
        self.topic = topic
        self.partition = partition
        #: The batches that are not settled, in order. A batch is settled once it is stored or given
        #: up.
        self.batches: deque[Sendable] = deque()
        self.in_flight = 0
        self.leader: Address | None = None
        #: Where the batches in flight are. Sending the next one elsewhere could overtake them.
        self.connection: Connection | None = None
        self.backoff_ends = 0.0
        #: Kafka's offset after the last acknowledged batch. None unless the broker knew us then.
        self.acknowledged_end: int | None = None
        #: It is not in the current transaction, so it may not send.
        self.is_held = context.transaction is not None
        self._transaction = context.transaction
        self._topic_config = topic_config
        self._context = context
        self._window = context.settings.batches_in_flight
        self._is_idempotent = context.settings.idempotent
        self._next = 0  # the index in `batches` of the next to send
        self._has_failure = False
        self._is_probing = False
        self._producer: ProducerId | None = None
        self._last_id: int | None = None
        self._sequence = 0
        #: Until then the broker is sure to know us (rule 2).
        self._known_until = 0.0  # by the wall clock, which also runs while the machine sleeps

    def __str__(self) -> str:
        return f"{self.topic}-{self.partition}"

    def next_batch(self, now: float) -> Sendable | None:
        """Return the batch that may leave now, if any."""
        if not self.in_flight:
            self.drop_settled(now)
        if self._has_failure or self._next >= len(self.batches) or now < self.backoff_ends:
            return None
        if self.is_held:
            assert self._transaction is not None
            self._transaction.add(self)
            return None
        batch = self.batches[self._next]
        if self.in_flight and not self._may_follow(batch):
            return None
        if batch.stamp is None:
            if batch.encoded.size > self._topic_config.largest_batch:
                batch = self._fit(batch)
            if self._is_idempotent and not self._has_producer():
                return None
        return batch

    def has_unsent(self) -> bool:
        return self._next < len(self.batches)

    def can_send_fast(self) -> bool:
        """Whether `next_batch` and `send` will run only compiled code. Ask `has_unsent` first."""
        if self._has_failure or self._is_probing:
            return False
        batch = self.batches[self._next]
        return not (
            self.is_held
            or batch.refusal is not None
            or batch.listener.is_expired
            or batch.encoded.size > self._topic_config.largest_batch
            or (self._is_idempotent and self._producer is None)
            or not batch.encoded.is_quick_to_seal()
        )

    def can_settle_fast(self, batch: Sendable, result: PartitionResult) -> bool:
        """Whether this answer will simply deliver this one batch, with no interpreted code."""
        batches = self.batches
        return not (
            result.code
            or result.base_offset < (self.acknowledged_end or 0)
            or self._has_failure
            or self._is_probing
            or self.connection is None
            or self.leader != self.connection.address
            or batch.is_part
            or batches[0] is not batch
            or (len(batches) > 1 and batches[1].answer is not None)
        )

    def send(self, batch: Sendable) -> Bytes:
        """Stamp and seal the batch that `next_batch` gave."""
        self._next += 1
        self.in_flight += 1
        batch.answer = None
        if batch.stamp is None and self._producer is not None:
            batch.stamp = _new_tuple(Stamp, (self._producer, self._sequence))
            self._sequence = (self._sequence + len(batch.record_ids)) % SEQUENCES
        batch.listener.on_send(batch)
        if batch.stamp is None:
            return batch.encoded.seal()
        (producer_id, epoch), sequence = batch.stamp
        data = batch.encoded.seal(producer_id, epoch, sequence)
        if self._transaction is not None:
            mark_transactional(data)
        return data

    def join_transaction(self, producer: ProducerId) -> None:
        self.is_held = False
        if producer != self._producer:
            self._producer, self._sequence = producer, 0
            self.acknowledged_end, self._known_until = None, 0.0

    def answered(self, batch: Sendable, answer: PartitionResult | Failure, now: float) -> None:
        self.in_flight -= 1
        batch.answer = answer
        if not isinstance(answer, PartitionResult):
            self._has_failure = True
            batch.in_doubt |= answer.may_be_written
            batch.listener.on_attempt_failed(batch)
        if self._is_probing:
            self._probe_answered(batch, now)
            return
        self._settle_stored()
        if self._has_failure and not self.in_flight:
            self._recover(now)

    def cannot_send(self, failure: Failure, now: float) -> None:
        """Count a failed attempt for every batch, because there is no connection or no id."""
        if self.in_flight:
            return
        failure = evolve(failure, may_be_written=False, code=None)
        self._rewind()
        batches, self.batches = self.batches, deque()
        for batch in batches:
            batch.attempts += 1
            if batch.answer is not None or batch.listener.on_failed(batch, failure):
                self.batches.append(batch)
            else:
                self._forget(batch)
        self._settle_stored()

    @property
    def needs_producer_id(self) -> bool:
        return self._is_idempotent and self._producer is None and self._transaction is None

    def drop_settled(self, now: float) -> None:
        """Fail the first batches if they are expired or refused. Nothing may be in flight."""
        while self.batches:
            head = self.batches[0]
            if head.listener.is_expired:
                self._rewind()
                self._fail_head(_EXPIRED, now)
            elif head.refusal is not None:
                self._fail_head(head.refusal, now)
            else:
                return

    def _may_follow(self, batch: Sendable) -> bool:
        """Whether a batch may leave while others are in flight (rules 1 and 2)."""
        if self._next >= self._window or batch.refusal or batch.listener.is_expired:
            return False
        if not self._is_idempotent:
            return True
        # A retry goes alone, so that later batches cannot push it out of the broker's memory.
        before = self.batches[self._next - 1]
        if batch.stamp is not None or before.attempts or before.in_doubt:
            return False
        wall = time()
        return wall < self._known_until and _is_fresh(before, wall)

    def _has_producer(self) -> bool:
        if self._producer is None:
            self._producer = self._context.cluster.producer(other_than=self._last_id)
        return self._producer is not None

    def _fit(self, batch: Sendable) -> Sendable:
        """Split the next batch until it is within the topic's limit, or is one record."""
        while parts := split_to_fit(batch, self._topic_config.largest_batch):
            self._replace(self._next, parts)
            batch = self.batches[self._next]
        return batch

    def _replace(self, index: int, parts: Sequence[Sendable]) -> None:
        self.batches.rotate(-index)
        self.batches.popleft()
        self.batches.extendleft(reversed(parts))
        self.batches.rotate(index)

    def _settle_stored(self) -> None:
        """Report the acknowledged batches at the front, and remove them."""
        batches = self.batches
        while batches:
            batch = batches[0]
            if type(batch.answer) is not PartitionResult:
                return
            result = batch.answer
            batches.popleft()
            self._next = max(self._next - 1, 0)
            offset = result.base_offset if result.base_offset >= 0 else None
            self.acknowledged_end, self._known_until = None, 0.0
            wall = time()
            if batch.stamp and offset is not None and _is_fresh(batch, wall):
                self.acknowledged_end = offset + len(batch.record_ids)
                if batch.stamp.producer == self._producer and not batch.in_doubt:
                    self._known_until = wall + _RECENT_ACK
            batch.listener.on_stored(
                batch, self.partition, offset, self._append_time(batch, result)
            )

    def _append_time(self, batch: Sendable, result: PartitionResult) -> int | None:
        """Return the broker's timestamp, if the topic uses LogAppendTime.

        On any topic, the answer to a duplicate has the batch's newest timestamp in that field.
        """
        time_ms, topic_config = result.log_append_time, self._topic_config
        if time_ms < 0 or not (batch.in_doubt and time_ms == batch.max_timestamp):
            topic_config.has_append_time = time_ms >= 0
        return time_ms if topic_config.has_append_time else None

    def _recover(self, now: float) -> None:
        """Handle the first batch's failure, once all batches behind it have been answered."""
        head = self.batches[0]
        failure = head.answer
        assert isinstance(failure, Failure)
        self._rewind()
        if self._transaction is not None and self._recover_in_transaction(head, failure, now):
            return
        if failure.code in BAD_RECORDS:
            self._start_epoch()
            self._isolate(head, failure, now)
        elif failure.code == Code.INVALID_PRODUCER_EPOCH:
            self._start_epoch(new_id=True)
            self._fail_head(failure, now)
        elif failure.code not in OUT_OF_SEQUENCE:
            self._fail_head(failure, now)
        elif head.in_doubt and self.acknowledged_end is not None:
            self._is_probing, self._next = True, 1
            self._continue_probing()
        else:
            is_first_of_epoch = head.stamp is not None and head.stamp.sequence == 0
            self._start_epoch()
            if is_first_of_epoch:  # a new epoch has already failed to help, so count an attempt
                self._fail_head(failure, now)

    def _recover_in_transaction(self, head: Sendable, failure: Failure, now: float) -> bool:
        """Handle a failure that would otherwise start an epoch. Returns whether it was one."""
        stamped = [batch for batch in self.batches if batch.stamp is not None]
        if failure.code in BAD_RECORDS and not [each for each in stamped if each.in_doubt]:
            assert head.stamp is not None
            self._sequence = head.stamp.sequence  # every use of these numbers has been refused
            for batch in stamped:
                batch.stamp = None
            self._isolate(head, failure, now)
        elif failure.code in BAD_RECORDS or failure.code == Code.INVALID_PRODUCER_EPOCH:
            self._fail_head(evolve(failure, retriable=False), now)
        else:
            return False
        return True

    def _rewind(self) -> None:
        """Send from the first batch again. Acknowledgements of later ones are kept."""
        for batch in islice(self.batches, self._window):
            if isinstance(batch.answer, Failure):
                batch.answer = None
            batch.in_doubt |= batch.answer is not None
        self._next, self._has_failure, self._is_probing, self._known_until = 0, False, False, 0.0

    def _start_epoch(self, new_id: bool = False) -> None:
        """Restart the sequence, and fence whatever is still on its way."""
        self._rewind()
        if self._transaction is not None:
            self._transaction.batch_failed(Failure(f"Kafka lost the order of batches for {self}"))
            return
        for batch in islice(self.batches, self._window):
            if batch.in_doubt and batch.stamp is not None:
                self._context.possible_duplicates += len(batch.record_ids)
            batch.stamp = batch.answer = None
        self._sequence, self.acknowledged_end = 0, None
        if self._producer is not None:
            self._last_id, epoch = self._producer
            needs_new_id = new_id or epoch >= LAST_EPOCH
            self._producer = None if needs_new_id else ProducerId(self._last_id, epoch + 1)

    def _fail_head(self, failure: Failure, now: float) -> None:
        head = self.batches[0]
        head.attempts += 1
        head.refusal = None
        if head.listener.on_failed(head, failure):
            self.backoff_ends = self._context.retry_at(head.attempts, now)
            if failure.may_be_written and not self._is_idempotent:
                self._context.possible_duplicates += len(head.record_ids)
        else:
            if self._transaction is not None and failure is not _EXPIRED:  # the engine knows of it
                self._transaction.batch_failed(failure)
            self._forget(self.batches.popleft())
            self._settle_stored()

    def _forget(self, batch: Sendable) -> None:
        """Give a batch up. If that leaves a gap, the broker's next answer starts a new epoch."""
        if batch.stamp is not None:
            self.acknowledged_end = None

    def _isolate(self, batch: Sendable, failure: Failure, now: float) -> None:
        """Split the first batch, so that only records that the broker cannot take will fail."""
        if len(batch.record_ids) == 1:
            self._fail_head(failure, now)
        elif parts := split_refused(batch, failure, str(self)):
            self._replace(0, parts)
        elif failure.code in TOO_LARGE:
            self._topic_config.largest_batch = min(
                self._topic_config.largest_batch, len(batch.encoded.seal()) / 2
            )
        else:
            self._replace(0, split(batch, [len(batch.record_ids) // 2]))

    def _probe_answered(self, batch: Sendable, now: float) -> None:
        failure = batch.answer
        if not isinstance(failure, Failure):
            self._next -= 1
            self._continue_probing()
        elif failure.code in OUT_OF_SEQUENCE:
            batch.answer, self._has_failure = None, False
            self._continue_probing()
        else:
            self._rewind()
            self._fail_head(evolve(failure, code=None, retriable=True), now)

    def _continue_probing(self) -> None:
        """Take the next step of rule 3. All batches before `_next` were out of order."""
        batch = self.batches[self._next] if self._next < len(self.batches) else None
        if batch is not None and isinstance(batch.answer, PartitionResult):
            if not self._prove(list(islice(self.batches, self._next)), batch.answer):
                self._start_epoch()
        elif batch is None or batch.stamp is None or not batch.in_doubt:
            self._start_epoch()

    def _prove(self, earlier: Sequence[Sendable], later: PartitionResult) -> bool:
        """Settle batches as stored, if a later one's offset leaves room for them."""
        offset = self.acknowledged_end
        assert offset is not None
        spare = later.base_offset - offset - sum([len(batch.record_ids) for batch in earlier])
        is_duplicate = later.log_append_time >= 0 or not (
            spare or self._topic_config.marks_duplicates
        )
        if spare < 0 or not is_duplicate:  # the broker may have stored it only now
            return False
        for batch in earlier:
            # Another producer's records may lie between them, and then their offsets are unknown.
            time_ms = later.log_append_time if self._topic_config.has_append_time else -1
            batch.answer = PartitionResult(0, -1 if spare else offset, time_ms)
            offset += len(batch.record_ids)
        self._rewind()
        self._settle_stored()
        return True


def _is_fresh(batch: Sendable, wall: float) -> bool:
    """Whether the batch is recent enough to keep our id from expiring on the broker."""
    return batch.max_timestamp > wall * 1000 - _FRESH_MS
