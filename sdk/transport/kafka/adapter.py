"""Hands the engine's batches to a KafkaSender, and turns the results into events."""

from collections.abc import Sequence

from ...accumulator.batch import ProducerBatch
from ...accumulator.events import (
    Delivered,
    Event,
    Failed,
    PartDelivered,
    PartFailed,
    Retrying,
    Routed,
    RouteFailed,
    Shipment,
)
from ...record import Ack, Queue, Receipt
from ..base import Transport
from ..loan import Loan
from .cluster import Route
from .failure import Failure
from .partition import Sendable
from .replacing import place_again
from .sender import KafkaSender, Returned
from .settings import Settings
from .transactions import KafkaCoordinator

_NO_OFFSET = Ack(None)


class AdaptedTransport(Transport):
    """The methods of KafkaTransport that run at every turn, and so are compiled."""

    def __init__(self, adapter: "EngineAdapter") -> None:
        self._adapter = adapter
        self._sender = adapter.sender

    def submit(self, shipments: Sequence[Shipment]) -> None:
        self._adapter.submit(shipments)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        return self._adapter.poll(timeout)

    def wake(self) -> None:
        self._sender.wake()


class EngineAdapter(Loan):
    def __init__(
        self, settings: Settings, retries: int, coordinator: KafkaCoordinator | None
    ) -> None:
        self.sender = KafkaSender(settings, self._routed, None, coordinator)
        self._retries = retries
        self._events: list[Event] = []
        self._routes: dict[str, Routed] = {}
        #: Shipments that the fast path has left for the sender's thread.
        self._deferred: list[Shipment] = []

    def submit(self, shipments: Sequence[Shipment]) -> None:
        deferred, self._deferred = self._deferred, []
        for shipment in (*deferred, *shipments):
            self._hand_over(shipment)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if self._deferred:
            self.submit(())
        self.sender.poll(timeout, self._events.__len__)
        return self._take_events()

    def borrow(self) -> bool:
        return self.sender.poller.borrow()

    def give_back(self) -> None:
        self.sender.poller.give_back()

    def recall(self) -> None:
        self.sender.poller.recall()

    def await_answers(self, seconds: float) -> bool:
        return self.sender.await_replies(seconds)

    def collect(self, has_waited: bool) -> Sequence[Event]:
        self.sender.read_fast(not has_waited)
        return self._take_events()

    def ship(self, shipments: Sequence[Shipment]) -> None:
        for shipment in shipments:
            topic, queue, batches = shipment
            first = batches[0]
            is_current = first.generation == self._routes[topic].generation
            if is_current and not self._deferred and self.sender.can_add_fast(topic, queue.id):
                self._hand_over(shipment)
            else:
                self._deferred.append(shipment)
                self.recall()
        self.sender.send_fast()

    def _routed(self, topic: str, route: Route | Failure, returned: Returned | None) -> None:
        if isinstance(route, Failure):
            self._events.append(RouteFailed(topic, route.reason, route.retriable, route.cause))
            return
        queues = [
            Queue(number, str(leader or ""), leader is not None)
            for number, leader in enumerate(route.leaders)
        ]
        old = self._routes.get(topic)
        moves = old is not None and returned is not None and len(old.queues) != len(queues)
        new = self._routes[topic] = Routed(topic, queues, (old.generation if old else 0) + moves)
        self._events.append(new)
        for partition, batch in returned or ():
            if moves:
                self._place_again(new, partition, batch)
            else:
                self.sender.add(topic, partition, [batch])

    def _hand_over(self, shipment: Shipment) -> None:
        topic, queue, batches = shipment
        sendables = [_sendable(batch, self._events, self._retries) for batch in batches]
        route, first = self._routes[topic], batches[0]
        if first.generation == route.generation:
            self.sender.add(topic, queue.id, sendables)
        else:
            for sendable in sendables:
                self._place_again(route, queue.id, sendable)

    def _take_events(self) -> Sequence[Event]:
        if not self._events:
            return ()
        events = self._events[:]
        del self._events[:]
        return events

    def _place_again(self, route: Routed, old_partition: int, batch: Sendable) -> None:
        """Send a batch's records to their partitions in the topic that has replaced theirs."""
        listener = batch.listener
        assert isinstance(listener, _EngineBatch)
        for partition, part in place_again(listener.batch, batch, old_partition, route.queues):
            self.sender.add(route.topic, partition, [part])


def _sendable(batch: ProducerBatch, events: list[Event], retries: int) -> Sendable:
    listener, builder = _EngineBatch(batch, events, retries), batch.builder
    return Sendable(listener, range(builder.record_count), batch, builder.max_timestamp)


class _EngineBatch:
    """The BatchListener for one of the engine's batches, and for the parts of it."""

    def __init__(self, batch: ProducerBatch, events: list[Event], retries: int) -> None:
        self.batch = batch
        self._events = events
        self._retries = retries
        self._unsettled = self.batch.builder.record_count
        self._on_the_wire: set[Sendable] = set()

    @property
    def is_expired(self) -> bool:
        return self.batch.completion.done

    def on_send(self, part: Sendable) -> None:
        self._on_the_wire.add(part)
        self.batch.on_the_wire = True

    def on_attempt_failed(self, part: Sendable) -> None:
        self._on_the_wire.discard(part)
        self.batch.in_doubt |= part.in_doubt
        self.batch.on_the_wire = bool(self._on_the_wire)

    def on_stored(
        self, part: Sendable, partition: int, offset: int | None, appended_ms: int | None
    ) -> None:
        batch = self.batch
        ack = None if appended_ms is None else _AppendTimeAck(offset, appended_ms)
        if part.encoded is batch:
            self._on_the_wire.clear()  # break the reference cycle, so that it is freed at once
            plain = _NO_OFFSET if offset is None else offset  # its receipts are the cheapest
            self._events.append(Delivered([batch], ack or plain))
        else:
            self._on_the_wire.discard(part)
            batch.on_the_wire = bool(self._on_the_wire)
            queue = Queue(partition, "")
            self._settle(PartDelivered(batch, part.record_ids, queue, ack or Ack(offset)))

    def on_failed(self, part: Sendable, failure: Failure) -> bool:
        batch, reason = self.batch, failure.reason
        self.on_attempt_failed(part)
        if failure.retriable and part.attempts <= self._retries and not batch.finished:
            self._events.append(Retrying(batch, len(part.record_ids), reason))
            return True
        if part.encoded is batch:
            self._events.append(Failed([batch], reason, False, part.in_doubt, failure.cause))
        else:
            self._settle(PartFailed(batch, part.record_ids, reason, part.in_doubt, failure.cause))
        return False

    def _settle(self, event: PartDelivered | PartFailed) -> None:
        self._events.append(event)
        self._unsettled -= len(event.indexes)
        if not self._unsettled:
            self._events.append(Delivered([self.batch], _NO_OFFSET))


class _AppendTimeAck(Ack):
    """The Ack of a topic that replaces each record's timestamp with the broker's time."""

    def __init__(self, base_offset: int | None, appended_ms: int) -> None:
        self.base_offset = base_offset  # not Ack's own `__init__`, which is interpreted
        self.appended_ms = appended_ms

    def receipt(self, topic: str, queue: Queue, index: int, timestamp_ms: int) -> Receipt:
        return super().receipt(topic, queue, index, self.appended_ms)
