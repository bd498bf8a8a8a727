"""How a thread that keeps sending makes way for the sender.

A thread that is busy in Python lets the sender have the GIL only every 5 ms. So it compresses the
batches that the sender is behind on, which frees the GIL and uses a second core. Failing that, it
steps aside for each megabyte, and whenever the sender is overdue.
"""

from collections.abc import Callable
from math import inf
from time import monotonic, sleep

from ..accumulator.accumulator import Accumulator
from ..accumulator.batch import ProducerBatch
from ..config.producer import Config
from ..runtime.clock import Clock

_BYTES_BETWEEN_YIELDS = 1 << 20
_MOST_BATCHES = 128  # between yields; the objects of many more would set off the garbage collector
# Then the sender compresses the batch itself: a signal handler that waits for that very batch may
# have interrupted the thread that has it.
_LONGEST_LOAN = 0.1
_MOST_LEFT_FOR_SENDER = 3  # enough to keep it busy while it waits for the GIL
_OVERDUE = 0.0002
_STEP_ASIDE = 10e-6  # sleep(0) yields only by the kernel's timer slack, which can be turned off
_MOST_AHEAD = 2 << 20
_LONGEST_CATCH_UP = 0.1


class Assistant:
    def __init__(
        self,
        accumulator: Accumulator,
        config: Config,
        clock: Clock,
        wake_sender: Callable[[], None],
    ) -> None:
        self._accumulator = accumulator
        self._lock = accumulator.reporter.lock
        self._clock = clock
        self._wake_sender = wake_sender
        #: Set as the records' millisecond changes, which spares the others a look at the clock.
        self.ticked = False
        #: Since when, or from when, the sender has work to do.
        self.sender_wanted_at = inf
        self._yielded_at = -inf
        self._filled_since_drain = self._filled_since_yield = 0
        self._left_for_sender: list[ProducerBatch] = []
        self._most_ahead = inf
        may_block = config.when_full == "block" and config.max_block_ms >= 1000 * _LONGEST_CATCH_UP
        if may_block and not config.store.fsync:  # syncs are slow, and gain from large drains
            self._most_ahead = max(_MOST_AHEAD, 4 * accumulator.batch_size)

    def note_drain(self, sender_wanted_at: float) -> None:
        self.sender_wanted_at = sender_wanted_at
        self._filled_since_drain = 0

    def forget_batches(self) -> None:
        """They would keep the journal mapped and open."""
        self._left_for_sender.clear()

    def help(self, may_wait: bool) -> None:
        """Call when a batch has filled or `ticked` is set, on a thread that can spare a moment."""
        accumulator = self._accumulator
        self.ticked = lent = False
        self._lock.acquire()
        try:
            now = self._clock.now()
            batch, accumulator.just_filled = accumulator.just_filled, None
            if batch is not None:
                filled = max(batch.cost, _BYTES_BETWEEN_YIELDS // _MOST_BATCHES)
                self._filled_since_drain += filled
                self._filled_since_yield = min(
                    self._filled_since_yield + filled, self._filled_since_drain
                )
                lent = self._should_compress(batch)
                if lent:
                    batch.ready_at = now + _LONGEST_LOAN
        finally:
            self._lock.release()
        is_overdue = now >= max(self.sender_wanted_at, self._yielded_at) + _OVERDUE
        if lent or is_overdue or self._filled_since_yield >= _BYTES_BETWEEN_YIELDS:
            self._filled_since_yield = 0
            if lent and batch is not None:
                self._compress(batch)
            else:
                sleep(_STEP_ASIDE)
            self._yielded_at = self._clock.now()
        if may_wait and self._filled_since_drain >= self._most_ahead:
            self._let_sender_catch_up()

    def _let_sender_catch_up(self) -> None:
        """Or each hiccup of the disk would be paid for in memory. A real stall waits only once."""
        give_up_at = monotonic() + _LONGEST_CATCH_UP
        while self._filled_since_drain >= self._most_ahead:
            if monotonic() >= give_up_at:
                self._filled_since_drain = -self._accumulator.budget.limit
            sleep(_STEP_ASIDE)

    def _should_compress(self, batch: ProducerBatch) -> bool:
        if batch.codec is None or batch.attempts or batch.completion.done:
            return False
        left = self._left_for_sender
        while left and (left[0].compressed is not None or left[0].finished):
            del left[0]
        if len(left) < _MOST_LEFT_FOR_SENDER:
            left.append(batch)
            return False
        # Compressed copies are charged too, and must not crowd records out during an outage.
        budget = self._accumulator.budget
        return budget.available - batch.cost > budget.limit // 2

    def _compress(self, batch: ProducerBatch) -> None:
        try:
            batch.compress()
        except Exception:  # the record is accepted; the sender will meet this again and report it
            pass
        finally:
            with self._lock:
                if not batch.attempts:
                    batch.ready_at = -inf
                if batch.compressed is not None and not batch.completion.done:
                    size = len(batch.compressed)
                    self._accumulator.budget.spend(size)
                    batch.cost += size
            self._wake_sender()
