"""The engine owns one producer's lock, and all the state behind it.

Callers add records, and the sender takes batches and reports their results. Each public method
takes the lock itself, and none holds it while it does I/O or runs the user's code. The waits are
elsewhere: those of a send in admission.py, and those of flush and close in closing.py.
"""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from storage_local.io.threads import sleep

from ..accumulator.accumulator import Accumulator
from ..accumulator.awaiting_route import AwaitingRoute
from ..accumulator.batch import PreparedRecord
from ..accumulator.dispatcher import Dispatcher
from ..accumulator.events import Delivered, Event, Failed, Routed, RouteFailed, Shipment
from ..accumulator.expiry import Expiry
from ..accumulator.failed import dropped_delivery
from ..accumulator.queue import Topic
from ..config.producer import Config
from ..delivery import Delivery
from ..errors import DeliveryError, ProducerError, UndeliveredError, caused_by
from ..routing.table import RouteLookup, RouteTable
from ..runtime.budget import Budget, MemoryWaiter
from ..runtime.callbacks import LONGEST_CHAIN, calling_group
from ..runtime.completion import ProducerState
from ..runtime.primitives import Mutex, pause_collector, resume_collector
from ..runtime.waiting import Flag, Wake
from ..transaction_errors import TransactionStateError
from ..transport.base import Transport
from ..transport.loan import Loan
from .transaction import TransactionState

try:
    import cython
except ImportError:
    from storage_local.io import uncompiled as cython

_MOST_AHEAD_OF_DISK = 2 << 20
_LONGEST_WAIT_FOR_DISK = 0.1
#: The shortest sleep that lets another thread run. sleep(0) can be over before it has woken.
TIME_TO_WAKE = 10e-6

#: The batches to submit, the topics whose route to ask for, and when to take the next turn.
Work = tuple[list[Shipment], Sequence[str], float]


class Engine:
    def __init__(self, transport: Transport, config: Config) -> None:
        self.transport = transport
        self.config = config
        self.clock = transport.clock
        self.journal = transport.journal
        self.lock = Mutex()
        self._budget = Budget(config.buffer_memory)
        self.state = ProducerState(self.lock, self._budget, transport.pass_time)
        self._callbacks = self.state.callbacks
        self._callbacks.on_idle = self._wake_sender_if_closing
        limits = transport.limits
        self._accumulator = Accumulator(config, limits, self.state, self.journal, transport.seed)
        self._awaiting_route = AwaitingRoute(self._accumulator)
        self._unasked_topics = self._awaiting_route.unasked
        self._dispatcher = Dispatcher(self._accumulator, config)
        self._routes = RouteTable(self._dispatcher.retries.backoff)
        self._timeout = config.delivery_timeout
        self._expiry = Expiry(
            self._accumulator,
            self._dispatcher.retries,
            self._awaiting_route,
            self._routes,
            self._timeout,
        )
        self.counts = self._accumulator.metrics
        #: No batch of several records is larger.
        self.batch_size = self._accumulator.batch_size

        is_transactional = config.kafka.transactional_id is not None
        self.transaction = TransactionState(transport, self.counts) if is_transactional else None
        self._refuses_sends, self._admits_callbacks = is_transactional, False
        #: How many transactions have begun.
        self.transaction_number = 0

        #: False for good once the producer is closing, has failed or was inherited by a fork.
        self.accepting = True
        #: Now not even the producer's own callbacks may send.
        self._sealed = False
        self.was_open_at_fork = False
        #: What killed the sender.
        self.failure: BaseException | None = None
        self._winding_down = False
        #: The callers in close(). The sender stays, because their callbacks may still send.
        self._closers = 0
        #: A close() will raise the unseen failures once the sender has ended.
        self.is_awaited = False
        #: Nobody is waiting in close(), so the sender must report what was lost.
        self.is_unattended = False
        #: Called once the producer has closed.
        self.on_closed: Callable[[], None] = _do_nothing

        #: When the sender will next wake by itself.
        self.sender_due = -inf
        #: Set once the sender has closed the transport.
        self.stopped = Flag()
        #: The sender sets each after its next turn that finds nothing to do.
        self.idle_waiters: list[Flag] = []
        #: What the sender calls at the start of its next turn.
        self.sender_calls: deque[Callable[[], None]] = deque()
        #: For partitions_for(): the topics that the target refuses, and when to ask about others.
        self.refused_topics: set[str] = set()
        self.partitions_fresh_until: dict[str, float] = {}
        #: Called after some sends, to take the sender's turn or give up the GIL: see sender.py.
        self.after_send: Callable[[], None] | None = None
        self._wake_transport = transport.wake
        self._tick_ms = 0

        sees_records = config.key_serializer, config.value_serializer, config.selector
        self._has_shortcut = sees_records == (None,) * 3
        self._checks_messages = limits.checks_messages
        self._unchecked_value_bytes = limits.unchecked_value_bytes
        self._latest_topic: Topic | None = None
        self._most_ahead = inf
        may_block = config.max_block_ms >= 1000 * _LONGEST_WAIT_FOR_DISK
        if limits.routes_are_local and may_block and config.when_full == "block":
            # Not with fsync: a sync is slow, so it should cover as much as it can.
            self._most_ahead = inf if config.store.fsync else _MOST_AHEAD_OF_DISK + self.batch_size

    def serve_event_loop(self) -> None:
        """Note that an event loop does the sending. It gives up the GIL at each of its turns."""
        self.state.has_event_loop = True
        self.after_send = None
        self.transport.serve_event_loop()

    # Accepting records, on callers' threads.

    def try_shortcut(self, name: object, value: object, key: object) -> Delivery | None:
        """Add plain bytes to an open batch that has room to spare, at half the usual cost.

        It refuses nothing. In any other case it returns None, and the record takes the usual path.
        """
        if type(value) is not bytes or not (key is None or type(key) is bytes):
            return None
        if self._checks_messages and not (
            key is None and 0 < len(value) <= self._unchecked_value_bytes
        ):
            return None
        if not (self._has_shortcut and self.accepting):
            return None
        timestamp_ms = self.clock.wall_ms()
        if timestamp_ms != self._tick_ms:
            return None
        lock = self.lock
        lock.acquire()
        try:
            topic = self._latest_topic
            if topic is None or topic.name is not name:
                topic = self._latest_topic = self._accumulator.find_topic(name)
                if topic is None:
                    return None
            batch = topic.usual_batch(key)
            if batch is None or not self.accepting or self._budget.available < self._budget.floor:
                return None
            delivery = batch.append_with_room_to_spare(timestamp_ms, key, value)
            self.counts.accepted += delivery is not None
            return delivery
        finally:
            lock.release()

    def try_offer(self, record: PreparedRecord) -> Delivery | None:
        """Accept a record if that needs no waiting. Otherwise return None: see admission.py."""
        topic = self._accumulator.topics.get(record.topic)
        if topic is None or not topic.routed or record.deferral is not None:
            return None
        if record.partition >= topic.queue_count:
            return None
        return self.offer(topic, record, None)

    def offer(
        self, topic: Topic, record: PreparedRecord, waiter: MemoryWaiter | None
    ) -> Delivery | None:
        """Run the record's selector, and add it to a batch or keep it until the route is known.

        Returns None if the producer is closed, or if memory is short. Then `waiter` is in line.
        """
        lock = self.lock
        while self.admits_caller():  # checked before the lock, which a fork may have left held
            if record.choice is not None and record.choice.among != topic.queue_count:
                topic.choose(record.choice)
            lock.acquire()
            try:
                if not self.accepting:
                    if not (depth := self._closing_depth()):
                        break
                    self.state.depth = depth
                if record.choice is not None and record.choice.among != topic.queue_count:
                    continue  # the route has just changed, and the selector must see it
                due = self._accumulator.due
                delivery = self._add(topic, record, waiter)
                self.counts.accepted += delivery is not None
            finally:
                lock.release()
            # With each batch that opens or closes, and otherwise once in a millisecond.
            if self._accumulator.due < due or record.timestamp_ms != self._tick_ms:
                self._tick_ms = record.timestamp_ms
                if self.after_send is not None:
                    try:
                        self.after_send()
                    except BaseException:  # Ctrl-C; the record must leave all the same
                        self.wake_sender()
                        raise
            if self._accumulator.due < self.sender_due or not self.accepting:
                self.wake_sender()
            return delivery
        return None

    def wait_for_disk(self) -> None:
        """If the disk is far behind, wait for the sender, so that the buffer does not fill."""
        accumulator = self._accumulator
        if accumulator.filled_since_drain <= self._most_ahead:
            return
        give_up_at = monotonic() + _LONGEST_WAIT_FOR_DISK
        while accumulator.filled_since_drain > self._most_ahead:
            if monotonic() >= give_up_at:  # a real stall is waited for only once
                accumulator.filled_since_drain = -self._budget.limit
            sleep(TIME_TO_WAKE)

    def admits_caller(self) -> bool:
        """Whether a send from this thread or task would be accepted."""
        return self.accepting or self._closing_depth() > 0

    def topic(self, name: str) -> Topic:
        """Find a topic. If it is new, check its name and have the sender ask for its route."""
        topic = self._accumulator.topics.get(name)
        if topic is None:
            self.transport.check_topic(name)
            with self.lock:
                topic = self._accumulator.add_topic(name)
                self._routes.want(name)
            self.wake_sender()
        return topic

    def ask_for_route(self, topic: Topic, wake: Wake) -> tuple[RouteLookup, int]:
        """Have the sender ask at once. Returns the lookup, and the answers it has had so far."""
        with self.lock:
            lookup = self._routes.lookup(topic.name)
            answers = lookup.answers
            self._routes.want(topic.name, at_once=True)
            lookup.wakes.append(wake)
        self.wake_sender()
        return lookup, answers

    def doubt_route(self, topic: Topic) -> None:
        """Make the topic's next records wait for a new route."""
        with self.lock:
            topic.routed = False

    def choose_partition(self, topic: Topic, record: PreparedRecord) -> int:
        """Choose the partition of a record that will not join that partition's batches."""
        if record.choice is not None:
            topic.choose(record.choice)
        with self.lock:
            batch_queue = topic.batch_queue_for(record)
            if batch_queue is topic.sticky:  # no batch closes there to move the sticky one on
                topic.sticky_batch_closed(record.size)
        return batch_queue.queue.id

    def stop_waiting(self, waiter: MemoryWaiter) -> None:
        with self.lock:
            self._budget.withdraw(waiter)

    def drop(self, record: PreparedRecord, reason: str) -> Delivery:
        """Count a record as dropped, and return its failed delivery."""
        with self.lock:
            self.counts.dropped += 1
        return dropped_delivery(self.state, record, reason)

    def begin_transaction(self) -> None:
        """Accept the sends that begin from now on."""
        with self.lock:
            self.transaction_number += 1
            self._refuses_sends = False

    def refuse_sends(self, admits_callbacks: bool = False) -> None:
        """Refuse sends until the next transaction."""
        with self.lock:
            self._refuses_sends, self._admits_callbacks = True, admits_callbacks
            self._accumulator.flush()  # so that `try_shortcut` finds no open batch

    def discard_pending(self, reason: str) -> None:
        """Fail every pending record. Those that have not left never will."""
        with self.lock:
            self._expiry.abort(reason, None, journaled=False)
        self.wake_sender()

    def _add(
        self, topic: Topic, record: PreparedRecord, waiter: MemoryWaiter | None
    ) -> Delivery | None:
        if self._refuses_sends and not (self._admits_callbacks and self._callbacks.is_caller()):
            assert self.transaction is not None
            raise self.transaction.refusal()
        if record.transaction and record.transaction != self.transaction_number:
            raise TransactionStateError("the transaction ended while this send was waiting")
        if self._budget.available < self._budget.floor and not self._budget.affords(1, waiter):
            self._accumulator.note_shortage()
            return None
        if not topic.routed:
            return self._awaiting_route.add(topic, record, self.clock.now(), waiter)
        delivery = self._accumulator.append(topic, record)  # unlike `admit`, this needs no clock
        if delivery is None:
            return self._accumulator.admit(topic, record, self.clock.now(), waiter)
        return delivery

    def _closing_depth(self) -> int:
        """The caller's place in a chain of callbacks that send, or 0 if it may not send."""
        group = calling_group()
        if self._sealed or group is None or group.thread is not self._callbacks:
            return 0
        return group.depth + 1 if group.depth < LONGEST_CHAIN else 0

    # The sender's side.

    def wake_sender(self) -> None:
        self.sender_due = -inf
        self._wake_transport()

    def run_on_sender(self, call: Callable[[], None]) -> None:
        """Have the sender make a call to the transport. It never does if it has ended."""
        self.sender_calls.append(call)
        self.wake_sender()

    def batches_due(self) -> float:
        """No batch becomes ready before this time."""
        return self._accumulator.due

    def next_deadline(self) -> float:
        """When a batch becomes ready or expires, or a route is to be asked for."""
        accumulator = self._accumulator
        return min(accumulator.due, accumulator.oldest + self._timeout, self._routes.due)

    def take_work(self, events: Sequence[Event]) -> Work | None:
        """Apply the transport's events, expire old batches, and drain the ready ones.

        Returns None once the producer has closed and the sender must end.
        """
        self.lock.acquire()
        try:
            now = self.clock.now()
            self._apply(events, now)
            if now >= self._accumulator.oldest + self._timeout:
                self._expiry.expire(now)
            if not self.accepting and not self._wind_down():
                return None
            shipments, topics = self._dispatcher.drain(now), self._routes_to_ask(now)
            self._accumulator.filled_since_drain = 0
            self.sender_due = due = self.next_deadline()
            return shipments, topics, due
        finally:
            self.lock.release()

    def lends_turns(self) -> bool:
        """Whether a caller may take the sender's turn now."""
        return self.accepting and not self.state.has_event_loop

    def deliver_and_ship(self, loan: Loan, has_waited: bool) -> bool:
        """Apply answers and ship ready batches, with no interpreted code. Returns if it did."""
        accumulator = self._accumulator
        self.lock.acquire()
        was_collecting = pause_collector()  # a finalizer could not send or flush meanwhile
        try:
            now = self.clock.now()
            if not self.lends_turns() or now >= accumulator.oldest + self._timeout:
                loan.recall()  # only the sender expires batches, and none may leave too late
                return False
            self._apply(loan.collect(has_waited), now)
            loan.ship(self._dispatcher.drain(now))
            due = min(accumulator.due, accumulator.oldest + self._timeout)
            if due < self.sender_due or self._dispatcher.stale_topics or self._unasked_topics:
                self.wake_sender()
            return True
        finally:
            resume_collector(was_collecting)
            self.lock.release()

    def set_route(self, event: Routed) -> None:
        """Take a topic's queues, and move the records that waited for them into batches."""
        topic = self._accumulator.topics.get(event.topic)
        if topic is None:
            return
        if not event.queues:
            self.fail_route(RouteFailed(event.topic, "the topic has no queues", True))
            return
        with self.lock:
            self.refused_topics.discard(event.topic)
            self._accumulator.set_route(topic, event, self._dispatcher.avoided)
            unrouted = list(topic.unrouted)
        # Selectors are the user's code, so they run unlocked. A record that comes from here on
        # has seen the queues itself.
        for each in unrouted:
            if each.record.choice is not None:
                try:
                    topic.choose(each.record.choice)
                except ProducerError as error:
                    each.error = error
        with self.lock:
            if not topic.routed:
                self._awaiting_route.place(topic, self.clock.now())
            self._routes.answered(topic.name, self.clock.now())

    def fail_route(self, event: RouteFailed) -> None:
        with self.lock:
            self.refused_topics.discard(event.topic)
            if not event.retriable:
                self.refused_topics.add(event.topic)
            self._routes.answered(event.topic, self.clock.now(), event.reason, event.cause)
            topic = self._accumulator.topics.get(event.topic)
            if topic is not None and not event.retriable:
                error = caused_by(DeliveryError(event.reason), event.cause)
                self._awaiting_route.fail(topic, error)

    def expire_overdue(self, slack: float) -> float:
        """Expire batches if the sender is `slack` seconds late with that. Returns when to look."""
        with self.lock:
            now = self.clock.now()
            if now > self._expiry.due + slack:
                self._expiry.expire(now, by_sender=False)
                self.wake_sender()
            return min(max(self._expiry.due - now, 0), self._timeout)

    def sender_ended(self) -> UndeliveredError | None:
        """Stop the callback thread. Returns the failures that no close() will raise."""
        # A spool keeps its refusals for the next producer, unless somebody will hear of them now.
        refused = self.transport.take_refusals() if self.is_awaited or self.is_unattended else {}
        with self.lock:
            self._callbacks.stop()
            with cython.critical_section(self.state):
                self.state.await_answer = None
            if self.transaction is not None:
                refused = self.transaction.take_uncommitted()
            self.state.unseen.update(refused)
            must_report = self.is_unattended or (refused and not self.is_awaited)
            return self.state.take_unseen(closed=True) if must_report else None

    def _apply(self, events: Sequence[Event], now: float) -> None:
        for event in events:
            if isinstance(event, Delivered):
                self._dispatcher.delivered(event, now)
            elif isinstance(event, Failed):
                self._dispatcher.retries.failed(event, now)
            elif not isinstance(event, Routed | RouteFailed):
                self._dispatcher.retries.progressed(event, now)
            elif (known := self._accumulator.topics.get(event.topic)) and known.unrouted:
                self._routes.want(event.topic)

    def _routes_to_ask(self, now: float) -> Sequence[str]:
        while self._dispatcher.stale_topics:
            self._routes.want(self._dispatcher.stale_topics.pop())
        while self._unasked_topics:
            if (topic := self._unasked_topics.pop()).unrouted:
                self._routes.want(topic.name)
        return self._routes.take_due(now) if self._routes.due <= now else ()

    # The steps of a flush or a close.

    def end_lingers(self) -> list[Delivery]:
        """Make every batch ready. Returns a delivery to wait on for each, oldest first."""
        with self.lock:
            self._accumulator.flush()
            self._awaiting_route.flush()
            pending = self._awaiting_route.pending() + self._accumulator.pending()
        self.wake_sender()
        return pending

    def mark_callbacks(self) -> Flag:
        """Return a flag that is set once the callbacks of all finished records have run."""
        with self.lock:  # the sender may be between finishing a batch and queueing its callbacks
            return self._callbacks.mark()

    def idle_since(self) -> int | None:
        """If no record or callback is pending, the number of callback groups so far."""
        with self.lock:
            has_records = self._awaiting_route.topics or self._accumulator.pending()
            return None if has_records or self._callbacks.pending else self._callbacks.total

    def raise_unseen(self, closed: bool) -> None:
        with self.lock:
            undelivered = self.state.take_unseen(closed)
        if undelivered is not None:
            raise undelivered

    def count_uncommitted(self) -> None:
        """Have close() raise for an open transaction's records, even if the sender is late."""
        if self.transaction is not None:
            with self.lock:
                self.state.unseen.update(self.transaction.take_uncommitted())

    def begin_close(self, is_awaited: bool) -> bool:
        """Refuse all sends but those of callbacks. Returns whether the producer was still open.

        The sender stays until `end_close`.
        """
        with self.lock:
            was_accepting, self.accepting = self.accepting, False
            self._closers += 1
            self.is_awaited |= is_awaited
        return was_accepting

    def wind_down(self) -> None:
        with self.lock:
            self._wind_down()

    def end_close(self) -> None:
        with self.lock:
            self._closers -= 1
        self.wake_sender()

    def close_unattended(self) -> None:
        """Let the sender flush and close by itself. It takes no lock, for a finalizer's sake."""
        if self.accepting:
            self.is_unattended = True
            self.accepting = False
            self.wake_sender()

    def abort(self, reason: str, cause: BaseException | None = None) -> None:
        """Fail every pending record, and refuse all sends."""
        with self.lock:
            self._seal()
            self._expiry.abort(reason, cause, journaled=self.journal is not None)
            self._wind_down()
        self.wake_sender()

    def abandon(self) -> None:
        """Call it in a forked child: the pending records are the parent's, and no thread runs."""
        is_parents = self.transaction is not None and self.transaction.init is not None
        self.was_open_at_fork = self.accepting and not is_parents  # the child would fence it
        self.state.inherited = self._sealed = True
        self.accepting = False
        self.lock = Mutex()  # a thread of the parent may have held it, and metrics() takes it
        self.transport.abandon()

    def metrics(self) -> dict[str, float]:
        """The producer's own figures, without those of its transport."""
        with self.lock:
            return self.counts.report(self._budget)

    def pending_records(self) -> int:
        with self.lock:
            return self._accumulator.pending_records() + len(self._awaiting_route.pending())

    def has_batches_in_flight(self) -> bool:
        return self._accumulator.has_batches_in_flight()

    def holds_memory(self) -> bool:
        """Whether any record or callback is pending. It takes no lock."""
        return self._budget.available < self._budget.limit

    def progress(self) -> int:
        """A count that grows while records are delivered or callbacks run. It takes no lock."""
        return self.counts.records + self._callbacks.total - self._callbacks.pending

    def _wind_down(self) -> bool:
        """End every linger of a closing producer. Returns whether the sender must go on.

        When nothing is left, not even a callback that could send, it refuses all sends.
        """
        if not self._winding_down:
            self._winding_down = True
            self._wake_blocked_sends()
        if self._accumulator.flush() | self._awaiting_route.flush():
            return True
        if not (self._closers or self._callbacks.pending):
            self._seal()
        return not self._sealed

    def _seal(self) -> None:
        self._sealed = True
        self._wake_blocked_sends()

    def _wake_blocked_sends(self) -> None:
        for waiter in self._budget.waiters:
            waiter.wake()
        self._routes.wake_all()

    def _wake_sender_if_closing(self) -> None:
        if not self.accepting:
            self.wake_sender()


def _do_nothing() -> None:
    pass
