"""The thread that runs users' callbacks, one at a time, so that a slow one never holds up I/O."""

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from .waiting import Flag

Call = tuple[Callable[[Any], object], Any]

_log = logging.getLogger("forebay")


def run_callback(callback: Callable[[Any], object], argument: Any) -> None:
    try:
        callback(argument)
    except Exception:
        _log.exception("a delivery's callback raised")


class CallbackThread:
    """Its methods are called under the producer's lock."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Sequence[Call] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._ended: Flag | None = None

    def start(self) -> None:
        """Most programs never need it, so it waits for the first callback."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="forebay-callbacks", daemon=True)
            thread.start()
            self._thread = thread

    def put(self, calls: Sequence[Call]) -> None:
        self._calls.put(calls)

    def mark(self) -> Flag:
        """A flag that is set once what was put so far has run."""
        if self._ended is not None and not self._is_current():
            return self._ended
        reached = Flag()
        if self._thread is None or self._is_current():  # a callback cannot wait for itself
            reached.set()
        else:
            self.put([(Flag.set, reached)])
        return reached

    def stop(self) -> None:
        """End the thread once it has run what was put."""
        self._ended = self.mark()
        self._calls.put(None)

    def _is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _run(self) -> None:
        while (calls := self._calls.get()) is not None:
            for callback, argument in calls:
                try:
                    callback(argument)
                except BaseException:  # not even sys.exit() may silence the other callbacks
                    _log.exception("a delivery's callback raised")
            calls = callback = argument = None  # type: ignore[assignment]  # keep nothing alive
