"""A thread that does one job again and again, beside the sender."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

from storage_local import StoreError

_log = logging.getLogger("forebay")

_PAUSE_AFTER_TROUBLE = 1.0


class Chore:
    """`job` returns the seconds until it wants to run again. `last_run` comes after `stop`."""

    def __init__(
        self, name: str, purpose: str, job: Callable[[], float], last_run: bool = True
    ) -> None:
        self._last_run = last_run
        self._purpose = purpose
        self._job = job
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._nudge = threading.Event()
        self._deadline = inf
        self._trouble = ""
        self.started = False

    def start(self) -> None:
        if not self.started:
            with suppress(RuntimeError):  # the interpreter is ending; the next writer takes over
                self._thread.start()
                self.started = True

    def hurry(self) -> None:
        self._nudge.set()

    def has_time(self) -> bool:
        """A long job asks this between its steps."""
        return monotonic() < self._deadline

    def stop(self, patience: float) -> None:
        self._deadline = monotonic() + patience
        self._nudge.set()

    def join(self, grace: float = 0.0) -> None:
        """`grace` is for the step that is under way when the patience ends."""
        if self.started:
            self._thread.join(max(0.0, self._deadline + grace - monotonic()))

    def _run(self) -> None:
        while self._deadline == inf:
            self._nudge.wait(self._try())
            self._nudge.clear()
        if self._last_run:
            self._try()

    def _try(self) -> float:
        try:
            pause = self._job()
        except Exception as error:
            if str(error) != self._trouble and self.has_time():
                surprise = not isinstance(error, StoreError | OSError)
                _log.warning("cannot %s yet: %s", self._purpose, error, exc_info=surprise)
            self._trouble = str(error)
            return _PAUSE_AFTER_TROUBLE
        self._trouble = ""
        return pause
