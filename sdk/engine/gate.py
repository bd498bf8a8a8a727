"""Where application threads meet the accumulator. Nothing here waits for memory or for I/O."""

from collections.abc import Callable
from math import inf
from time import monotonic, sleep

from ..accumulator.accumulator import Accumulator
from ..accumulator.batch import ProducerBatch
from ..accumulator.budget import Claim
from ..accumulator.draft import Draft
from ..accumulator.parking import Parking
from ..accumulator.topic import Topic
from ..delivery import Delivery
from ..runtime.clock import Clock

_BYTES_BETWEEN_YIELDS = 1 << 20
_MOST_BATCHES = 128  # between yields; the objects of many more would set off the garbage collector
# Then the sender compresses the batch itself: a signal handler that waits for that very batch may
# have interrupted the thread that has it.
_LONGEST_LOAN = 0.1
_MOST_LEFT_FOR_SENDER = 3  # enough to keep it busy while it waits for the GIL
_OVERDUE = 0.0002
LONGEST_CATCH_UP = 0.1


class Gate:
    def __init__(
        self,
        accumulator: Accumulator,
        parking: Parking,
        clock: Clock,
        wake_sender: Callable[[], None],
    ) -> None:
        self.accumulator = accumulator
        self.lock = accumulator.reporter.lock
        self._parking = parking
        self._clock = clock
        self._wake_sender = wake_sender
        #: False for good once the producer is closing, has failed or was inherited by a fork.
        self.accepting = True
        #: When the sender will next look of its own accord.
        self.sender_due = -inf
        #: Since when, or from when, the sender has work to do.
        self.sender_wanted_at = inf
        self.filled_since_drain = self._filled_since_yield = 0
        #: How far a caller may fill batches ahead of the sender before it waits a little.
        self.most_ahead = inf
        self._yielded_at = -inf
        #: Set as the records' millisecond changes, which spares the others a look at the clock.
        self.ticked = False
        self._tick_ms = 0
        #: Full batches that the sender has yet to compress.
        self.left_for_sender: list[ProducerBatch] = []
        #: Set if no serializer, selector or check has to see each record.
        self.has_shortcut = False
        self._latest_topic: Topic | None = None

    def try_shortcut(self, name: object, value: object, key: object) -> Delivery | None:
        """Add plain bytes to an open batch that has room to spare, at half the cost of a Draft.

        It decides nothing and refuses nothing: None leaves the record to the usual path.
        """
        if type(value) is not bytes or not (key is None or type(key) is bytes):
            return None
        topic = self._latest_topic
        if topic is None or topic.name is not name:
            topic = self._latest_topic = self.accumulator.find_topic(name)
        if topic is None or not (self.has_shortcut and self.accepting):
            return None
        timestamp_ms = self._clock.wall_ms()
        if timestamp_ms != self._tick_ms:
            return None
        self.lock.acquire()
        try:
            batch = topic.usual_batch(key)
            if batch is None or not self.accepting:
                return None
            return batch.append_with_room_to_spare(timestamp_ms, key, value)
        finally:
            self.lock.release()

    def try_offer(self, draft: Draft) -> Delivery | None:
        """The common path. None leaves the record to admission.py."""
        topic = self.accumulator.topics.get(draft.topic)
        if topic is None or not topic.routed or draft.deferral is not None:
            return None
        if draft.partition >= len(topic.queues):
            return None
        if draft.timestamp_ms != self._tick_ms:
            self._tick_ms = draft.timestamp_ms
            self.ticked = True
        return self.offer(topic, draft, None)

    def offer(self, topic: Topic, draft: Draft, claim: Claim | None) -> Delivery | None:
        """None means that the gate is shut, or that memory is short and `claim` is in line."""
        while self.accepting:  # before the lock: after a fork it may be held for ever
            if draft.choice is not None and draft.choice.queue is None and topic.queues:
                draft.choice.make(topic.queues, topic.healthy)
            self.lock.acquire()
            try:
                if not self.accepting:
                    break
                if draft.choice is not None and draft.choice.queue is None and topic.queues:
                    continue  # the route has only just come, and the selector must see it
                delivery = self._place(topic, draft, claim)
            finally:
                self.lock.release()
            if self.accumulator.due < self.sender_due:
                self.wake_sender()
            return delivery
        return None

    def wake_sender(self) -> None:
        self.sender_due = -inf
        self.sender_wanted_at = min(self.sender_wanted_at, self._clock.now())
        self._wake_sender()

    def help_sender(self, may_wait: bool = False) -> None:
        """Call when a batch has filled or `ticked` is set, on a thread that can spare a moment.

        A thread that is busy in Python lets the sender have the GIL only every 5 ms. So it
        compresses the batches that the sender is behind on, which frees the GIL and uses a second
        core. Failing that, it steps aside for each megabyte, and whenever the sender is overdue.
        """
        accumulator = self.accumulator
        self.ticked = lent = False
        self.lock.acquire()
        try:
            now = self._clock.now()
            batch, accumulator.just_filled = accumulator.just_filled, None
            if batch is not None:
                filled = max(batch.cost, _BYTES_BETWEEN_YIELDS // _MOST_BATCHES)
                self.filled_since_drain += filled
                self._filled_since_yield = min(
                    self._filled_since_yield + filled, self.filled_since_drain
                )
                lent = self._should_compress(batch)
                if lent:
                    batch.ready_at = now + _LONGEST_LOAN
        finally:
            self.lock.release()
        is_overdue = now >= max(self.sender_wanted_at, self._yielded_at) + _OVERDUE
        if lent or is_overdue or self._filled_since_yield >= _BYTES_BETWEEN_YIELDS:
            self._filled_since_yield = 0
            if lent and batch is not None:
                self._compress(batch)
            else:
                sleep(0)
            self._yielded_at = self._clock.now()
        if may_wait and self.filled_since_drain >= self.most_ahead:
            self._let_sender_catch_up()

    def _let_sender_catch_up(self) -> None:
        """Or each hiccup of the disk would be paid for in memory. A real stall waits only once."""
        give_up_at = monotonic() + LONGEST_CATCH_UP
        while self.filled_since_drain >= self.most_ahead:
            if monotonic() >= give_up_at:
                self.filled_since_drain = -self.accumulator.budget.limit
            sleep(0)

    def _place(self, topic: Topic, draft: Draft, claim: Claim | None) -> Delivery | None:
        if not topic.routed:
            return self._parking.park(topic, draft, self._clock.now(), claim)
        delivery = self.accumulator.append(topic, draft)
        if delivery is None:
            return self.accumulator.admit(topic, draft, self._clock.now(), claim)
        return delivery

    def _should_compress(self, batch: ProducerBatch) -> bool:
        if batch.codec is None or batch.attempts or batch.completion.done:
            return False
        left = self.left_for_sender
        while left and (left[0].compressed is not None or left[0].finished):
            del left[0]
        if len(left) < _MOST_LEFT_FOR_SENDER:
            left.append(batch)
            return False
        # Compressed copies are charged too, and must not crowd records out during an outage.
        budget = self.accumulator.budget
        return budget.available - batch.cost > budget.limit // 2

    def _compress(self, batch: ProducerBatch) -> None:
        try:
            batch.compress()
        except Exception:  # the record is accepted; the sender will meet this again and report it
            pass
        finally:
            with self.lock:
                if not batch.attempts:
                    batch.ready_at = -inf
                if batch.compressed is not None and not batch.completion.done:
                    size = len(batch.compressed)
                    self.accumulator.budget.spend(size)
                    batch.cost += size
            self.wake_sender()
