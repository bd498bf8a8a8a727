"""What follows from a failed attempt: a retry, perhaps on another broker, or a failure."""

from ..config.producer import Config
from ..errors import DeliveryError, Outcome, caused_by
from ..routing.backoff import Backoff
from .accumulator import LINGER, Accumulator
from .batch import ProducerBatch
from .events import Failed, PartDelivered, PartFailed, Retrying
from .failed import keep_some, keep_unsettled
from .penalties import Penalties
from .queue import BatchQueue


class Retries:
    def __init__(
        self,
        accumulator: Accumulator,
        config: Config,
        stale_topics: set[str],
        penalties: Penalties | None,
    ) -> None:
        self._accumulator = accumulator
        self._retries = config.retries
        self._stale_topics = stale_topics
        self._penalties = penalties
        self.backoff = Backoff(
            config.retry_backoff_ms / 1000, config.retry_backoff_max_ms / 1000, accumulator.random
        )

    def failed(self, event: Failed, now: float) -> None:
        for batch in event.batches:
            batch_queue = batch.batch_queue
            batch_queue.in_flight.remove(batch)
            batch_queue.last_error = event.reason
            self._accumulator.note_change(batch_queue)
            batch.on_the_wire = False
            batch.in_doubt = batch.in_doubt or event.may_be_written
            if event.retriable and batch.attempts <= self._retries and not batch.completion.done:
                self._retry(batch, now)
                continue
            if not batch.completion.done:
                outcome = Outcome.MAY_BE_WRITTEN if batch.in_doubt else Outcome.NOT_WRITTEN
                self.fail(batch, caused_by(DeliveryError(event.reason, outcome), event.cause))
            told = batch.completion.error
            if told is not None and told.outcome is Outcome.IN_JOURNAL:
                self._accumulator.budget.refund(batch.cost)  # its slot is the only copy
            else:
                self._accumulator.release(batch)
        if event.batches:
            self._stale_topics.add(event.batches[0].topic)
            if event.retriable:
                self._note_failure(event.batches[0].queue.broker, now)

    def progressed(self, event: Retrying | PartDelivered | PartFailed, now: float) -> None:
        """Apply a partial result of a batch that stays in flight."""
        batch, metrics = event.batch, self._accumulator.metrics
        if batch.finished:
            return
        if isinstance(event, PartDelivered):
            metrics.records += len(event.indexes)
            batch.completion.succeed_in_part(event.indexes, event.queue, event.ack)
        elif isinstance(event, PartFailed):
            metrics.failed += len(event.indexes)
            outcome = Outcome.MAY_BE_WRITTEN if event.may_be_written else Outcome.NOT_WRITTEN
            error = caused_by(DeliveryError(event.reason, outcome), event.cause)
            keep_some(batch, event.indexes)
            batch.batch_queue.topic.forget(batch)
            batch.completion.fail_in_part(event.indexes, error)
        else:
            metrics.retried += event.record_count
            batch.batch_queue.last_error = event.reason
            self._note_failure(batch.queue.broker, now)

    def fail(self, batch: ProducerBatch, error: DeliveryError) -> None:
        keep_unsettled(batch)
        batch.batch_queue.topic.forget(batch)
        if error.outcome is not Outcome.IN_JOURNAL:
            batch.slot.disown()  # before anyone is told, so that a crash cannot replay it
        self._accumulator.metrics.failed += batch.unsettled_count
        batch.charge_callbacks()
        batch.completion.fail(error, batch.unsettled_count)

    def leave_broker(self, batch_queue: BatchQueue, now: float) -> None:
        """Move its waiting batches to another broker or queue, if there is one."""
        head = batch_queue.waiting[0]
        broker = batch_queue.queue.broker
        other = batch_queue.topic.away_from((*head.failed_on, broker))
        if other is None and not batch_queue.queue.available:
            other = batch_queue.topic.beside(batch_queue.queue)
        if other is None:
            return
        if batch_queue.open is not None:
            self._accumulator.close(batch_queue, LINGER)
        batches = list(batch_queue.waiting)
        batch_queue.waiting.clear()
        for batch in batches:
            batch.batch_queue = other
            batch.ready_at = min(batch.ready_at, now)  # the other broker needs no backoff
        other.merge(batches)
        self._accumulator.active[other] = None
        self._accumulator.note_change(other)
        self._accumulator.has_moved_batches = True

    def _retry(self, batch: ProducerBatch, now: float) -> None:
        batch_queue = batch.batch_queue
        broker = batch.queue.broker
        batch.failed_on = (*[name for name in batch.failed_on if name != broker], broker)
        # Each other broker deserves one try at once, but not a hot loop if they all fail.
        moves = not batch_queue.pinned and batch_queue.topic.has_other_broker(batch.failed_on)
        batch.ready_at = now if moves else now + self.backoff.after(batch.attempts)
        batch_queue.returned.append(batch)
        self._accumulator.metrics.retried += batch.unsettled_count

    def _note_failure(self, broker: str, now: float) -> None:
        if self._penalties is not None:
            self._penalties.note_failure(broker, now)
