"""Keep one position up to date with the sender, so that Kafka stores each record once.

A batch's stamp is saved before the batch leaves. After a kill, the same records go again under the
same stamp, and the broker drops them if it has them. Everything after them goes under a new
producer id, so a stamp never comes to mean other records, even if power loss brings back an old
position.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable

from attrs import Factory, define, evolve

from storage_local import StoreError

from ...routing.hints import PINNED
from ..kafka.batches import Sendable, Stamp
from ..kafka.failure import BAD_RECORDS, Failure
from ..kafka.partition import PartitionSender
from ..kafka.sender import KafkaSender
from .directory import Slot, SpoolDirectory
from .position import UNKNOWN, Position
from .refusals import Refusals


@define
class Shared:
    """What the parts of one forwarder share."""

    directory: SpoolDirectory
    refusals: Refusals
    sender: KafkaSender
    report: Callable[[str], None]
    #: Save the positions now.
    save: Callable[[], None]
    #: What is left of `buffer_memory`.
    room: int
    #: The fingerprint of the cluster that the sender is talking to.
    cluster: bytes = UNKNOWN
    stored_records: int = 0
    #: The topics that may be able to go on.
    ready: dict[str, None] = Factory(dict)
    unsaved: dict["Progress", None] = Factory(dict)
    #: By topic, the bytes that have been forwarded and may still be on disk.
    untrimmed: dict[str, int] = Factory(dict)
    #: Why parts of the forwarder are stuck.
    troubles: dict[object, Failure] = Factory(dict)


class Progress:
    """The origin of the batches that go from one log to one of Kafka's partitions."""

    is_abandoned = False

    def __init__(
        self, shared: Shared, topic: str, slot: Slot, position: Position, is_for_a_log: bool = True
    ) -> None:
        """Unless `is_for_a_log`, it is for one partition's share of a `Placing`."""
        self.slot = slot
        self.is_for_a_log = is_for_a_log
        #: What the file holds, but for the changes that `to_save` adds.
        self.position = position
        self.offset = position.offset
        self._shared = shared
        self._topic = topic
        self._partition: PartitionSender | None = None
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
        is_void = saved.cluster != self._shared.cluster or is_other_topic
        if is_void or not has_partition:
            self._restoring.clear()
        if is_void and saved.placing_count:
            self.set_placing()

    def send(self, partition: int, batches: Iterable[Sendable]) -> None:
        sender = self._shared.sender
        self._partition = sender.partition(self._topic, partition)
        for batch in batches:
            self._held.append((batch.positions[-1] + 1, batch.encoded.size))
            self._shared.room -= batch.encoded.size
            sender.add(self._topic, partition, self._restore(batch, self._partition))

    def move_to(self, offset: int) -> None:
        """With no batch in the sender: note that there is nothing to send before this offset."""
        while self._restoring and self._restoring[0][0] <= offset:
            self._restoring.popleft()
        self.offset = offset
        self._shared.unsaved[self] = None

    def set_placing(self, end: int = 0, count: int = 0) -> None:
        """Note that the records up to `end` are being placed among `count`, or that none are."""
        self.position = evolve(self.position, placing_end=end, placing_count=count)
        self._shared.unsaved[self] = None

    def take_back(self, keep: int) -> int | None:
        """Free the batches behind the first `keep`. Returns the offset to read again from."""
        if self._partition is None or len(self._held) <= keep:
            return None
        while len(self._held) > keep:
            self._shared.room += self._held.pop()[1]
        end, batches = self._held[-1][0], self._partition.batches
        while batches and batches[-1].positions[0] >= end:
            batches.pop()
        return end

    def forget(self) -> None:
        """The sender no longer has our batches."""
        self._shared.room += sum(size for _, size in self._held)
        self._held.clear()
        self._restoring.clear()
        self._stamped, self._partition = [], None
        self._shared.troubles.pop(self, None)

    def to_save(self) -> Position:
        self._stamped = [batch for batch in self._stamped if batch.stamp]
        stamps = [(batch.positions[-1] + 1, batch.stamp) for batch in self._stamped if batch.stamp]
        if self._restoring and not stamps:
            return evolve(self.position, offset=self.offset, in_doubt=tuple(self._restoring))
        self.position = Position(
            self.position.topic,
            self.offset,
            self._shared.cluster,
            stamps[0][1].producer if stamps else None,
            self._kafka_topic,
            tuple((end, stamp.sequence) for end, stamp in stamps),
            self._partition.acknowledged_end if self._partition and stamps else None,
            self.position.placing_end,
            self.position.placing_count,
        )
        return self.position

    # As an origin:

    def sending(self, batch: Sendable) -> None:
        if batch not in self._stamped:
            self._stamped.append(batch)
        self._shared.unsaved[self] = None

    def returned(self, batch: Sendable) -> None:
        pass

    def stored(
        self, batch: Sendable, partition: int, offset: int | None, appended_ms: int | None
    ) -> None:
        self._shared.stored_records += len(batch.positions)
        self._settle(batch)

    def failed(self, batch: Sendable, failure: Failure) -> bool:
        """Only records that Kafka will never take are given up. An operator can end the rest."""
        shared = self._shared
        if failure.code in BAD_RECORDS:
            try:
                assert self._partition
                self.set_aside(self._partition.partition, batch, PINNED, failure.reason)
            except StoreError as error:
                failure = Failure(str(error), error.retriable, cause=error)
            else:
                self._settle(batch)
                shared.save()  # only the newest refusal is recognised after a kill
                return False
        if self not in shared.troubles:
            shared.ready[self._topic] = None
        shared.troubles[self] = failure
        return True

    def set_aside(self, partition: int, batch: Sendable, mark: int, reason: str) -> None:
        refusals = self._shared.refusals
        refusals.add(self._topic, partition, batch, mark, self.position.topic.hex() + self.slot[0])
        count = len(batch.positions)
        self._shared.report(f"{reason}; {count} record(s) are set aside in {refusals.path}")

    def _settle(self, batch: Sendable) -> None:
        shared = self._shared
        batch.stamp, self.offset = None, batch.positions[-1] + 1
        while self._held and self._held[0][0] <= self.offset:
            size = self._held.popleft()[1]
            shared.room += size
            shared.untrimmed[self._topic] = shared.untrimmed.get(self._topic, 0) + size
        shared.troubles.pop(self, None)
        shared.unsaved[self] = shared.ready[self._topic] = None

    def _restore(self, batch: Sendable, partition: PartitionSender) -> list[Sendable]:
        """Give a batch, or the parts into which it had been split, their saved stamps."""
        saved, parts = self.position, []
        if self._restoring and not partition.batches:
            is_whole = len(self._restoring) == len(saved.in_doubt)
            partition.acknowledged_end = saved.acknowledged_end if is_whole else None
        while self._restoring:
            end, sequence = self._restoring.popleft()
            count = bisect_left(batch.positions, end)
            if not count:  # the log has lost that batch
                partition.acknowledged_end = None
                continue
            if batch.positions[count - 1] + 1 != end or saved.producer is None:
                self._restoring.clear()  # these are not the records that were sent
                break
            part, *rest = batch.split([count]) if count < len(batch.positions) else [batch]
            part.stamp, part.in_doubt = Stamp(saved.producer, sequence), True
            self._stamped.append(part)
            parts.append(part)
            if not rest:
                return parts
            (batch,) = rest
        return [*parts, batch]
