"""Tell waiting fetches that their topics have changed.

Writers name the topics that they change in a ring in the lock file, which costs the same to read
for any number of partitions. Using the ring takes a write, so in a read-only store or a broker's
directory the sizes of files are compared instead. Nothing is looked at unless a fetch waits.
"""

import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

import anyio
from attrs import Factory, define

from storage_local import StoreError
from storage_local.log.core import Log
from storage_local.log.growth import GrowthWatch
from storage_local.log.lock import LOCK_FILE
from storage_local.log.watch import Watch

from .inotify import WriteSignal
from .view import StoreView

#: The time between two looks, while there is no signal or writers keep giving it.
_TICK = 0.004
#: A writer names its topic before it appends. This is about how long the append takes.
_APPEND_SECONDS = 0.001
#: The longest that the directory goes unchecked, in case it is replaced.
_ROUND_SECONDS = 0.5
#: Comparing sizes may take this share of a core. With many partitions it is done less often.
_SIZES_SHARE = 0.02
#: How long the writers' word that nothing has changed is taken. A user may edit files too.
_TRUST_SECONDS = 10.0
_MOST_TOPICS = 100_000


class Moment(NamedTuple):
    #: The clock of `Changes`.
    clock: int
    time: float


@define(eq=False)
class _Waiter:
    partitions: Mapping[str, Collection[int]]
    since: int
    woken: anyio.Event = Factory(anyio.Event)


class Changes:
    """Keeps a clock that rises with each change, and the time of each topic's latest."""

    def __init__(self, view: StoreView) -> None:
        self._view = view
        self._lock = threading.Lock()  # guards the watches and the clock
        self._log: Log | None = None
        self._ring: Watch | None = None
        self._sizes: GrowthWatch | None = None
        self._clock = self._all_changed_at = self._woken_at = 0
        self._changed_at: dict[str, int] = {}
        self._waiters: set[_Waiter] = set()
        self._has_waiters = anyio.Event()
        self._is_running = True

    def now(self) -> Moment:
        """Catch up with the writers, and return the clocks. Any thread may call it."""
        with self._lock:
            try:
                if (log := self._view.log()) is not self._log:
                    self._log = log
                    self._ring = log.watch() if log and self._view.is_writable else None
                    self._sizes = GrowthWatch(log) if log and not self._ring else None
                    self._note_all()
                if self._ring and self._is_running and (names := self._ring.poll()):
                    self._note(names)
            except (StoreError, OSError) as error:
                self._view.report(error)
                self._log = self._ring = self._sizes = None
            return Moment(self._clock, time.monotonic())

    def is_unchanged(self, topic: str, then: Moment, now: Moment) -> bool:
        """Whether what was read of a topic just after `then` may be trusted `now`."""
        return (
            self._ring is not None
            and now.time < then.time + _TRUST_SECONDS
            and (then.clock == self._clock or not self._has_changed(topic, then.clock))
        )

    async def wait(self, partitions: Mapping[str, Collection[int]], since: int) -> None:
        """Wait until one of these partitions may have changed after the clock showed `since`."""
        waiter = _Waiter(partitions, since)
        self._waiters.add(waiter)
        self._has_waiters.set()
        try:
            if not self._is_due(waiter):
                await waiter.woken.wait()
        finally:
            self._waiters.discard(waiter)

    async def run(self) -> None:
        own_thread = anyio.CapacityLimiter(1)
        with closing(WriteSignal(os.path.join(self._view.root, LOCK_FILE))) as written:
            was_armed, looked_at = False, 0.0
            try:
                while True:
                    if not self._waiters:
                        self._has_waiters = anyio.Event()
                        await self._has_waiters.wait()
                    if is_armed := self._ring is not None and written.arm():
                        with anyio.move_on_after(_ROUND_SECONDS if was_armed else 0):
                            await written.wait()
                            next_tick = looked_at + _TICK - time.monotonic()
                            await anyio.sleep(max(_APPEND_SECONDS, next_tick))
                        written.clear()
                    was_armed, looked_at = is_armed, time.monotonic()
                    await anyio.to_thread.run_sync(
                        self.now if is_armed else self._poll,
                        abandon_on_cancel=True,
                        limiter=own_thread,
                    )
                    self._woken_at = self._clock
                    for waiter in filter(self._is_due, self._waiters):
                        waiter.woken.set()
            finally:
                with self._lock:  # after this, no thread writes to the lock file
                    self._is_running = False

    def _poll(self) -> None:
        """Look every few milliseconds, until something has changed or a round is over."""
        pause, until = _TICK, time.monotonic() + _ROUND_SECONDS
        while self._is_running and self._clock == self._woken_at and time.monotonic() < until:
            time.sleep(pause)
            if self.now().clock == self._woken_at and self._sizes:
                pause = self._compare_sizes(self._sizes)

    def _compare_sizes(self, sizes: GrowthWatch) -> float:
        began = time.thread_time()
        wanted = [waiter.partitions for waiter in self._waiters.copy()]
        places = {(name, n) for each in wanted for name in each for n in each[name]}
        try:
            grown = sizes.poll(places)
        except (StoreError, OSError) as error:
            self._view.report(error)
            return _ROUND_SECONDS
        if grown:
            with self._lock:
                self._note(grown)
        return max(_TICK, (time.thread_time() - began) / _SIZES_SHARE)

    def _note(self, names: Iterable[str]) -> None:
        self._changed_at.update(dict.fromkeys(names, self._clock + 1))
        self._clock += 1
        if len(self._changed_at) > _MOST_TOPICS:
            self._note_all()

    def _note_all(self) -> None:
        self._all_changed_at = self._clock + 1
        self._changed_at = {}
        self._clock += 1

    def _has_changed(self, topic: str, since: int) -> bool:
        return max(self._changed_at.get(topic, 0), self._all_changed_at) > since

    def _is_due(self, waiter: _Waiter) -> bool:
        return any(self._has_changed(name, waiter.since) for name in waiter.partitions)
