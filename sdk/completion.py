"""What became of a batch. All its deliveries share one Completion, so a record costs no lock.

Everything here changes under the producer's lock. Once `done`, it may be read without.
"""

from collections.abc import Callable

from .errors import DeliveryError, UndeliveredError
from .receipt import Ack, Receipt
from .routing.queue import Queue
from .runtime.callbacks import Call, CallbackThread
from .runtime.mutex import Mutex
from .runtime.waiting import Wait, Wake, until


class Reporter:
    """What the completions of one producer share."""

    def __init__(self) -> None:
        self.lock = Mutex()
        self.callbacks = CallbackThread()
        #: Failed records whose deliveries nobody has looked at, by cause.
        self.unseen: dict[str, int] = {}
        #: True in a forked child, where nothing inherited will ever complete.
        self.inherited = False
        #: Set if a record is stored in less time than a thread takes to sleep and wake.
        self.answers_at_once = False
        #: Whoever waits for one record is likely to send the next at once.
        self.caller_waited = False
        #: Busy threads make the sender wait for the GIL, so it keeps it through this light drain.
        self.gil_is_scarce = False
        #: A target for tests replaces `until` with this, to run its own clock while a caller waits.
        self.pass_time: Callable[[Callable[[], object], Wake, float], Wait[bool]] | None = None

    def until(self, condition: Callable[[], object], wake: Wake, deadline: float) -> Wait[bool]:
        """Wait for something that takes time on the producer's clock."""
        if self.pass_time is None:
            return until(condition, deadline)
        return self.pass_time(condition, wake, deadline)

    def take_unseen(self) -> UndeliveredError | None:
        causes = {cause: count for cause, count in self.unseen.items() if count}
        self.unseen = {}
        return UndeliveredError(causes) if causes else None


class Completion:
    def __init__(self, reporter: Reporter, topic: str) -> None:
        self.reporter = reporter
        self.topic = topic
        self.done = False
        self.error: DeliveryError | None = None
        self._queue: Queue | None = None
        self._ack: Ack | int | None = None
        self._first_index = 0
        self._seen = 0
        self._counted_in: dict[str, int] | None = None
        self._wakes: list[Wake] | None = None
        self._calls: list[Call] | None = None

    def succeed(self, queue: Queue, ack: Ack | int, first_index: int) -> None:
        self._queue = queue
        self._ack = ack
        self._first_index = first_index
        self._announce()

    def fail(self, error: DeliveryError, record_count: int) -> None:
        self.error = error
        if record_count > self._seen:
            cause = str(error)
            self._counted_in = unseen = self.reporter.unseen
            unseen[cause] = unseen.get(cause, 0) + record_count - self._seen
        self._announce()

    def receipt(self, index: int, timestamp_ms: int) -> Receipt:
        assert self._ack is not None and self._queue is not None
        index += self._first_index
        if isinstance(self._ack, int):
            return Receipt(self.topic, self._queue.id, self._ack + index, timestamp_ms)
        return self._ack.receipt(self.topic, self._queue, index, timestamp_ms)

    def mark_one_seen(self) -> None:
        """Somebody has learnt, or will be told, what became of one more of the records."""
        self._seen += 1
        if self._counted_in is not None:
            self._counted_in[str(self.error)] -= 1

    def add_wake(self, wake: Wake) -> None:
        if self._wakes is None:
            self._wakes = []
        self._wakes.append(wake)

    def remove_wake(self, wake: Wake) -> None:
        if self._wakes is not None:
            self._wakes.remove(wake)

    def add_call(self, call: Call) -> None:
        if self._calls is None:
            self.reporter.callbacks.start()
            self._calls = []
        self._calls.append(call)

    def hand_over(self, heir: "Completion") -> None:
        """Whoever waits for this one now waits for `heir`."""
        heir._seen += self._seen
        for wake in self._wakes or ():
            heir.add_wake(wake)
        for call in self._calls or ():
            heir.add_call(call)
        self._wakes = self._calls = None

    def _announce(self) -> None:
        self.done = True
        if self._calls is not None:
            self.reporter.callbacks.put(self._calls)
            self._calls = None
        if self._wakes is not None:
            wakes, self._wakes = self._wakes, None
            for wake in wakes:
                wake()
