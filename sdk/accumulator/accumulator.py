"""The accumulator adds records to open batches, and closes the batches that are full.

It takes no lock, reads no clock and does no I/O: the engine holds the lock, and passes `now` in.
dispatcher.py takes the batches out.
"""

from collections import deque
from collections.abc import Collection
from math import inf
from random import Random

from storage_local.errors import StoreError
from storage_local.records.codecs import get_codec

from ..config.producer import Config
from ..delivery import Delivery, new_delivery
from ..errors import TargetError
from ..runtime.budget import Budget, MemoryWaiter
from ..runtime.completion import Completion, ProducerState
from .batch import Buffers, HeapBuffers, PreparedRecord, ProducerBatch
from .events import Limits, Routed
from .queue import FIRST_SIZE, BatchQueue, BatchSizer, Topic, fair_share

#: Why a batch stopped taking records.
FULL, LINGER, FLUSH, MEMORY = "full", "linger", "flush", "memory"


class Metrics:
    """The counts behind `metrics()`. Most change once per batch, which keeps sends cheap."""

    def __init__(self) -> None:
        self.closed = dict.fromkeys((FULL, LINGER, FLUSH, MEMORY), 0)
        self.batches = self.records = self.retried = self.failed = self.dropped = 0
        #: This one changes for each record, so that the signal trap can count pending ones.
        self.accepted = 0
        self._raw_bytes = self._bytes = self._largest = 0
        #: By topic: the size at which its latest delivered batch counted as full.
        self._size_limits: dict[str, int] = {}
        self._queue_time = self._longest_queue_time = 0.0
        self._latency = self._longest_latency = 0.0

    def count_delivered(self, batch: ProducerBatch, now: float) -> None:
        size = batch.builder.size if batch.compressed is None else len(batch.compressed)
        self.batches += 1
        self.records += batch.builder.record_count
        if batch.completion.parts is not None:  # those have been counted
            self.records -= len(batch.completion.parts)
        self._raw_bytes += batch.builder.size
        self._bytes += size
        self._largest = max(self._largest, size)
        self._size_limits[batch.topic] = batch.full_at
        self._queue_time += batch.shipped_at - batch.created
        self._longest_queue_time = max(self._longest_queue_time, batch.shipped_at - batch.created)
        self._latency += now - batch.shipped_at
        self._longest_latency = max(self._longest_latency, now - batch.shipped_at)

    def report(self, budget: Budget) -> dict[str, float]:
        """Return the figures, under Kafka's names where it has one. Times are in milliseconds."""
        batches = max(self.batches, 1)
        return {
            "record-send-total": self.records,
            "record-retry-total": self.retried,
            "record-error-total": self.failed,
            "record-drop-total": self.dropped,
            "byte-total": self._bytes,
            "batch-total": self.batches,
            **{f"batch-{cause}-total": count for cause, count in self.closed.items()},
            "batch-size-avg": self._bytes / batches,
            "batch-size-max": self._largest,
            "batch-size-limit": max(self._size_limits.values(), default=0),
            "records-per-batch-avg": self.records / batches,
            "compression-rate-avg": self._bytes / self._raw_bytes if self._raw_bytes else 1.0,
            "record-queue-time-avg": 1000 * self._queue_time / batches,
            "record-queue-time-max": 1000 * self._longest_queue_time,
            "request-latency-avg": 1000 * self._latency / batches,
            "request-latency-max": 1000 * self._longest_latency,
            "buffer-total-bytes": budget.limit,
            "buffer-available-bytes": max(budget.available, 0),
            "waiting-threads": len(budget.waiters),
            "pending-records": self.accepted - self.records - self.failed,
        }


#: Charged to the budget for each batch's objects, so that tiny batches are bounded too.
BATCH_OVERHEAD = 512
# Batches grow as if this many queues shared the memory, so that it holds enough to keep all busy.
_FEWEST_QUEUES = 8
_LEAST_FOR_WORKER = 4096  # waking it takes as long as compressing this much
_MOST_FOR_WORKER = 8  # their copies are not charged until they are collected


def largest_batch(config: Config) -> int:
    return min(config.max_request_size, config.buffer_memory - BATCH_OVERHEAD)


class Accumulator:
    def __init__(
        self,
        config: Config,
        limits: Limits,
        state: ProducerState,
        buffers: Buffers | None = None,
        seed: int | None = None,
    ) -> None:
        self.limits = limits
        self.linger = config.linger_ms / 1000
        given = config.batch_size if config.batching else 0
        self._is_sizing = given is None
        self._first_size = min(FIRST_SIZE if given is None else given, largest_batch(config))
        #: No batch of several records is larger.
        self.batch_size = self._first_size
        if self._is_sizing and limits.gains_from_large_batches:
            roomy = min(largest_batch(config), fair_share(config.buffer_memory, _FEWEST_QUEUES))
            self.batch_size = max(self._first_size, roomy)
            if config.kafka.transactional_id is not None:  # no reader gains if some leave early
                self._first_size = self.batch_size
        codec = get_codec(config.compression_type or "none", config.compression_level)
        self._codec = codec if codec.id and limits.takes_compressed_batches else None
        self._buffers: Buffers = buffers or HeapBuffers(config.buffer_memory)
        self._serial = self._serial_at_flush = 0
        self._marks_batches = limits.marks_batches
        self._keeps_choices = limits.keeps_choices

        self.state = state
        self.budget = state.budget
        self.metrics = Metrics()
        self.random = Random(seed)
        self.topics: dict[str, Topic] = {}
        #: The batch queues that hold batches. A dict, so that their order is fixed.
        self.active: dict[BatchQueue, None] = {}
        #: Those that a drain must look at, in turn: see `note_change`.
        self.changed: deque[BatchQueue] = deque()
        #: Some batch queue has been given old batches. Expiry clears this.
        self.has_moved_batches = False
        #: Nothing becomes ready before this. Lowered here; raised by a drain.
        self.due = inf
        #: No unfinished batch is older than this.
        self.oldest = inf
        #: A record found no memory, so open batches must leave at once.
        self.short_of_memory = False
        #: The memory of the batches that have filled. The sender clears it.
        self.filled_since_drain = 0
        #: The batches that the native worker has.
        self._compressing: deque[ProducerBatch] = deque()

    def add_topic(self, name: str) -> Topic:
        if name not in self.topics:
            # A random start, so that short-lived producers do not all fill the same queue.
            self.topics[name] = Topic(
                name, self.limits, self.random.getrandbits(31), self._new_sizer
            )
        return self.topics[name]

    def find_topic(self, name: object) -> Topic | None:
        return self.topics.get(name) if type(name) is str else None

    def append(self, topic: Topic, record: PreparedRecord) -> Delivery | None:
        """Add a record to an open batch. Returns None if it needs a new one: see `admit`."""
        if self._marks_batches and _is_chosen(record):
            topic.mark(record)
        while True:
            batch_queue = topic.batch_queue_for(record)
            batch = batch_queue.open
            if batch is None:
                return None
            if record.alone or record.mark != batch.mark:
                self.close(batch_queue, FLUSH)  # as FULL, it would make the next batches grow
                continue
            delivery = self._add(batch, record)
            if delivery is None or batch.builder.size >= batch.full_at:
                # This may move the sticky batch queue on, hence the loop.
                self.close(batch_queue, FULL)
            if delivery is not None:
                return delivery

    def admit(
        self, topic: Topic, record: PreparedRecord, now: float, waiter: MemoryWaiter | None = None
    ) -> Delivery | None:
        """Add a record, in a new batch if need be. Returns None if memory is short."""
        delivery = self.append(topic, record)
        if delivery is None:
            batch_queue = topic.batch_queue_for(record)
            size = self.size_for(batch_queue)
            capacity = record.size if record.alone else max(record.size, size)
            if self.budget.affords(capacity + BATCH_OVERHEAD, waiter):
                delivery = self.open_batch(batch_queue, record, capacity, size, now)
                if delivery is None:  # the journal is fragmented, so wait until it is empty
                    self.budget.affords(self.budget.limit, waiter)
        if delivery is None:
            self.note_shortage()
        elif waiter is not None:
            self.budget.withdraw(waiter)
        return delivery

    def size_for(self, batch_queue: BatchQueue) -> int:
        """The size at which the batch queue's next batch is full."""
        if not self._is_sizing:
            return self.batch_size
        topic, queues = batch_queue.topic, len(self.active) + (batch_queue not in self.active)
        if batch_queue is not topic.sticky:  # keys will soon reach the others too
            queues = max(queues, len(topic.queues))
        return min(topic.sizer_for(batch_queue).size, fair_share(self.budget.limit, queues))

    def open_batch(
        self,
        batch_queue: BatchQueue,
        record: PreparedRecord,
        capacity: int,
        full_at: int,
        now: float,
    ) -> Delivery | None:
        """Start a batch with this record. Returns None if the journal has no room."""
        try:
            slot = self._buffers.reserve(
                capacity, record.topic, batch_queue.log, record.timestamp_ms, record.mark
            )
        except StoreError as error:
            raise TargetError(f"the journal cannot take the record: {error}") from error
        if slot is None:
            return None
        try:
            completion = Completion(self.state, record.topic)
            batch = ProducerBatch(
                batch_queue, slot, completion, self._codec, capacity + BATCH_OVERHEAD
            )
            batch.full_at = min(capacity, full_at)
            delivery = self._add(batch, record)
            self._serial += 1
            batch.serial = self._serial
            batch.created = now
            batch.ready_at = now + self.linger
            self.due = min(self.due, batch.ready_at)
            self.oldest = min(self.oldest, now)
            self.note_change(batch_queue)
            self.budget.spend(batch.cost)
        except BaseException:  # interpreted, Ctrl-C can strike at any call
            self._buffers.release(slot)  # so that no later writer stores it, out of order
            raise
        self.active[batch_queue] = None
        batch_queue.open = batch
        batch_queue.waiting.append(batch)
        if batch.builder.size >= batch.full_at:
            self.close(batch_queue, FULL)
        return delivery

    def close(self, batch_queue: BatchQueue, cause: str) -> None:
        """Close the open batch: it takes no more records, and may leave."""
        batch = batch_queue.open
        assert batch is not None
        batch_queue.open = None
        self.due = -inf
        if cause is not LINGER:  # one that has lingered is ready already
            batch.ready_at = -inf
        self.note_change(batch_queue)
        self.metrics.closed[cause] += 1
        topic = batch_queue.topic
        sizer = topic.sizer_for(batch_queue)
        if batch_queue is topic.sticky:
            topic.sticky_batch_closed(sizer.size if cause is FULL else batch.builder.size)
        if cause is FULL:
            sizer.filled(batch.completion)
            self.filled_since_drain += batch.cost
            if self._codec is not None and self._codec.native is not None:
                self._compress_ahead(batch)
        else:
            sizer.left_early(batch.builder.size)

    def flush(self) -> bool:
        """Close every open batch. Return whether any batch is unfinished."""
        if self._serial != self._serial_at_flush:  # a closing producer flushes at every turn
            for batch_queue in self.active:
                if batch_queue.open is not None:
                    self.close(batch_queue, FLUSH)
            self._serial_at_flush = self._serial
        for batch_queue in self.active:  # noqa: SIM110 (compiled, a loop is cheaper)
            if batch_queue.waiting or batch_queue.unfinished():
                return True
        return False

    def pending(self) -> list[Delivery]:
        """Return a delivery to wait on for each unfinished batch."""
        deliveries = []
        for batch_queue in self.active:
            for batch in batch_queue.unfinished():
                deliveries.append(new_delivery(batch.completion, 0, 0))
        return deliveries

    def pending_records(self) -> int:
        return sum([batch.record_count for each in self.active for batch in each.unfinished()])

    def has_batches_in_flight(self) -> bool:
        return bool([each for each in list(self.active) if each.in_flight])

    def note_shortage(self) -> None:
        self._collect_compressed()
        if not self.short_of_memory:
            self.short_of_memory = True
            self.due = -inf

    def release(self, batch: ProducerBatch) -> None:
        """Take back the memory of a batch that is neither waiting nor in flight."""
        batch.compression = None  # first, so that the worker stops reading the slot
        batch.decoded = None
        self._buffers.release(batch.slot)
        self.budget.refund(batch.cost)
        batch.cost = 0
        self._collect_compressed()

    def set_route(self, topic: Topic, route: Routed, avoided: Collection[str] = ()) -> None:
        if route.generation != topic.generation:
            for batch_queue in topic.batch_queues():
                if batch_queue.open is not None:
                    self.close(batch_queue, FLUSH)
        topic.set_route(route, avoided)
        topic.routed = not topic.unrouted
        self.note_topic_change(topic)
        self.due = -inf

    def note_change(self, batch_queue: BatchQueue) -> None:
        """Have a drain look at this batch queue, because one of its batches may have to move."""
        if not batch_queue.is_changed:
            self.changed.append(batch_queue)
            batch_queue.is_changed = True

    def note_topic_change(self, topic: Topic) -> None:
        for batch_queue in [*topic.retired, *topic.batch_queues()]:
            if batch_queue in self.active:
                self.note_change(batch_queue)

    def _compress_ahead(self, batch: ProducerBatch) -> None:
        """Give a full batch to the native worker, unless its copy could crowd records out."""
        self._collect_compressed()
        budget = self.budget
        has_room = batch.compresses_in_place() or budget.available > budget.limit // 2
        if has_room and batch.builder.size >= _LEAST_FOR_WORKER:
            compression = batch.native_compression()
            assert compression is not None
            if not self.state.has_event_loop and compression.run_if_behind():
                self._keep_compressed(batch)
            elif len(self._compressing) < _MOST_FOR_WORKER:
                compression.start()
                self._compressing.append(batch)

    def _collect_compressed(self) -> None:
        while self._compressing:
            batch = self._compressing[0]
            if batch.cost and not batch.completion.done:
                if batch.compression is not None and not batch.compression.is_quick():
                    return
                self._keep_compressed(batch)
            self._compressing.popleft()

    def _keep_compressed(self, batch: ProducerBatch) -> None:
        batch.compress()
        if not batch.compresses_in_place():
            assert batch.compressed is not None
            batch.cost += len(batch.compressed)
            self.budget.spend(len(batch.compressed))

    def _new_sizer(self) -> BatchSizer:
        return BatchSizer(self._first_size, self.batch_size)

    def _add(self, batch: ProducerBatch, record: PreparedRecord) -> Delivery | None:
        delivery = batch.append(record)
        if self._keeps_choices and delivery is not None and _is_chosen(record):
            batch.keep_choice(record)
        return delivery


def _is_chosen(record: PreparedRecord) -> bool:
    return record.partition >= 0 or record.choice is not None
