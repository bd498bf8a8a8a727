"""One producer's parts, and its life: flush, close, failure and fork."""

import logging
from time import monotonic

from ..accumulator.accumulator import Accumulator
from ..accumulator.dispatcher import Dispatcher
from ..accumulator.expiry import Expiry
from ..accumulator.parking import Parking
from ..config.producer import Config
from ..delivery import Delivery
from ..errors import ProducerClosedError, ProducerError, WaitTimeoutError
from ..routing.table import RouteTable
from ..runtime.mutex import Mutex
from ..runtime.waiting import Wait, Wake, deadline_after
from ..transport.base import Transport
from . import process
from .gate import Gate
from .sender import Sender

_log = logging.getLogger("forebay")

# How long close() gives the sender to let go of the target, if the caller's timeout is shorter.
_GRACE_WHEN_DRAINED = 1.0
_GRACE_WHEN_STALLED = 0.05
_LONGEST_GRACE = 30.0


class Engine:
    def __init__(self, transport: Transport, config: Config) -> None:
        self.transport = transport
        self.config = config
        self.clock = transport.clock
        self.accumulator = accumulator = Accumulator(config, transport.limits, transport.journal)
        self.reporter = accumulator.reporter
        self.lock = self.reporter.lock
        self.parking = Parking(accumulator)
        self.dispatcher = Dispatcher(accumulator, config)
        self.routes = RouteTable(self.dispatcher.backoff)
        self.expiry = Expiry(
            accumulator, self.dispatcher, self.parking, self.routes, config.delivery_timeout
        )
        self.gate = Gate(accumulator, self.parking, config, self.clock, transport.wake)
        self.sender = Sender(self)
        self._failure: BaseException | None = None
        #: Nobody is waiting in close(), so the sender must report what was lost.
        self._unattended = False
        self.was_open_at_fork = False
        transport.attach(self)
        process.register(self)
        self.sender.start()

    def check_accepting(self) -> None:
        if self._failure is not None:
            raise ProducerError(f"the sender has died: {self._failure!r}") from self._failure
        if not self.gate.accepting:
            raise ProducerClosedError("the producer is closed")

    def flush(self, wake: Wake, timeout: float | None) -> Wait[None]:
        deadline = deadline_after(timeout)
        if self.reporter.inherited:
            return
        if not (yield from self.drain(wake, deadline)):
            raise WaitTimeoutError(
                f"flush() timed out after {timeout} s, with {self._pending_records()} records "
                "still on their way"
            )
        if not (yield from self._catch_up_on_callbacks(wake, deadline)):
            raise WaitTimeoutError(f"flush() timed out after {timeout} s, waiting for callbacks")
        self._raise_unseen()

    def wait_forwarded(self, wake: Wake, timeout: float | None) -> Wait[None]:
        deadline = deadline_after(timeout)
        yield from self.flush(wake, timeout)
        yield from self.transport.await_forwarding(deadline)

    def close(self, wake: Wake, timeout: float | None, cancellable: bool = False) -> Wait[None]:
        """However this ends, even by an interrupt, the producer is closed with nothing pending.

        But if it is `cancellable` and is given up, the sender goes on delivering alone.
        """
        deadline = deadline_after(timeout)
        if self.reporter.inherited:
            self.was_open_at_fork = False
            return
        if self.lock.held():  # a signal handler or a finalizer
            self.close_unattended()
            return
        self.gate.accepting = False
        drained = left_to_sender = False
        try:
            with self.lock:
                self.wind_down()
            drained = yield from self.drain(wake, deadline)
        except GeneratorExit:
            if cancellable:
                self._unattended = left_to_sender = True
            raise
        finally:
            if not (drained or left_to_sender):
                self.abort("the producer was closed first")
        now = monotonic()
        if drained:
            deadline = max(deadline, now + _GRACE_WHEN_DRAINED)
        else:
            deadline = now + _GRACE_WHEN_STALLED
        yield from self._catch_up_on_callbacks(wake, deadline)
        stalled = any(lane.in_flight for lane in list(self.accumulator.active))
        grace = _GRACE_WHEN_STALLED if stalled else _LONGEST_GRACE
        yield from self.sender.stopped.wait(wake, min(deadline, monotonic() + grace))
        process.unregister(self)
        self._raise_unseen()

    def close_unattended(self) -> None:
        """Let the sender drain and close. This takes no lock, so a finalizer may call it."""
        if self.gate.accepting:
            self._unattended = True
            self.gate.accepting = False
            self.gate.wake_sender()

    def settle(self, wake: Wake, timeout: float | None = None) -> Wait[bool]:
        """Wait until nothing more can happen before the clock moves or the target answers."""
        deadline = deadline_after(timeout)
        quiet = yield from self.sender.when_quiet().wait(wake, deadline)
        return quiet and (yield from self._catch_up_on_callbacks(wake, deadline))

    def metrics(self) -> dict[str, float]:
        with self.lock:
            figures = self.accumulator.tally.report(self.accumulator.budget)
        return figures | self.transport.metrics()

    def wind_down(self) -> bool:
        """Under the lock, once the gate is shut: hurry everything. Return whether any is left."""
        for claim in self.accumulator.budget.line:
            claim.wake()
        self.routes.wake_all()
        return self.accumulator.flush() | self.parking.flush()

    def abort(self, reason: str, cause: BaseException | None = None) -> None:
        with self.lock:
            self.expiry.abort(reason, cause, journaled=self.transport.journal is not None)
            self.wind_down()
        self.gate.wake_sender()

    def fail(self, error: BaseException) -> None:
        """The sender has died."""
        self._failure = error
        self.gate.accepting = False
        traceback = error.__traceback__
        self.abort(f"the sender has died: {error!r}", error)
        _log.error("the sender has died", exc_info=error.with_traceback(traceback))

    def sender_ended(self) -> None:
        with self.lock:
            self.reporter.callbacks.stop()
            self.gate.assistant.forget_batches()
            lost = self.reporter.take_unseen() if self._unattended else None
        if self._unattended:
            process.report_loss(lost)
            process.unregister(self)

    def abandon(self) -> None:
        """In a forked child: what was pending is the parent's, and the threads are gone."""
        self.was_open_at_fork = self.gate.accepting
        self.reporter.inherited = True
        self.lock = Mutex()  # one of them may have held it, and metrics() still takes it
        self.gate.accepting = False
        self.transport.abandon()

    def drain(self, wake: Wake, deadline: float) -> Wait[bool]:
        """Hurry what was accepted so far, and wait until it is done."""
        with self.lock:
            self.accumulator.flush()
            self.parking.flush()
            pending: list[Delivery] = self.parking.pending() + self.accumulator.pending()
        self.gate.wake_sender()
        while pending:  # newest first, so that one wake-up usually serves for all
            delivery = pending.pop()
            if not delivery.done() and not (yield from delivery._wait(wake, deadline)):
                return False
        return True

    def _catch_up_on_callbacks(self, wake: Wake, deadline: float) -> Wait[bool]:
        with self.lock:  # the sender may be between finishing a batch and queueing its callbacks
            reached = self.reporter.callbacks.mark()
        return (yield from reached.wait(wake, deadline))

    def _pending_records(self) -> int:
        with self.lock:
            return self.accumulator.pending_records() + len(self.parking.pending())

    def _raise_unseen(self) -> None:
        with self.lock:
            undelivered = self.reporter.take_unseen()
        if undelivered is not None:
            raise undelivered
