"""Run a wait (see waiting.py) on asyncio or trio. No thread ever waits for the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from .waiting import T, Wait, Wake


class _Doorbell:
    """Other threads' way into one event loop. A thousand waiters on a batch cost it one ring."""

    def __init__(self) -> None:
        self._sleepers: deque[_Sleeper] = deque()
        self._rung = False
        self._call_soon = _threadsafe_call_soon()

    def ring(self, sleeper: "_Sleeper") -> None:
        self._sleepers.append(sleeper)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the loop has ended, and the sleeper with it
                self._call_soon(self._answer)

    def _answer(self) -> None:
        self._rung = False  # first, or a sleeper added during the loop below could be missed
        while self._sleepers:
            self._sleepers.popleft().woken.set()


class _Sleeper:
    def __init__(self) -> None:
        self.woken = anyio.Event()
        try:
            self._doorbell = _doorbells.get()
        except LookupError:
            self._doorbell = _Doorbell()
            _doorbells.set(self._doorbell)

    def wake(self) -> None:
        self._doorbell.ring(self)

    async def sleep(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self.woken.wait()
            self.woken = anyio.Event()


_doorbells: RunVar[_Doorbell] = RunVar("forebay doorbell")
_waits_of_calls: dict[object, dict[Hashable, tuple[asyncio.Task[None], list[Any]]]] = {}


async def wait_on(start: Callable[[Wake], Wait[T]]) -> T:
    """Cancelling this closes the wait."""
    sleeper = _Sleeper()
    with closing(start(sleeper.wake)) as wait:
        while True:
            try:
                seconds = next(wait)
            except StopIteration as end:
                result: T = end.value
                return result
            await sleeper.sleep(seconds)


def call_after(
    key: Hashable, start: Callable[[Wake], Wait[Any]], fn: Callable[[T], object], argument: T
) -> None:
    """Call `fn(argument)` on this asyncio loop after a wait. Calls with one `key` share a wait."""
    waits = _waits_of_calls.setdefault(fn, {})
    if key not in waits:
        arguments: list[T] = []
        waits[key] = asyncio.create_task(_wait_and_call(start, fn, arguments)), arguments
    waits[key][1].append(argument)


def cancel_calls(fn: Callable[[Any], object]) -> int:
    """Forget all that `call_after` was given for `fn`. Return how many calls were still due."""
    waits = _waits_of_calls.pop(fn, {})
    return sum(len(arguments) for task, arguments in waits.values() if task.cancel())


async def _wait_and_call(
    start: Callable[[Wake], Wait[Any]], fn: Callable[[T], object], arguments: list[T]
) -> None:
    await wait_on(start)
    for argument in arguments:
        fn(argument)


def _threadsafe_call_soon() -> Callable[[Callable[[], None]], object]:
    """Not anyio's `from_thread.run_sync`, which blocks until the loop has run the call."""
    with suppress(RuntimeError):
        if asyncio.current_task() is not None:
            return asyncio.get_running_loop().call_soon_threadsafe
    from trio.lowlevel import current_trio_token

    return current_trio_token().run_sync_soon
