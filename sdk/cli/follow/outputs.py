"""Where a follower's records go, and how its position is saved with them.

To a cluster, the position is saved after the records are delivered: at least once.

To a store or a spool, the producer's batches are held back. A commit writes them to a sealed
journal, and then saves a position that names it. That one rename decides: before it, the lines will
be read again and no batch is stored; after it, every batch is stored once, whoever has to do it.
"""

import glob
import hashlib
import mmap
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, cast

from storage_local import StoreError, open_store
from storage_local.io.fs import FileSystem
from storage_local.io.letter_case import caseless_name
from storage_local.journal.recovery import finish_orphans
from storage_local.journal.sealed import SealedJournal
from storage_local.records.builder import view_of
from storage_local.records.header import set_mark
from storage_local.topics import SETTINGS

from ...accumulator.events import Delivered, Event, Shipment
from ...config.build import build_config
from ...errors import ProducerError, WaitTimeoutError
from ...producer import Producer
from ...record import Ack, Delay, Half, Message
from ...transport.base import Transport
from ...transport.targets import CLUSTER_SCHEMES, Target, parse_addresses, transport_opener
from ..output import warn
from .positions import Positions

_DIRECTORY = "follow"
_HASH_DIGITS = 16
# Large, because each of a commit's system calls must wait for the GIL while lines are being sent.
_COMMIT_BYTES = 16 << 20
_SHARE_OF_SPOOL = 16
_SECONDS_BEFORE_WARNING = 10.0


def is_direct(target: str, options: dict[str, Any]) -> bool:
    """Whether records go straight to a cluster, with no directory on the way."""
    return options.get("spool") is None and target.startswith(CLUSTER_SCHEMES)


def default_position_dir() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "forebay", _DIRECTORY)


def _check_still_there(positions: Positions, error: Exception) -> None:
    """Explain a failed commit, if the store or the position's directory has gone."""
    if not os.path.exists(positions.directory):
        raise ProducerError(
            f"the saved position in {positions.directory} was deleted while the follower ran; "
            "the next run starts as a first run does"
        ) from error


class ClusterOutput:
    def __init__(
        self,
        stack: ExitStack,
        target: str,
        topic: str,
        patterns: Sequence[str],
        options: dict[str, Any],
        position_dir: str,
    ) -> None:
        self.producer = stack.enter_context(Producer(target, **options))
        self.producer.check_topic(topic)
        self._commit_bytes = int(self.producer.metrics()["buffer-total-bytes"]) // 2
        root = os.path.realpath(os.path.expanduser(position_dir))
        os.makedirs(root, mode=0o700, exist_ok=True)
        #: A pattern for the directories of our own files. Logs may be beside them.
        self.own_directories = os.path.join(glob.escape(root), "[0-9a-f]" * _HASH_DIGITS)
        listed = target.partition("://")[2]
        addresses = sorted(f"{host}:{port}" for host, port in parse_addresses(listed))
        cluster = hashlib.sha256(",".join(addresses).encode()).hexdigest()[:_HASH_DIGITS]
        directory = os.path.join(root, cluster, caseless_name(topic))
        self.positions = Positions(directory, patterns, None, FileSystem(), sync=True)
        stack.callback(self.positions.close)

    def is_commit_due(self, bytes_read: int) -> bool:
        return bytes_read >= self._commit_bytes

    def commit(self, position: dict[str, Any]) -> None:
        try:
            self.producer.flush(_SECONDS_BEFORE_WARNING)
        except WaitTimeoutError:
            warn("the cluster has not taken the last lines yet; waiting")
            self.producer.flush()
        try:
            self.positions.save(position)
        except (StoreError, OSError) as error:
            _check_still_there(self.positions, error)
            raise

    def wait(self) -> None:
        """Do nothing, because `commit` has waited."""


class StoreOutput:
    def __init__(
        self,
        stack: ExitStack,
        target: str,
        topic: str,
        patterns: Sequence[str],
        options: dict[str, Any],
    ) -> None:
        options = options | {"journal": False}  # a record that is not committed must not survive
        config = build_config(options)
        spool = options.pop("spool", None)
        self._transport = _HeldBack(transport_opener(target, config)())
        self.producer = stack.enter_context(Producer(cast(Target, self._transport), **options))
        self.producer.check_topic(topic)
        self._spool_limit = None if spool is None else config.kafka.spool_max_bytes
        self._spool_room = 0.0
        self._commit_bytes = _COMMIT_BYTES
        if self._spool_limit is not None:
            self._commit_bytes = min(_COMMIT_BYTES, self._spool_limit // _SHARE_OF_SPOOL)
        sync = config.store.fsync
        self._log = log = stack.enter_context(open_store(spool or target, fsync=sync)).log
        given = {name: getattr(config.store, name) for name in ("num_partitions", *SETTINGS)}
        log.revive_topics({name: value for name, value in given.items() if value is not None})
        self.own_directories = glob.escape(root := log.site.root)
        directory = os.path.join(root, _DIRECTORY, caseless_name(topic))
        self.positions = Positions(directory, patterns, root, log.site.fs, sync)
        stack.callback(self.positions.close)
        finish_orphans(log)  # the last run's lines go first
        self._committer = stack.enter_context(ThreadPoolExecutor(1, "forebay-commit"))
        self._last_commit: Future[None] | None = None

    def is_commit_due(self, bytes_read: int) -> bool:
        return max(bytes_read, self._transport.held_bytes) >= self._commit_bytes

    def commit(self, position: dict[str, Any]) -> None:
        """Start a commit. The next lines are read while it is written."""
        self.producer.flush()
        self.wait()
        self._last_commit = self._committer.submit(self._write, self._transport.take(), position)

    def wait(self) -> None:
        """Wait for the last commit. If it failed, this raises, and so no other can follow it."""
        try:
            if self._last_commit is not None:
                self._last_commit.result()
        except (StoreError, OSError) as error:
            _check_still_there(self.positions, error)
            raise

    def _write(self, journal: SealedJournal, position: dict[str, Any]) -> None:
        if not journal.size:
            self.positions.save(position)
            return
        self._wait_for_room(journal.size)
        journal.write(self._log, self.positions.directory)
        self.positions.save(position, journal.name)
        journal.store(self._log, self.positions.directory)

    def _wait_for_room(self, size: int) -> None:
        """Wait while the spool is full. The lines are safe in their files meanwhile."""
        if (limit := self._spool_limit) is None:
            return
        warn_at = time.monotonic() + _SECONDS_BEFORE_WARNING
        while self._spool_room < size:
            metrics = self.producer.metrics()
            room = limit - metrics["spool-bytes"]
            if room >= size or not metrics["spool-backlog-records"]:
                self._spool_room = min(room, limit / _SHARE_OF_SPOOL)  # others may write too
                break
            if time.monotonic() > warn_at:
                warn(f"the spool has reached spool_max_bytes ({limit}); waiting")
                warn_at = float("inf")
            time.sleep(0.05)
        self._spool_room -= size


class _HeldBack(Transport):
    """A store or a spool whose batches are collected in a journal instead of being appended."""

    def __init__(self, inner: Transport) -> None:
        self.limits = inner.limits
        self._inner = inner
        self._id = int.from_bytes(os.urandom(8)) >> 1
        self._journal = SealedJournal(self._id, 0)
        # One is filled while the other is committed. Fresh memory would cost a fault for each page.
        self._buffers = [memoryview(mmap.mmap(-1, 2 * _COMMIT_BYTES)) for _ in range(2)]
        self._lock = threading.Lock()
        self._events: list[Event] = []

    @property
    def held_bytes(self) -> int:
        return self._journal.size

    def take(self) -> SealedJournal:
        """Return the batches submitted since the last call. They are valid until the next."""
        with self._lock:
            taken = self._journal
            self._journal = SealedJournal(self._id, taken.next_sequence)
            self._buffers.reverse()
        return taken

    def submit(self, shipments: Sequence[Shipment]) -> None:
        with self._lock:
            for topic, _, batches in shipments:
                for batch in batches:
                    data = self._copy(batch.seal(*self._journal.next_stamp()))
                    if batch.mark:
                        set_mark(data, batch.mark)
                    self._journal.add(topic, batch.log, data)
                self._events.append(Delivered(batches, Ack(None)))

    def _copy(self, batch: bytearray | memoryview) -> bytearray | memoryview:
        room = view_of(self._buffers[0], self._journal.size, self._journal.size + len(batch))
        if len(room) < len(batch):
            return bytearray(batch)
        room[:] = batch
        return room

    def poll(self, timeout: float | None) -> Sequence[Event]:
        events, self._events = self._events, []
        return [*events, *self._inner.poll(0 if events else timeout)]

    def request_route(self, topic: str) -> None:
        self._inner.request_route(topic)

    def wake(self) -> None:
        self._inner.wake()

    def close(self) -> None:
        self._inner.close()

    def abandon(self) -> None:
        self._inner.abandon()

    def check_topic(self, topic: str) -> None:
        self._inner.check_topic(topic)

    def check_message(self, message: Message) -> None:
        self._inner.check_message(message)

    def defer(self, message: Message, until: Delay | Half) -> Message:
        return self._inner.defer(message, until)

    def metrics(self) -> dict[str, float]:
        return self._inner.metrics()

    def take_refusals(self) -> dict[str, int]:
        return self._inner.take_refusals()
