"""A topic's batch queues, which of them a record takes, and how large their batches are.

A record goes by the partition that it names, or else its selector, or else its key. Without any of
those it goes to the sticky batch queue, which moves on after each batch. Where a batch may be
retried on another broker, each queue has a second batch queue for unpinned records, so that pinned
ones never hold them back.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from math import inf
from operator import attrgetter

from attrs import define, evolve

from ..delivery import Delivery
from ..errors import InvalidValueError
from ..record import ANY_QUEUE, Queue
from ..routing import hints
from ..routing.choice import Choice
from ..routing.murmur2 import partition_for_key
from ..runtime.completion import Completion
from .batch import PreparedRecord, ProducerBatch
from .events import Limits, Routed

try:
    import cython
except ImportError:
    from storage_local.io import uncompiled as cython

FIRST_SIZE = 16 << 10
#: No batch is made smaller, however many queues share the memory.
LEAST_SIZE = 1 << 10


class BatchSizer:
    """Decides how large a queue's next batch is, where `batch_size` is not given.

    Batches start small, so that a quiet producer holds little memory and a full batch leaves early.
    They double while full ones are queueing, and halve when they leave less than half full.
    """

    def __init__(self, first: int, largest: int) -> None:
        self.size = first
        self._first = first
        self._largest = largest
        self._last_full: Completion | None = None

    def filled(self, completion: Completion) -> None:
        if self._last_full is not None and not self._last_full.done:
            self.size = min(2 * self.size, self._largest)
        self._last_full = completion

    def forget(self, completion: Completion) -> None:
        if self._last_full is completion:
            self._last_full = None

    def left_early(self, used: int) -> None:
        if 2 * used < self.size:
            self.size = max(self.size // 2, self._first)


def fair_share(memory: int, queues: int) -> int:
    """The largest batch, as a power of two, of which each of these queues can have two."""
    size = LEAST_SIZE
    while size * queues <= memory // 4:
        size *= 2
    return size


_AGE = attrgetter("created", "serial")
# After a failure few batches leave, so that each retry does not submit the whole buffer again.
_WINDOW_AFTER_ERROR = 16


class BatchQueue:
    """One queue's batches, oldest first. This is where their order is kept across retries."""

    def __init__(
        self, topic: "Topic", queue: Queue, pinned: bool, window: int, sizer: BatchSizer
    ) -> None:
        self.topic = topic
        self.queue = queue
        #: False if its batches may be retried on another broker.
        self.pinned = pinned
        self.window = window
        self.sizer = sizer
        self.generation: int = topic.generation
        #: The partition of the store that takes its batches, where there is one.
        self.log: int = topic.first_log + queue.id
        self.waiting: deque[ProducerBatch] = deque()
        #: The last of `waiting`, for as long as it takes records.
        self.open: ProducerBatch | None = None
        self.in_flight: deque[ProducerBatch] = deque()
        #: Failed batches. They rejoin `waiting` once nothing is in flight that could fail too.
        self.returned: list[ProducerBatch] = []
        #: Why the latest attempt failed, to explain a timeout.
        self.last_error: str | None = None
        #: It is in `Accumulator.changed`.
        self.is_changed = False
        #: For Timers: when a drain must look at it, and the time of its entry in the heap.
        self.timer = self.heap_time = inf

    def is_empty(self) -> bool:
        return not (self.waiting or self.in_flight or self.returned)

    def backlog(self) -> int:
        """The number of batches that it holds."""
        return len(self.waiting) + len(self.in_flight) + len(self.returned)

    def has_room(self) -> bool:
        """Whether one more batch may be in flight."""
        window = self.window if self.last_error is None else min(self.window, _WINDOW_AFTER_ERROR)
        return len(self.in_flight) < window and not self.returned

    def rejoin(self) -> None:
        """Put the failed batches back in line, once none is in flight."""
        if self.returned and not self.in_flight:
            returned, self.returned = self.returned, []
            self.merge(returned)

    def merge(self, batches: list[ProducerBatch]) -> None:
        """Put closed batches among the waiting ones, by age."""
        newest = max(map(_AGE, batches))
        while self.waiting and self.waiting[0] is not self.open and _AGE(self.waiting[0]) < newest:
            batches.append(self.waiting.popleft())
        self.waiting.extendleft(sorted(batches, key=_AGE, reverse=True))

    def take_created_by(self, time: float) -> list[ProducerBatch]:
        """Remove the batches that are this old and not in flight."""
        taken = [batch for batch in self.returned if batch.created <= time]
        self.returned = [batch for batch in self.returned if batch.created > time]
        while self.waiting and self.waiting[0].created <= time:
            taken.append(self.waiting.popleft())
        if not self.waiting:
            self.open = None
        return taken

    def unfinished(self) -> list[ProducerBatch]:
        batches = [*self.in_flight, *self.returned, *self.waiting]
        return [batch for batch in batches if not batch.finished]

    def oldest(self) -> float | None:
        """When the oldest unfinished batch was created."""
        batches = [*self.in_flight, *self.returned]
        if self.waiting:
            batches.append(self.waiting[0])
        return min([batch.created for batch in batches if not batch.finished], default=None)


class BrokerPace:
    """Finds the brokers that answer so slowly that records without a key should go to the others.

    A queue's length does not tell, because a slow broker with many queues would get a batch for
    each. So one batch at a time is watched on each broker. Its wait is counted in moves of the
    sticky batch queue, which needs no clock and suits any load.
    """

    def __init__(self, brokers: set[str]) -> None:
        self.brokers = brokers
        self._turn = 0
        #: By broker: the turn that its watched batch ended, and that batch's completion.
        self._watched: dict[str, tuple[int, Completion]] = {}
        #: The turns that the latest answer took, or 0. One late answer at most doubles it.
        self._latest_wait = 0

    def turn_ended(self, broker: str, last_batch: Completion) -> None:
        if broker not in self._watched:
            self._watched[broker] = self._turn, last_batch
        self._turn += 1

    def slow_brokers(self) -> set[str]:
        """The brokers that take over twice as long as the latest answer did, but never all."""
        for broker, (turn, completion) in list(self._watched.items()):  # oldest first
            if completion.done:
                wait = self._turn - turn
                self._latest_wait = min(wait, 2 * self._latest_wait or wait)
                del self._watched[broker]
        slow = set()
        for broker, (turn, _) in self._watched.items():
            if 0 < 2 * self._latest_wait < self._turn - turn:
                slow.add(broker)
        return slow if len(slow) < len(self.brokers) else set()


_MOST_COMPARED = 8


@define(eq=False)
class UnroutedRecord:
    """A record that was accepted before its topic's queues were known: see awaiting_route.py."""

    record: PreparedRecord
    completion: Completion
    delivery: Delivery
    accepted_at: float
    #: What its selector raised.
    error: Exception | None = None


class Topic:
    """A topic's route, and a batch queue for each of its queues."""

    def __init__(
        self, name: str, limits: Limits, first_turn: int, new_sizer: Callable[[], BatchSizer]
    ) -> None:
        self.name = name
        #: Empty until the route is known. Both are replaced whole, so selectors need no lock.
        self.queues: tuple[Queue, ...] = ()
        self.healthy: tuple[Queue, ...] = ()
        #: The length of `queues`, which can be read with no critical section.
        self.queue_count = 0
        #: Accepted records that wait for the route.
        self.unrouted: deque[UnroutedRecord] = deque()
        #: False while new records must wait: there is no route, or older ones are still waiting.
        self.routed = False
        #: As in Routed.
        self.generation = self.first_log = 0
        self.is_guess = False
        #: The batch queues of earlier generations that still hold batches, oldest first.
        self.retired: list[BatchQueue] = []
        self.sticky: BatchQueue | None = None
        self._limits = limits
        self._by_partition: list[BatchQueue] = []
        self._batch_queues: dict[tuple[int, str, bool], BatchQueue] = {}
        self._turn = self._moves = first_turn
        self._sticky_bytes = 0
        self._new_sizer = new_sizer
        self._sticky_sizer = new_sizer()
        self._spreads_by_backlog = not limits.routes_are_local
        #: None unless there are several brokers to choose from.
        self._pace: BrokerPace | None = None

    def batch_queues(self) -> Collection[BatchQueue]:
        """The batch queues that take records."""
        return self._batch_queues.values()

    def set_route(self, route: Routed, avoided: Collection[str]) -> None:
        """Take new queues. If the generation changes, the open batches must be closed first."""
        queues = route.queues
        self.is_guess |= route.is_guess  # first and last, because `choose` takes no lock
        if route.generation != self.generation:
            self._retire_batch_queues()
            self.generation, self.first_log = route.generation, route.first_log
        for batch_queue in self._batch_queues.values():
            if batch_queue.queue.available:  # unless the loop below finds it again
                batch_queue.queue = evolve(batch_queue.queue, available=False)
        for queue in queues:
            for pinned in (True, False):
                self._set_batch_queue(queue, pinned)
        self._by_partition = [self._batch_queues[self._identity(queue, True)] for queue in queues]
        self._find_healthy(queues, avoided)
        whole, is_guess = tuple(queues), route.is_guess
        with cython.critical_section(self):
            self.queues = whole
            self.is_guess = is_guess
            self.queue_count = len(whole)

    def choose(self, choice: Choice) -> None:
        """Call a record's selector. That is the user's code, so do not hold the lock."""
        with cython.critical_section(self):
            is_guess, queues, healthy = self.is_guess, self.queues, self.healthy
        if is_guess:
            choice.guess(queues)
        else:
            choice.make(queues, healthy)

    def mark(self, record: PreparedRecord) -> None:
        """For a spool: note how a record that has a partition or a selector is placed."""
        if record.mark == hints.HINTED:
            return
        if record.choice is None:
            record.mark = hints.PINNED
            if self.is_guess and record.partition >= len(self.queues):
                record.add_hint(hints.for_partition(record.partition))
        elif record.choice.hint is not None:
            record.add_hint(record.choice.hint)
        else:
            record.mark = record.choice.mark

    def avoid(self, avoided: Collection[str]) -> None:
        if self.queues:
            self._find_healthy(self.queues, avoided)

    def batch_queue_for(self, record: PreparedRecord) -> BatchQueue:
        count = len(self._by_partition)
        if record.partition >= 0:
            if record.partition >= count and not self.is_guess:
                raise InvalidValueError(
                    f"partition {record.partition} is unknown: topic {self.name!r} has "
                    + ("only partition 0" if count == 1 else f"partitions 0 to {count - 1}")
                )
            return self._by_partition[record.partition % count]
        if record.choice is not None:
            queue = record.choice.queue
            if queue is not ANY_QUEUE:
                assert queue is not None
                batch_queue = self._batch_queues.get(self._identity(queue, record.choice.pins))
                if batch_queue is None:
                    raise InvalidValueError(
                        f"the selector chose {queue}, which is not a queue of {self.name!r}"
                    )
                return batch_queue
        elif record.key is not None:
            return self._for_key(record.key)
        if self.sticky is None:
            self.sticky = self._next_sticky()
        return self.sticky

    def sizer_for(self, batch_queue: BatchQueue) -> BatchSizer:
        """Return its sizer. The sticky one moves on with every batch, so it uses the topic's."""
        return self._sticky_sizer if batch_queue is self.sticky else batch_queue.sizer

    def forget(self, batch: ProducerBatch) -> None:
        """Let go of a batch's completion, which is about to hold its failed records."""
        self._sticky_sizer.forget(batch.completion)
        batch.batch_queue.sizer.forget(batch.completion)

    def usual_batch(self, key: bytes | None) -> ProducerBatch | None:
        """The open batch for a record with no partition or selector, if there is one."""
        if not self.routed:
            return None
        batch_queue = self.sticky if key is None else self._for_key(key)
        return None if batch_queue is None else batch_queue.open

    def sticky_batch_closed(self, size: int) -> None:
        """Count a closed batch, and move to another queue after a full batch's worth of bytes."""
        self._sticky_bytes += size
        if self._sticky_bytes >= self._sticky_sizer.size:
            batch_queue = self.sticky
            if self._pace is not None and batch_queue is not None:
                self._pace.turn_ended(batch_queue.queue.broker, batch_queue.waiting[-1].completion)
            self.sticky = None
            self._sticky_bytes = 0

    def has_other_broker(self, brokers: Collection[str]) -> bool:
        return bool(_available_outside(self.queues, brokers))

    def away_from(self, brokers: Sequence[str]) -> BatchQueue | None:
        """An unpinned batch queue on another broker; a healthy one if there is any.

        Failing that, on the earliest of `brokers` that has one, but never on the last.
        """
        for queues in (self.healthy, self.queues):
            if others := _available_outside(queues, brokers):
                self._moves += 1  # not `_turn`, which would make the sticky batch queue skip queues
                return self._unpinned(others[self._moves % len(others)])
        return self.away_from(brokers[1:]) if len(brokers) > 1 else None

    def beside(self, queue: Queue) -> BatchQueue | None:
        """An unpinned batch queue on the same broker, for a queue that the topic has lost."""
        others = [each for each in self.healthy if each.broker == queue.broker and each.available]
        return self._unpinned(others[queue.id % len(others)]) if others else None

    def _next_sticky(self) -> BatchQueue:
        """Choose the next queue whose broker is not slow, or a shorter one soon after it."""
        healthy, first = self.healthy, self._turn + 1
        slow = None if self._pace is None else self._pace.slow_brokers()
        while slow and healthy[first % len(healthy)].broker in slow:
            first += 1
        self._turn, best = first, self._unpinned(healthy[first % len(healthy)])
        for turn in range(first + 1, first + min(len(healthy), _MOST_COMPARED)):
            if not (self._spreads_by_backlog and best.backlog()):
                break
            batch_queue = self._unpinned(healthy[turn % len(healthy)])
            if batch_queue.backlog() < best.backlog() and not (
                slow and batch_queue.queue.broker in slow
            ):
                self._turn, best = turn, batch_queue
        return best

    def _retire_batch_queues(self) -> None:
        for batch_queue in self._batch_queues.values():
            if not batch_queue.is_empty():
                # The transport finds its batches a place.
                batch_queue.queue = evolve(batch_queue.queue, available=True)
                self.retired.append(batch_queue)
        self._batch_queues, self.sticky = {}, None

    def _for_key(self, key: bytes) -> BatchQueue:
        return self._by_partition[partition_for_key(key, len(self._by_partition))]

    def _unpinned(self, queue: Queue) -> BatchQueue:
        return self._batch_queues[self._identity(queue, False)]

    def _identity(self, queue: Queue, pinned: bool) -> tuple[int, str, bool]:
        if self._limits.queues_belong_to_brokers:
            return queue.id, queue.broker, bool(pinned)
        return queue.id, "", True

    def _set_batch_queue(self, queue: Queue, pinned: bool) -> None:
        identity = self._identity(queue, pinned)
        if identity in self._batch_queues:
            self._batch_queues[identity].queue = queue
            return
        window = self._limits.in_flight_per_queue
        if not identity[2]:
            window = max(window, self._limits.unpinned_in_flight_per_queue)
        self._batch_queues[identity] = BatchQueue(
            self, queue, identity[2], window, self._new_sizer()
        )

    def _find_healthy(self, queues: Sequence[Queue], avoided: Collection[str]) -> None:
        up = [queue for queue in queues if queue.available]
        healthy = tuple([queue for queue in up if queue.broker not in avoided] or up or queues)
        with cython.critical_section(self):
            self.healthy = healthy
        brokers = {queue.broker for queue in self.healthy}
        if len(brokers) < 2 or not self._spreads_by_backlog:
            self._pace = None
        elif self._pace is None or self._pace.brokers != brokers:
            self._pace = BrokerPace(brokers)
        if self.sticky is not None and self.sticky.queue not in self.healthy:
            self.sticky = None


def _available_outside(queues: Sequence[Queue], brokers: Collection[str]) -> list[Queue]:
    return [queue for queue in queues if queue.broker not in brokers and queue.available]
