"""A thread that forwards a store whenever no other process does."""

import fcntl
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing

from storage_local import StoreError, open_store
from storage_local.errors import disk_error

from ...config.producer import Config
from ...errors import InvalidValueError
from ..kafka.failure import Failure
from ..kafka.settings import Settings
from .directory import SpoolDirectory
from .forwarder import Forwarder

_TRY_AGAIN_AFTER = 0.2
_REPORT_AFTER = 3.0  # most trouble, such as a change of leader, is over sooner
_REPEAT_AFTER = 60.0


def check_forwardable(settings: Settings) -> None:
    if not settings.idempotent:
        raise InvalidValueError(
            "forwarding needs idempotence: leave acks, retries and enable_idempotence as they are"
        )


class ForwardingService:
    def __init__(
        self,
        directory: SpoolDirectory,
        settings: Settings,
        config: Config,
        report: Callable[[str], None],
        keep_partitions: bool = False,
    ) -> None:
        #: Why partitions are stuck, as far as this process knows.
        self.troubles: list[Failure] = []
        #: What Kafka has acknowledged to this process, and what it may have sent twice.
        self.stored_records = self.possible_duplicates = 0
        self._path, self._cluster_id = directory.store.path, directory.cluster_id
        self._settings, self._config, self._keep_partitions = settings, config, keep_partitions
        self._report = report
        self._forwarder: Forwarder | None = None
        self._troubled_since = math.inf
        self._reported: dict[str, float] = {}
        self._stopping = threading.Event()
        try:
            self._lock = os.open(directory.lock_path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise disk_error(error) from error
        self._thread = threading.Thread(target=self._run, name="forebay-forwarder", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._lock < 0

    @property
    def has_forwarded(self) -> bool:
        """False if another process has had the lock all along."""
        return self._forwarder is not None

    def stop(self, timeout: float | None = None) -> None:
        """Batches in flight are left unanswered. The next forwarder sends them as repeats."""
        self._stopping.set()
        if forwarder := self._forwarder:
            forwarder.sender.wake()
        self._thread.join(timeout)

    def abandon(self) -> None:
        """In a forked child. It shares the parent's lock, so unlocking would free that too."""
        if self._forwarder:
            self._forwarder.sender.close()
        self._close_lock()

    def _close_lock(self) -> None:
        descriptor, self._lock = self._lock, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                pause = _TRY_AGAIN_AFTER
                try:
                    if self._try_lock():
                        self._forward()
                except Exception as error:  # everything is on disk, so starting afresh is safe
                    known = isinstance(error, StoreError | OSError)
                    passing = getattr(error, "retriable", False)
                    # At once, because the next attempt starts with a step that has no trouble.
                    failure = Failure(str(error) if known else repr(error), passing, cause=error)
                    self._note([failure], patience=0)
                    pause *= 1 if passing else 5
                self._stopping.wait(pause)
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked child may have the descriptor too
            self._close_lock()

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _forward(self) -> None:
        with open_store(self._path, create=False) as store:
            directory = SpoolDirectory(store, self._cluster_id)
            self._forwarder = forwarder = Forwarder(
                directory, self._settings, self._config, self._report, self._keep_partitions
            )
            stored, doubled = self.stored_records, self.possible_duplicates
            with closing(forwarder.sender):
                while not self._stopping.is_set():
                    forwarder.step()
                    self.stored_records = stored + forwarder.stored_records
                    self.possible_duplicates = doubled + forwarder.sender.possible_duplicates
                    self._note(forwarder.troubles, _REPORT_AFTER)
                forwarder.finish()

    def _note(self, troubles: list[Failure], patience: float) -> None:
        self.troubles = troubles
        if not troubles:
            self._troubled_since = math.inf
            return
        now = time.monotonic()
        self._troubled_since = min(self._troubled_since, now)
        self._reported = {why: at for why, at in self._reported.items() if now - at < _REPEAT_AFTER}
        if now - self._troubled_since >= patience:
            for reason in {trouble.reason for trouble in troubles} - self._reported.keys():
                self._reported[reason] = now
                self._report(f"forwarding is held up, and will go on trying: {reason}")
