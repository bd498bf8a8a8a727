"""The sender: the one thread that talks to the transport, and how callers help it along.

A turn of its loop applies the transport's answers, drains the ready batches, submits them and
polls. But a thread that is busy in Python lets the sender have the GIL only every 5 ms, and waking
the sender costs as much as a request to a broker nearby. So a caller does one of two things:

- It takes the turn itself, if the transport lends it. Ctrl-C can strike interpreted code anywhere,
  so such a turn runs only compiled code: it delivers and ships, and leaves the rest to the sender.
- Otherwise it gives way, by a short sleep. A local append may wait for a disk, so it is never lent.

Without the GIL, the sender runs beside the callers, and a send does neither.
"""

import logging
import sys
from collections.abc import Sequence
from math import inf

from storage_local.io import greenlets, threads
from storage_local.records.codecs import get_codec

from ..accumulator.events import Delivered, Event, Failed, Retrying, Routed, RouteFailed
from ..runtime.aside import log_aside
from ..runtime.completion import Completion
from ..runtime.primitives import Waker, has_stack_room
from .engine import TIME_TO_WAKE, Engine

try:
    import cython
except ImportError:
    from storage_local.io import uncompiled as cython

_modules = sys.modules

_LONGEST_POLL = 3600.0
# A caller waits on the sockets for this long at most. Beside a slower answer, a wake costs little.
_LONGEST_LOAN = 0.005
# A sending thread looks for answers, or gives up the GIL, no more often than this.
_LEAST_GAP = 0.00025
_SECONDS_BETWEEN_WARNINGS = 30.0


class Sender:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._clock = engine.clock
        self._transport = transport = engine.transport
        self._callbacks = engine.state.callbacks
        self._last_retry = self._next_warning = -inf
        #: What a caller's turn raised. The turn is half done, so the sender must not go on.
        self._callers_error: BaseException | None = None
        self._next_turn = self._next_yield = 0.0
        self._has_shipped = self._has_run = False
        config = engine.config
        # How long a caller runs after giving up the GIL, for each second that this took. Where
        # records can join batches, each such second makes them fuller.
        self._callers_share = 2.0 if config.batching else 0.5

        codec = get_codec(config.compression_type or "none", config.compression_level)
        is_native = cython.compiled and (not codec.id or codec.native is not None)
        self._loan = transport.loan if is_native and not config.avoid_slow_brokers else None
        if _has_gil() or greenlets.is_in_use():
            is_lent = self._loan is not None
            engine.after_send = self._help_after_send if is_lent else self._yield_to_sender
        if self._loan is not None:
            engine.state.await_answer = self._help_while_waiting
        elif transport.limits.routes_are_local:
            engine.state.await_answer = _spin

    def run(self) -> None:
        """Take turns until the producer has closed."""
        events: Sequence[Event] | None = ()
        while events is not None:
            events = self.run_once(events)

    def run_once(self, events: Sequence[Event]) -> Sequence[Event] | None:
        """Take one turn. Returns the transport's next events, or None when it must end."""
        if self._callers_error is not None:
            raise self._callers_error
        engine = self._engine
        for event in events:
            if type(event) is not Delivered:
                self._notice(event)
        idle_waiters = len(engine.idle_waiters)  # one that comes later has not seen a whole turn
        while engine.sender_calls:
            engine.sender_calls.popleft()()
        work = engine.take_work(events)
        if work is None:
            return None
        shipments, topics, due = work
        self._has_shipped, self._has_run = bool(shipments), True
        for topic in topics:
            self._transport.request_route(topic)
        if shipments:
            self._transport.submit(shipments)
        if not idle_waiters:
            return self._transport.poll(min(max(due - self._clock.now(), 0.0), _LONGEST_POLL))
        events = self._transport.poll(0)
        if not (events or shipments or topics) and due > self._clock.now():
            for _ in range(idle_waiters):
                engine.idle_waiters.pop(0).set()
        return events

    def _notice(self, event: Event) -> None:
        """Do what an event needs before the lock is taken: it may run selectors or log handlers."""
        if isinstance(event, Routed):
            self._engine.set_route(event)
        elif isinstance(event, RouteFailed):
            self._engine.fail_route(event)
        if isinstance(event, Retrying) or (
            isinstance(event, Failed | RouteFailed) and event.retriable
        ):
            self._warn_of_retry(event.reason)

    def _warn_of_retry(self, reason: str) -> None:
        """Log retries now and then, because by default they fail only after two minutes."""
        now = self._clock.now()
        if now - self._last_retry > _SECONDS_BETWEEN_WARNINGS:
            self._next_warning = now + 1  # a new topic or a new leader is no cause for alarm
        self._last_retry = now
        if now >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            log_aside(logging.WARNING, "still retrying: %s", reason)

    # The rest runs on callers' threads.

    def _help_after_send(self) -> None:
        # Waking a greenlet takes interpreted code, which a borrowed turn must not run.
        if not self._engine.lends_turns() or _has_greenlets():
            self._yield_to_sender()
            return
        now = self._clock.now()
        if now >= min(self._engine.batches_due(), self._next_turn):
            self._next_turn = now + _LEAST_GAP
            self._borrow_turn(0)
        if self._callbacks.pending and now >= self._next_yield and not self._callbacks.is_caller():
            self._give_way(now)

    def _help_while_waiting(self, completion: Completion, timeout: float) -> None:
        left = 0 if _has_greenlets() else min(timeout, _LONGEST_LOAN)
        end = self._clock.now() + left
        while left > 0 and self._borrow_turn(left) and not completion.done:
            left = end - self._clock.now()

    def _borrow_turn(self, seconds: float) -> bool:
        """Wait up to `seconds` for answers, and take a turn. Returns whether it was taken."""
        engine, loan = self._engine, self._loan
        assert loan is not None
        if not engine.lends_turns() or engine.lock.held() or not has_stack_room():
            return False
        if not loan.borrow():
            return False
        try:
            if seconds and not loan.await_answers(seconds):
                return False
            return engine.deliver_and_ship(loan, seconds > 0)
        except BaseException as error:
            self._callers_error = error
            loan.recall()
            if not isinstance(error, Exception):
                raise
            return False  # the record was accepted, and its delivery will show the failure
        finally:
            loan.give_back()

    def _yield_to_sender(self) -> None:
        """Let the sender have the GIL, if it has work and has not run since the last look."""
        if greenlets.is_cooperative():
            greenlets.keep_hub_running(self._has_work)
        now = self._clock.now()
        if now < self._next_yield:
            return
        if self._has_run:
            self._next_yield = now + _LEAST_GAP
        elif self._has_shipped or now >= self._engine.batches_due():
            self._give_way(now)
        self._has_run = False

    def _has_work(self) -> bool:
        return self._engine.holds_memory() or self._callbacks.pending > 0

    def _give_way(self, began: float) -> None:
        """Sleep for a moment. The longer that takes, as beside a busy thread, the rarer it is."""
        if self._engine.batches_due() < self._engine.sender_due:
            self._engine.wake_sender()  # first, because Ctrl-C can end the send in the sleep
        threads.sleep(TIME_TO_WAKE)
        now = self._clock.now()
        self._next_yield = now + max(self._callers_share * (now - began), _LEAST_GAP)


def _has_greenlets() -> bool:
    return "gevent" in _modules and greenlets.is_in_use()  # the call is interpreted, and so slow


def _has_gil() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()


def _spin(completion: Completion, timeout: float) -> None:
    """Stay awake for a local append, which is often quicker than sleeping and being woken."""
    if _has_greenlets():
        return
    lock, waker = completion.state.lock, Waker()
    lock.acquire()
    try:
        if completion.done or timeout <= 0:
            return
        completion.add_wake(waker.wake)
    finally:
        lock.release()
    if not waker.spin():
        with lock:
            completion.remove_wake(waker.wake)
