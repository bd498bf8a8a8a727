"""Forward one partition, so that Kafka stores each batch once however often we are killed.

1. A producer id or epoch is synced to disk before anything is sent under it.
2. A batch's sequence follows from the saved position, so a resent batch is a repeat.
3. At most five batches are sent beyond the saved position, because a broker remembers five.
4. After any failure, everything is read and sent again from the position.
5. The position passes a batch only on that batch's own acknowledgement. If the broker refuses its
   sequence, a new epoch begins; kafka/sequence.py says why.
"""

import math
from collections import deque
from collections.abc import Callable

from attrs import evolve, frozen

from storage_local import StoreError, Topic
from storage_local.forwarding import fingerprint
from storage_local.records.header import Bytes

from ...routing.backoff import Backoff
from ..kafka.cluster import Cluster
from ..kafka.failure import OUT_OF_SEQUENCE, Code, Failure
from ..kafka.lane import Lane
from ..kafka.protocol import PartitionResult, ProducerId
from ..kafka.sequence import SEQUENCES, next_epoch
from ..kafka.settings import REMEMBERED_BATCHES
from .directory import SpoolDirectory
from .position import Position
from .source import Gap, Outgoing, Source

# These are about the batch. Any other refusal is one that an operator can end.
_REFUSED_FOR_GOOD = {
    Code.MESSAGE_TOO_LARGE,
    Code.RECORD_LIST_TOO_LARGE,
    Code.INVALID_TIMESTAMP,
    Code.INVALID_RECORD,
}
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.2


@frozen
class Surroundings:
    directory: SpoolDirectory
    cluster: Cluster
    report: Callable[[str], None]
    backoff: Backoff


class SpoolLane(Lane[Outgoing]):
    def __init__(self, topic: Topic, partition: int, surroundings: Surroundings) -> None:
        super().__init__(topic.name, partition)
        self._directory, self._cluster = surroundings.directory, surroundings.cluster
        self._report, self._backoff = surroundings.report, surroundings.backoff
        self.topic_id = topic.id
        self.path = self._directory.position_path(topic.name, partition)
        self.position = self._load(topic)
        #: What the file holds. The forwarder saves `position` before the client sends again.
        self.saved = self.position
        #: Why nothing has been forwarded since.
        self.trouble: Failure | None = None
        self.caught_up = False
        self.held_bytes = self.untrimmed_bytes = self.stored_records = 0
        self._source = Source(self._directory.store, topic, partition)
        self._source.seek(self.position.offset)
        self._sent: deque[Outgoing] = deque()
        self._next_sequence = self.position.sequence
        self._setback: Failure | None = None  # the oldest batch's, until all have been answered
        self._single_file = True  # a broker lets a producer that it does not know start anywhere
        self._failures = 0
        self._pause = _SHORTEST_PAUSE
        self._resume_at = 0.0

    def _load(self, topic: Topic) -> Position:
        position = self._directory.position(topic, self.partition)
        if position and position.offset <= self._directory.store.end_offset(*self._key):
            return position
        problem = "is past the end of its log" if position else "is damaged"
        self._report(f"{self.path} {problem}: all that is kept of {self} will be sent again")
        start = Position(fingerprint(topic.id))
        self._directory.save([(self.path, start)], sync=True)
        return start

    @property
    def _key(self) -> tuple[str, int]:
        return self.topic, self.partition

    def prepare(self, now: float, may_read: bool) -> float:
        """Recover, read and get ready to send. Returns when to call again."""
        try:
            if self._setback and not self.flying:
                self._recover(self._setback, now)
            if now < self._resume_at:
                return self._resume_at
            if not self._setback and (self.waiting or may_read):
                return self._fill(now)
        except StoreError as error:
            self.set_back(Failure(str(error), error.retriable, cause=error))
        return now if self._setback and not self.flying else math.inf

    def set_back(self, failure: Failure) -> None:
        self._setback = self._setback or failure
        self.waiting.clear()

    def _fill(self, now: float) -> float:
        if len(self.waiting) >= REMEMBERED_BATCHES:
            return math.inf
        if not self._source.has_more():
            if self.waiting or self.flying:
                return math.inf
            self.position = evolve(self.position, offset=self._source.offset)  # past any markers
            self.caught_up, self.trouble = True, None
            return self._rest(now)
        self.caught_up = False
        if not self._is_ready():
            return now if self._setback else math.inf
        before = self._source.offset
        batches = self._source.read()
        self.waiting += batches
        self.held_bytes += sum(batch.size for batch in batches)
        if self._source.offset == before:
            return self._rest(now)
        self._pause = _SHORTEST_PAUSE
        return math.inf if self.waiting else now

    def _rest(self, now: float) -> float:
        self._resume_at = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._resume_at

    def _is_ready(self) -> bool:
        """Whether we know the partition and who we are. If not, the cluster is being asked."""
        count = len(self._cluster.leaders(self.topic))
        if not count:
            self._cluster.find(self.topic)
            return False
        if self.partition >= count:
            self._cluster.doubt_leaders()
            what = f"Kafka's topic {self.topic!r} has no partition {self.partition}, only {count}"
            self.set_back(Failure(f"{what}; add partitions to it", retriable=False))
            return False
        cluster = fingerprint(self._cluster.id)
        if self.position.producer and self.position.cluster == cluster:
            return True
        if self.flying or self.waiting or not (producer := self._cluster.producer()):
            return False
        if self.position.offset and self.position.cluster != cluster:
            self._report(f"{self} was forwarded to another cluster up to {self.position.offset}")
        self.position = evolve(self.position, cluster=cluster)
        self._become(producer)
        return True

    def _become(self, producer: ProducerId | None) -> None:
        if producer is None:  # the id that the other lanes share may be the one that we give up
            self._cluster.newest_producer = None
        self.position = evolve(self.position, producer=producer, sequence=0)
        self._next_sequence, self._single_file = 0, True

    def _recover(self, failure: Failure, now: float) -> None:
        producer = self.position.producer
        if failure.code in _REFUSED_FOR_GOOD:
            self._set_aside(self._sent[0], failure)
        elif isinstance(gap := failure.cause, Gap) and gap.start <= self.position.offset:
            self._report(f"{self}: {gap} before they were known to be in Kafka")
            self.position = evolve(self.position, offset=gap.end)
        elif failure.code not in (*OUT_OF_SEQUENCE, Code.INVALID_PRODUCER_EPOCH):
            self._wait_out(failure, now)
            return
        # Sequences are about to mean other batches, so fence whatever may be on its way.
        fenced = failure.code == Code.INVALID_PRODUCER_EPOCH
        self._become(next_epoch(producer) if producer and not fenced else None)
        if failure.code in _REFUSED_FOR_GOOD:
            self._rewind()
        else:
            self._wait_out(evolve(failure, retriable=True), now)

    def _set_aside(self, batch: Outgoing, failure: Failure) -> None:
        self._setback = None  # so that a disk error here becomes the setback
        self._directory.set_aside(*self._key, batch.stamped())
        self._report(
            f"{failure.reason}; its {batch.header.record_count} record(s) are set aside in "
            f"{self._directory.refused_path}"
        )
        self.position = evolve(self.position, offset=batch.end_offset)
        self.untrimmed_bytes += batch.size

    def _wait_out(self, failure: Failure, now: float) -> None:
        self._failures += 1
        self.trouble, self._resume_at = failure, now + self._backoff.after(self._failures)
        self._rewind()

    def _rewind(self) -> None:
        self._source.seek(self.position.offset)
        self._sent.clear()
        self._next_sequence, self._single_file = self.position.sequence, True
        self._setback, self.held_bytes = None, 0

    def may_send(self) -> bool:
        window = 1 if self._single_file else REMEMBERED_BATCHES
        return bool(self.waiting) and len(self._sent) < window

    def pack(self, batch: Outgoing) -> Bytes:
        assert self.position.producer and self.saved == self.position
        sequence = self._next_sequence
        self._next_sequence = (sequence + batch.header.record_count) % SEQUENCES
        self._sent.append(batch)
        return batch.stamped(*self.position.producer, sequence)

    def stored(self, batch: Outgoing, result: PartitionResult) -> None:
        if batch is not self._sent[0]:  # an earlier one has failed
            return
        self._sent.popleft()
        sequence = (self.position.sequence + batch.header.record_count) % SEQUENCES
        self.position = evolve(self.position, offset=batch.end_offset, sequence=sequence)
        self.stored_records += batch.header.record_count
        self.held_bytes -= batch.size
        self.untrimmed_bytes += batch.size
        self._single_file = False
        self._failures, self.trouble = 0, None

    def failed(self, batch: Outgoing, failure: Failure) -> None:
        if batch is self._sent[0]:
            self.set_back(failure)

    def returned(self, batches: list[Outgoing], failure: Failure) -> None:
        self.set_back(failure)
