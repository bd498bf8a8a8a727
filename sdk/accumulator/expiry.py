"""Fails the records that have outlived `delivery_timeout_ms`, or all of them at a close."""

from heapq import heapify, heappop, heapreplace
from itertools import chain
from math import inf

from ..errors import DeliveryError, DeliveryTimeoutError, Outcome, caused_by
from ..routing.table import RouteTable
from .accumulator import Accumulator
from .awaiting_route import AwaitingRoute
from .batch import ProducerBatch
from .queue import BatchQueue, Topic
from .retries import Retries


class Expiry:
    def __init__(
        self,
        accumulator: Accumulator,
        retries: Retries,
        awaiting_route: AwaitingRoute,
        routes: RouteTable,
        timeout: float,
    ) -> None:
        self._accumulator = accumulator
        self._retries = retries
        self._awaiting_route = awaiting_route
        self._routes = routes
        self.timeout = timeout
        #: A heap of the batch queues that had batches at `_listed_at`, by their oldest. In an
        #: outage they expire one by one, and each expiry must not cost a look at them all.
        self._by_age: list[tuple[float, int, BatchQueue]] = []
        self._listed_at = -inf

    @property
    def due(self) -> float:
        """Nothing expires before this."""
        return self._accumulator.oldest + self.timeout

    def expire(self, now: float, *, by_sender: bool = True) -> None:
        """Fail the records that are too old.

        Only the sender knows that a batch in flight is not leaving at this very moment. For any
        other thread, such a batch may be written.
        """
        if now < self.due:
            return
        cutoff = max(now - self.timeout, self._accumulator.oldest)  # whatever the rounding
        ran_out = f"delivery_timeout_ms ({self.timeout * 1000:.0f}) ran out"
        if cutoff >= self._listed_at or self._accumulator.has_moved_batches:
            self._list_by_age(now)
        by_age = self._by_age
        while by_age:
            listed, number, batch_queue = by_age[0]
            if listed <= cutoff:
                self._expire_in(batch_queue, cutoff, ran_out, by_sender)
            oldest = batch_queue.oldest()
            if oldest == listed:
                break
            if oldest is None:
                heappop(by_age)
            else:
                heapreplace(by_age, (oldest, number, batch_queue))
        if not by_age:
            self._list_by_age(now)
        starts: list[float | None] = [
            min(self._by_age[0][0], self._listed_at) if self._by_age else None
        ]
        for topic in list(self._awaiting_route.topics):
            error = DeliveryTimeoutError(self._explain(ran_out, topic, None))
            self._awaiting_route.fail(topic, error, cutoff)
            starts.append(topic.unrouted[0].accepted_at if topic.unrouted else None)
        self._accumulator.oldest = min((at for at in starts if at is not None), default=inf)

    def abort(self, reason: str, cause: BaseException | None, *, journaled: bool) -> None:
        """Fail every record. With a journal they stay in it, so their slots are not released."""
        for batch_queue in self._accumulator.active:
            said = self._explain(reason, batch_queue.topic, _last_error(batch_queue))
            unsent = batch_queue.take_created_by(inf)
            self._accumulator.note_change(batch_queue)
            for in_flight, batches in ((True, batch_queue.in_flight), (False, unsent)):
                for batch in batches:
                    if not batch.finished:
                        outcome = Outcome.IN_JOURNAL if journaled else _outcome(batch, in_flight)
                        self._retries.fail(batch, caused_by(DeliveryError(said, outcome), cause))
            self._accumulator.budget.refund(sum(batch.cost for batch in unsent))
        for topic in list(self._awaiting_route.topics):
            said = self._explain(reason, topic, None)
            self._awaiting_route.fail(topic, caused_by(DeliveryError(said), cause))

    def _list_by_age(self, now: float) -> None:
        ages = (
            (batch_queue.oldest(), n, batch_queue)
            for n, batch_queue in enumerate(self._accumulator.active)
        )
        self._by_age = [
            (oldest, n, batch_queue) for oldest, n, batch_queue in ages if oldest is not None
        ]
        heapify(self._by_age)
        self._listed_at = now
        self._accumulator.has_moved_batches = False

    def _expire_in(
        self, batch_queue: BatchQueue, cutoff: float, ran_out: str, by_sender: bool
    ) -> None:
        reason = self._explain(ran_out, batch_queue.topic, _last_error(batch_queue))
        for batch in batch_queue.in_flight:
            if batch.created <= cutoff and not batch.finished:
                outcome = _outcome(batch, batch.on_the_wire or not by_sender)
                self._retries.fail(batch, DeliveryTimeoutError(reason, outcome))
        for batch in batch_queue.take_created_by(cutoff):
            self._retries.fail(batch, DeliveryTimeoutError(reason, _outcome(batch, False)))
            self._accumulator.release(batch)
        self._accumulator.note_change(batch_queue)

    def _explain(self, reason: str, topic: Topic, last_error: str | None) -> str:
        last_error = last_error or self._routes.lookup(topic.name).last_error
        said = f"topic {topic.name!r}: {reason}"
        return f"{said}; the last error was: {last_error}" if last_error else said


def _last_error(batch_queue: BatchQueue) -> str | None:
    """Say why its batches wait. A queue that is down has no failed attempt to show for it."""
    queue = batch_queue.queue
    if batch_queue.last_error or queue.available:
        return batch_queue.last_error or _error_before_move(batch_queue)
    owner = f" of broker {queue.broker}" if queue.broker else ""
    return f"queue {queue.id}{owner} is unavailable"


def _error_before_move(batch_queue: BatchQueue) -> str | None:
    """Say why its first batch left another broker. The error stays with the queue that it left."""
    first = next(chain(batch_queue.in_flight, batch_queue.waiting), None)
    if batch_queue.pinned or first is None or not first.failed_on:
        return None
    for other in batch_queue.topic.batch_queues():
        if other.last_error and other.queue.broker == first.failed_on[-1]:
            return other.last_error
    return None


def _outcome(batch: ProducerBatch, may_be_leaving: bool) -> Outcome:
    return Outcome.MAY_BE_WRITTEN if batch.in_doubt or may_be_leaving else Outcome.NOT_WRITTEN
