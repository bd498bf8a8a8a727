"""Which batches leave now, and their receipts. retries.py has the answers that are failures.

A batch leaves when it is full, has lingered, is flushed, or memory is short. Its memory comes back
only with the transport's answer, even if it has expired meanwhile.

A drain looks only at the batch queues that have changed since the last one, or whose timer has run
out. So a queue that merely waits costs nothing, however many there are.
"""

from heapq import heappop, heappush
from math import inf

from ..config.producer import Config
from .accumulator import LINGER, MEMORY, Accumulator
from .batch import ProducerBatch
from .events import Delivered, Shipment
from .penalties import Penalties
from .queue import BatchQueue
from .retries import Retries


class Timers:
    """When each batch queue's linger or backoff ends, earliest first.

    Moving a timer later, or clearing it, leaves its entry in the heap until that comes to the top.
    So a queue that fills many batches within one linger has one entry, not one for each.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, BatchQueue]] = []
        self._serial = 0  # breaks ties

    def set(self, batch_queue: BatchQueue, time: float) -> None:
        """Replace the batch queue's timer. `inf` clears it."""
        batch_queue.timer = time
        if time < batch_queue.heap_time:
            batch_queue.heap_time = time
            self._serial += 1
            heappush(self._heap, (time, self._serial, batch_queue))

    def earliest(self) -> float:
        while self._heap:
            time, _, batch_queue = self._heap[0]
            if time == batch_queue.timer:
                return time
            heappop(self._heap)
            if time == batch_queue.heap_time:
                batch_queue.heap_time = inf
                self.set(batch_queue, batch_queue.timer)
        return inf

    def pop_due(self, now: float) -> BatchQueue | None:
        """Clear the earliest timer and return its batch queue, if its time has come."""
        if self.earliest() > now or not self._heap:
            return None
        batch_queue: BatchQueue = heappop(self._heap)[2]
        batch_queue.timer = batch_queue.heap_time = inf
        return batch_queue


#: A drain serves at most this many queues. The open batches of the rest take records until their
#: turn comes, so that thousands of queues do not lead to batches of one record.
MOST_SHIPMENTS = 64
#: The same where each drain costs a sync or a request.
MOST_COSTLY_SHIPMENTS = 512

_new_tuple = tuple.__new__  # calling a NamedTuple runs interpreted code


class Dispatcher:
    def __init__(self, accumulator: Accumulator, config: Config) -> None:
        self._accumulator = accumulator
        #: Topics whose route seems out of date. The caller empties this.
        self.stale_topics: set[str] = set()
        #: By topic, the batch queues whose batches wait for a queue that is down.
        self._unavailable: dict[str, set[BatchQueue]] = {}
        self._penalties = (
            Penalties(accumulator, self._unavailable) if config.avoid_slow_brokers else None
        )
        #: The brokers that unpinned records stay away from, and until when.
        self.avoided = {} if self._penalties is None else self._penalties.avoided
        self.retries = Retries(accumulator, config, self.stale_topics, self._penalties)
        is_cheap = accumulator.limits.routes_are_local and not config.store.fsync
        self._most_shipments = MOST_SHIPMENTS if is_cheap else MOST_COSTLY_SHIPMENTS
        self._timers = Timers()
        self._was_short = False

    def drain(self, now: float) -> list[Shipment]:
        """Take the batches that leave now, and set `accumulator.due` for the rest."""
        accumulator = self._accumulator
        due = inf if self._penalties is None else self._penalties.end_due(now)
        short = accumulator.short_of_memory or bool(accumulator.budget.waiters)
        # A shortage ends every linger, and none starts while it lasts.
        until = inf if short and not self._was_short else now
        self._was_short = short
        while (batch_queue := self._timers.pop_due(until)) is not None:
            accumulator.note_change(batch_queue)
        changed = accumulator.changed
        shipments: list[Shipment] = []
        while changed and len(shipments) < self._most_shipments:
            batch_queue = changed.popleft()
            self._requeue(batch_queue, now)
            timer = inf
            if self._may_send(batch_queue):
                batches = self._take_ready(batch_queue, now, short)
                if batches:
                    shipments.append(
                        _new_tuple(Shipment, (batch_queue.topic.name, batch_queue.queue, batches))
                    )
                timer = _next_timer(batch_queue, now)
            self._timers.set(batch_queue, timer)
            batch_queue.is_changed = False  # last, because closing its batch sets it
        if self._unavailable:
            self.stale_topics.update(self._unavailable)
        accumulator.short_of_memory = False
        accumulator.due = -inf if changed else min(due, self._timers.earliest())
        return shipments

    def delivered(self, event: Delivered, now: float) -> None:
        accumulator = self._accumulator
        first_index = 0
        for batch in event.batches:
            batch_queue = batch.batch_queue
            batch_queue.in_flight.remove(batch)
            batch_queue.last_error = None
            accumulator.note_change(batch_queue)
            # Memory and counts first: whoever the completion wakes may look at them.
            batch.charge_callbacks()
            accumulator.release(batch)
            if not batch.completion.done:
                accumulator.metrics.count_delivered(batch, now)
                batch.completion.succeed(batch.queue, event.ack, first_index)
            first_index += batch.builder.record_count
        if self._penalties is not None and event.batches:
            batch = event.batches[0]
            self._penalties.note_answer(batch.queue.broker, now - batch.shipped_at, now)

    def _requeue(self, batch_queue: BatchQueue, now: float) -> None:
        """Put its failed batches back in line, move them if need be, and forget it once empty."""
        batch_queue.rejoin()
        if not batch_queue.pinned and batch_queue.waiting and _is_stuck(batch_queue, now):
            self.retries.leave_broker(batch_queue, now)
        if batch_queue.is_empty():
            self._accumulator.active.pop(batch_queue, None)
            retired = batch_queue.topic.retired
            if retired and batch_queue in retired:
                retired.remove(batch_queue)
                if not retired or retired[0].generation > batch_queue.generation:
                    # The next generation may leave.
                    self._accumulator.note_topic_change(batch_queue.topic)

    def _may_send(self, batch_queue: BatchQueue) -> bool:
        """Whether it has batches, their turn has come, and its queue is up. Notes if it is down."""
        topic = batch_queue.topic
        if self._unavailable and topic.name in self._unavailable:
            self._unavailable[topic.name].discard(batch_queue)
            if not self._unavailable[topic.name]:
                del self._unavailable[topic.name]
        if not batch_queue.waiting or (
            topic.retired and batch_queue.generation != topic.retired[0].generation
        ):
            return False
        if not batch_queue.queue.available:
            self._unavailable.setdefault(topic.name, set()).add(batch_queue)
            return False
        return True

    def _take_ready(self, batch_queue: BatchQueue, now: float, short: bool) -> list[ProducerBatch]:
        taken = []
        while batch_queue.waiting and batch_queue.has_room():
            batch = batch_queue.waiting[0]
            lingered = batch.ready_at <= now
            if batch is batch_queue.open and (lingered or short):
                self._accumulator.close(batch_queue, LINGER if lingered else MEMORY)
            if batch.ready_at > now:
                break
            batch_queue.in_flight.append(batch_queue.waiting.popleft())
            batch.queue = batch_queue.queue
            batch.shipped_at = now
            batch.attempts += 1
            taken.append(batch)
        return taken


def _is_stuck(batch_queue: BatchQueue, now: float) -> bool:
    """Whether its queue is down, or its first batch is ready and has just failed on its broker."""
    head, queue = batch_queue.waiting[0], batch_queue.queue
    return not queue.available or (head.failed_on[-1:] == (queue.broker,) and head.ready_at <= now)


def _next_timer(batch_queue: BatchQueue, now: float) -> float:
    """When a drain must look at this batch queue again, unless an answer comes first."""
    if not batch_queue.waiting:
        return inf
    head = batch_queue.waiting[0]
    # It may move after its backoff.
    may_move = not batch_queue.pinned and head.attempts > 0 and head.ready_at > now
    return head.ready_at if batch_queue.has_room() or may_move else inf
