"""Lanes for the engine's batches, which turn a broker's answers into the engine's events."""

from typing import TYPE_CHECKING

from attrs import define, evolve

from storage_local.records.header import Bytes

from ...receipt import Ack, Receipt
from ...routing.queue import Queue
from ..base import Delivered, Event, Failed
from .cluster import Cluster
from .failure import OUT_OF_SEQUENCE, Failure
from .lane import Lane
from .protocol import PartitionResult
from .sequence import Sequencer

if TYPE_CHECKING:
    from ...accumulator.batch import ProducerBatch

_EXPIRED = Failure("it expired while it waited for its broker", retriable=False)


@define
class _AppendTimeAck(Ack):
    """The topic replaces each record's timestamp with the broker's time."""

    appended_ms: int

    def receipt(self, topic: str, queue: Queue, index: int, timestamp_ms: int) -> Receipt:
        return super().receipt(topic, queue, index, self.appended_ms)


class PlainLane(Lane["ProducerBatch"]):
    def __init__(self, topic: str, partition: int, events: list[Event]) -> None:
        super().__init__(topic, partition)
        self._events = events

    def may_send(self) -> bool:
        while self.waiting and self.waiting[0].finished:
            self.returned([self.waiting.popleft()], _EXPIRED)
        return bool(self.waiting)

    def pack(self, batch: "ProducerBatch") -> Bytes:
        batch.on_the_wire = True
        return batch.seal()

    def stored(self, batch: "ProducerBatch", result: PartitionResult) -> None:
        offset = result.base_offset if result.base_offset >= 0 else None
        appended = result.log_append_time
        ack = Ack(offset) if appended < 0 else _AppendTimeAck(offset, appended)
        self._events.append(Delivered([batch], ack))

    def failed(self, batch: "ProducerBatch", failure: Failure) -> None:
        self.returned([batch], failure)
        if failure.retriable:  # those behind it must not overtake its retry
            self.return_waiting(failure)

    def returned(self, batches: list["ProducerBatch"], failure: Failure) -> None:
        self._events.append(
            Failed(
                batches, failure.reason, failure.retriable, failure.may_be_written, failure.cause
            )
        )


class IdempotentLane(PlainLane):
    """Numbers its batches. One that is refused as out of sequence goes again in a new epoch."""

    def __init__(self, topic: str, partition: int, events: list[Event], cluster: Cluster) -> None:
        super().__init__(topic, partition, events)
        self.sequencer = Sequencer()
        self._cluster = cluster
        #: Why an earlier batch will be retried. It explains the refusals of those behind it.
        self._setback: Failure | None = None

    def may_send(self) -> bool:
        if not super().may_send():
            return False
        sequencer = self.sequencer
        if sequencer.admits(self.waiting[0].note, self.flying):
            return True
        if sequencer.producer is None:
            sequencer.producer = self._cluster.producer(other_than=sequencer.spent_id)
        return not self.flying and sequencer.producer is not None

    def pack(self, batch: "ProducerBatch") -> Bytes:
        self._setback = None
        stamp = batch.note = self.sequencer.stamp(batch.note, batch.record_count)
        batch.on_the_wire = True
        return batch.seal(*stamp.producer, stamp.sequence)

    def stored(self, batch: "ProducerBatch", result: PartitionResult) -> None:
        self.sequencer.stored(batch.note)
        super().stored(batch, result)

    def failed(self, batch: "ProducerBatch", failure: Failure) -> None:
        if failure.code in OUT_OF_SEQUENCE:
            if self._setback:
                failure = evolve(self._setback, may_be_written=False, code=failure.code)
            else:
                self.sequencer.lose()
        if failure.retriable:
            self._setback = self._setback or failure
        super().failed(batch, failure)
