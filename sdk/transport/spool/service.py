"""The forwarder, which sends every topic of a store to a cluster, and the thread that runs it."""

import fcntl
import math
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress

from storage_local import DiskError, StoreError, Topic, UnknownTopicError, open_store
from storage_local.errors import disk_error
from storage_local.forwarding import fingerprint, is_forwarded
from storage_local.io import threads

from ...config.producer import Config
from ..kafka.failure import Failure, quoted
from .binding import Binding, WrongClusterError
from .directory import SpoolDirectory
from .fence import Fence
from .log import ForwarderState, Progress
from .refusals import Refusals
from .topic import TopicForwarder
from .upstream import Route, Sender, Upstream

_RETRY_LOCK_AFTER = 0.2
_REPORT_AFTER = 3.0  # most errors, such as a change of leader, end sooner
_REPEAT_AFTER = 60.0
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 0.05
_RETRY_TOPIC_AFTER = 0.5
_SYNC_EVERY = 1.0  # power loss can make us send this many seconds of records twice
_TRIM_EVERY = 2.0
#: A full spool has about this many segments. It is trimmed each time one's worth is forwarded.
SEGMENTS_PER_SPOOL = 16


def add_up(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


class TopicDeletedError(StoreError):
    """The sender has batches of a topic that is no longer in the store."""

    retriable = True


class Forwarder:
    """Forwards every topic of a store, one step at a time. The caller holds the forwarder's lock.

    A step visits only the topics to which something has happened, so idle ones cost nothing.
    """

    def __init__(
        self,
        directory: SpoolDirectory,
        upstream: Upstream,
        config: Config,
        report: Callable[[str], None],
        keep_partitions: bool = False,
        check_fence: Callable[[], None] = lambda: None,
    ) -> None:
        self._directory = directory
        self._check_fence = check_fence
        self._always_syncs = config.store.fsync
        self._keep_partitions = keep_partitions
        self._max_bytes = directory.max_bytes()
        self._binding = Binding(directory, upstream) if directory.cluster_id is None else None
        self._needs_cluster_id = self._binding is not None and self._binding.cluster_id is None
        self._watch = directory.store.log.watch()
        self.sender = upstream.new_sender(directory, self._routed, self._save_positions)
        refusals = Refusals(directory.store.path)
        self._state = ForwarderState(
            directory,
            refusals,
            self.sender,
            upstream.name,
            report,
            self._save_positions,
            check_fence,
            config.buffer_memory,
        )
        self._cluster_id: str | None = None
        self._topics: dict[str, TopicForwarder] = {}
        self._timers: dict[str, float] = {}
        self._needing_memory: dict[str, None] = {}
        self._unsynced: dict[Progress, None] = {}
        self._pause = _SHORTEST_PAUSE
        self._check_store_at = self._trim_at = self._sync_at = 0.0

    @property
    def errors(self) -> list[Failure]:
        return list(self._state.errors.values())

    @property
    def stored_records(self) -> int:
        return self._state.stored_records

    def step(self) -> None:
        """Read, send and wait once. After a StoreError, close this forwarder and start another."""
        now, state = time.monotonic(), self._state
        if now >= self._check_store_at:
            self._check_store(now)
        ready, state.ready = state.ready, {}
        while self._needing_memory and state.free_memory > 0:
            self._advance(next(iter(self._needing_memory)), now)
        for name in ready:
            self._advance(name, now)
        if self._needs_cluster_id and self.sender.cluster_id is None:
            self.sender.refresh()
        self._check_fence()  # after reading, so that no other store's records can leave
        self.sender.poll(self._check_store_at - time.monotonic(), lambda: state.ready)
        self._check_cluster()
        self._save_positions()
        self._trim(now)

    def finish(self) -> None:
        """Make the positions survive power loss, and delete what has been forwarded."""
        self._sync_at = 0.0
        self._save_positions()
        self._trim(math.inf)

    def _routed(self, topic: str, route: Route | Failure, returned: object | None) -> None:
        self._check_cluster()
        if forwarder := self._topics.get(topic):
            if returned is not None:
                forwarder.rewind()
            forwarder.routed(route)

    def _save_positions(self) -> None:
        """Save the positions that have changed."""
        self._check_fence()
        changed, self._state.unsaved = self._state.unsaved, {}
        self._unsynced |= changed
        now = time.monotonic()
        must_sync = bool(self._unsynced) and (self._always_syncs or now >= self._sync_at)
        # The logs' positions go first: they name the range that the other positions are for.
        for is_log in (True, False):
            group = [each for each in changed if each.is_for_a_log is is_log]
            if group:
                self._directory.save([(each.slot, each.to_save()) for each in group])
        if must_sync:
            self._directory.sync({each.slot[0] for each in self._unsynced})
            self._unsynced, self._sync_at = {}, now + _SYNC_EVERY

    def _check_store(self, now: float) -> None:
        changed = self._watch.poll()
        self._pause = _SHORTEST_PAUSE if changed else min(2 * self._pause, _LONGEST_PAUSE)
        self._check_store_at = now + self._pause
        for name in changed:
            self._state.ready[name] = None
            if name in self._topics:
                self._topics[name].is_stale = True
        for name in [name for name, due in self._timers.items() if due <= now]:
            self._state.ready[name] = None

    def _advance(self, name: str, now: float) -> None:
        self._needing_memory.pop(name, None)
        self._timers.pop(name, None)
        try:
            forwarder = self._topics.get(name)
            if forwarder is None or forwarder.is_stale:
                forwarder = self._reopen(name, forwarder)
            due = forwarder.advance(now) if forwarder else math.inf
            self._state.errors.pop(name, None)
        except TopicDeletedError:
            raise
        except StoreError as error:  # one topic's error holds up no other
            self._state.errors[name] = Failure(str(error), error.retriable, cause=error)
            self._timers[name] = now + _RETRY_TOPIC_AFTER
            return
        if due < math.inf:
            self._timers[name] = due
        if forwarder and forwarder.needs_memory:
            self._needing_memory[name] = None

    def _reopen(self, name: str, old: TopicForwarder | None) -> TopicForwarder | None:
        """Return the forwarder for the topic that the store now has under this name."""
        topic: Topic | None = None
        with suppress(UnknownTopicError):
            topic = self._directory.store.topic(name)
        if old is not None:
            if topic is not None and topic.id == old.topic.id:
                return old
            if old.is_busy:
                raise TopicDeletedError(f"topic {name!r} was deleted while it was being forwarded")
            self._topics.pop(name).close()
        if topic is None or not is_forwarded(topic):
            return None
        is_spool = self._max_bytes is not None
        self._topics[name] = TopicForwarder(topic, self._state, is_spool, self._keep_partitions)
        self._state.untrimmed.setdefault(name, 0)  # an earlier forwarder may have left some
        return self._topics[name]

    def _check_cluster(self) -> None:
        """Raise WrongClusterError before any batch can leave for a cluster that it is not for."""
        found = self.sender.cluster_id
        if found is None or found == self._cluster_id:
            return
        if self._binding is not None:
            self._confirm(self._binding, found)
        elif found != self._directory.cluster_id:
            raise WrongClusterError(f"the cluster has been replaced by {quoted(found)}")
        self._cluster_id, self._state.cluster = found, fingerprint(found)

    def _confirm(self, binding: Binding, cluster_id: str) -> None:
        self._needs_cluster_id = True
        with suppress(DiskError):  # forwarding is what frees a full disk; each trim tries again
            binding.confirm(cluster_id)
            self._needs_cluster_id = False

    def _trim(self, now: float) -> None:
        untrimmed = self._state.untrimmed
        if self._max_bytes is None:
            return
        if now < self._trim_at and sum(untrimmed.values()) < self._max_bytes / SEGMENTS_PER_SPOOL:
            return
        self._trim_at, self._state.untrimmed = now + _TRIM_EVERY, {}
        if topics := [self._topics[name].topic for name in untrimmed if name in self._topics]:
            self._directory.trim(topics)
        if self._binding and self._needs_cluster_id and self._cluster_id is not None:
            self._confirm(self._binding, self._cluster_id)


class ForwardingService:
    """A thread that forwards a store whenever no other process does. It ends if the store goes.

    It calls `on_turn` often, whether or not it is the one that forwards.
    """

    def __init__(
        self,
        directory: SpoolDirectory,
        fence: Fence,
        upstream: Upstream,
        config: Config,
        report: Callable[[str], None],
        keep_partitions: bool = False,
        on_turn: Callable[[], None] = lambda: None,
    ) -> None:
        #: Why partitions are stuck, as far as this process knows.
        self.troubles: list[Failure] = []
        #: The records that the cluster has acknowledged to us, and those it may have twice.
        self.stored_records = self.possible_duplicates = 0
        self._path, self._cluster_id = directory.store.path, directory.cluster_id
        self._upstream, self._config, self._keep_partitions = upstream, config, keep_partitions
        self._fence, self._report, self._on_turn = fence, report, on_turn
        self._forwarder: Forwarder | None = None
        #: The metrics of earlier forwarders' connections, and the latest one's sender.
        self._connections: tuple[dict[str, float], Sender | None] = {}, None
        self._failing_since = math.inf
        self._reported: dict[str, float] = {}
        self._stopping = threads.Event()
        try:
            self._lock = os.open(directory.lock_path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise disk_error(error) from error
        self._thread = threads.Thread("forebay-forwarder", self._run)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._lock < 0

    @property
    def has_forwarded(self) -> bool:
        """Whether this process has ever had the forwarder's lock."""
        return self._forwarder is not None

    def connection_metrics(self) -> dict[str, float]:
        """Count the connections of this process's forwarders, past and present."""
        past, sender = self._connections
        return add_up(past, sender.connection_metrics()) if sender else past

    def stop(self, timeout: float | None = None) -> None:
        """Stop without waiting for batches in flight. The next forwarder sends them again."""
        self._stopping.set()
        if forwarder := self._forwarder:
            forwarder.sender.wake()
        self._thread.join(timeout)

    def abandon(self) -> None:
        """Close the descriptors in a forked child. Unlocking would free the parent's lock too."""
        if self._forwarder:
            self._forwarder.sender.close()
        self._close_lock()

    def _close_lock(self) -> None:
        descriptor, self._lock = self._lock, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _run(self) -> None:
        try:
            while self._fence.is_intact() and not self._stopping.is_set():
                pause = _RETRY_LOCK_AFTER
                try:
                    self._on_turn()
                    if self._try_lock():
                        self._forward()
                except Exception as error:  # everything is on disk, so starting afresh is safe
                    if not self._fence.is_intact():
                        break
                    reason = str(error) if isinstance(error, StoreError | OSError) else repr(error)
                    is_transient = getattr(error, "retriable", False)
                    # Report it at once, because the next attempt resets the delay.
                    failure = Failure(reason, is_transient, cause=error)
                    self._set_errors([failure], report_after=0)
                    pause *= 1 if is_transient else 5
                self._stopping.wait(pause)
            if not self._fence.was_intact:
                self._report(f"forwarding has stopped: {self._fence.reason}")
                self._on_turn()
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
            self._fence.guard(store)
            directory = SpoolDirectory(store, self._cluster_id)
            self._forwarder = forwarder = Forwarder(
                directory,
                self._upstream,
                self._config,
                self._report,
                self._keep_partitions,
                self._fence.check,
            )
            self._connections = self.connection_metrics(), forwarder.sender
            stored, duplicates = self.stored_records, self.possible_duplicates
            with closing(forwarder.sender):
                while not self._stopping.is_set():
                    forwarder.step()
                    self.stored_records = stored + forwarder.stored_records
                    self.possible_duplicates = duplicates + forwarder.sender.possible_duplicates
                    self._set_errors(forwarder.errors, _REPORT_AFTER)
                    self._on_turn()
                forwarder.finish()

    def _set_errors(self, errors: list[Failure], report_after: float) -> None:
        self.troubles = errors
        if not errors:
            self._failing_since = math.inf
            return
        now = time.monotonic()
        self._failing_since = min(self._failing_since, now)
        self._reported = {why: at for why, at in self._reported.items() if now - at < _REPEAT_AFTER}
        if now - self._failing_since >= report_after:
            for reason in {error.reason for error in errors} - self._reported.keys():
                self._reported[reason] = now
                self._report(f"forwarding is held up, and will go on trying: {reason}")
