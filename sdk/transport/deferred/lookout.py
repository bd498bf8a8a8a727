"""Look for what other writers have left undone: journals, delayed messages and half messages."""

import logging

from storage_local import Store, StoreError

from ...runtime.aside import log_aside
from .chore import Chore
from .delays import Delays
from .halves import Halves

_SECONDS_BETWEEN_LOOKS = 2.0


class Lookout:
    def __init__(self, store: Store, delays: Delays, halves: Halves) -> None:
        self._store = store
        self._delays = delays
        self._halves = halves
        #: Why a dead writer's journal could not be finished at the last look.
        self.trouble: StoreError | None = None
        # A thread of its own, because each look would cost a busy sender several waits for the GIL.
        self.chore = Chore("forebay-lookout", "look for dead writers", self.look, last_run=False)

    def look(self) -> float:
        """Return the seconds until the next look."""
        try:
            if count := self._store.finish_journals():
                log_aside(logging.INFO, "stored %d records from a dead writer's journal", count)
            self.trouble = None
        except StoreError as error:
            if str(error) != str(self.trouble):
                log_aside(logging.WARNING, "cannot finish a dead writer's journal yet: %s", error)
            self.trouble = error
        self._delays.look_for_work()
        self._halves.look_for_work()
        return _SECONDS_BETWEEN_LOOKS

    def obstacle(self) -> StoreError | None:
        """Why new records must wait, if a dead writer's older ones may yet go first."""
        if self.trouble is not None and self.trouble.retriable:
            self.look()
        trouble = self.trouble
        return trouble if trouble is not None and trouble.retriable else None
