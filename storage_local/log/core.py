"""`Log`, the core of a store. read.py has its reading half, and this file all that writes.

Every change happens under one lock that all processes share, and starts by catching up on what
the others did. A process that only reads never takes the lock.
"""

import errno
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from operator import itemgetter
from typing import NamedTuple

import attrs

from ..errors import DamageError, DiskError, InvalidArgumentError, StoreError, SyncError, disk_error
from ..io.fs import FileSystem
from ..layouts.base import Buffers, Site
from ..records.header import read_header
from ..topics import MAX_PARTITIONS, Topic, check_number, check_topic_name, new_id, with_settings
from .ends import End, Ends
from .lock import LOCK_FILE, WriterLock
from .marker import write_marker
from .read import LogReader, typed_errors
from .watch import Watch

Entry = tuple[str, int, Buffers]

_DIRECTORY_CHANGED = (errno.ENOENT, errno.ESTALE)
_OFFSET_AND_DELTA = struct.Struct(">q15xi").unpack_from
_PARTITION, _TOPIC_AND_PARTITION = itemgetter(1), itemgetter(0, 1)
_logs: "weakref.WeakSet[Log]" = weakref.WeakSet()


class Hooks(NamedTuple):
    """What the log must ask of the features that stand on it. `Store` supplies these."""

    #: The retention hold: the first offset of a topic's partition that must be kept, if any.
    #: It is asked under the lock, and only when retention is about to delete something.
    first_offset_needed: Callable[["Log", str, int], int | None]
    #: Entered around a retention pass, so that the holds of many partitions can share their work.
    retention_pass: Callable[[], AbstractContextManager[object]]
    #: Makes a function that gives the highest offset that any reader has saved for a partition.
    saved_positions: Callable[["Log"], Callable[[Topic, int], int]]


class Log(LogReader):
    """Topics, appends and the writers' lock. Threads may share it, and it survives a fork."""

    def __init__(
        self, root: str, fs: FileSystem, fsync: bool, layout: str | None, hooks: Hooks
    ) -> None:
        self._hooks = hooks
        self._stopped_by: SyncError | None = None
        self._synced_topics: set[Topic] = set()
        self._options: dict[str, int] | None = None  # see `revive_topics`
        self._last_seen: dict[str, Topic] = {}
        hold = partial(hooks.first_offset_needed, self)
        site = Site(root, fs, fsync, hold, self._handle_failure, hooks.retention_pass)
        super().__init__(site, layout)
        self._reset_writer()
        _logs.add(self)

    def close(self) -> None:
        with self.lock.threads:
            if self._topics and not self.closed:
                with suppress(StoreError), self.locked():  # indexes can be rebuilt
                    self._layout.flush()
            if not self.closed:
                self.save_ends()
            self.closed = True
            self.site.fs.keep_log_open(False)
            self.lock.close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other writer out, in any thread or process. Re-entrant."""
        try:
            with self.lock:
                self._check_running()
                try:
                    yield
                except (DiskError, OSError) as error:
                    self._handle_failure(error)
                    raise
        except OSError as error:
            raise disk_error(error) from error

    def check_writable(self) -> None:
        """Raise StoreError now if this process cannot write here."""
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise StoreError(f"cannot write to {self.path}: it is read-only")
        with self.locked():
            pass

    def append(self, topic: str, partition: int, batches: Buffers) -> int:
        """As `append_many` with one entry, but a failure is raised."""
        (result,) = self.append_many([(topic, partition, batches)])
        if isinstance(result, StoreError):
            raise result
        return result

    def append_many(self, entries: Sequence[Entry]) -> list[int | StoreError]:
        """Store each entry's batches, all or none. They are not checked, and must be writable.

        Returns, for each entry, the base offset of its first batch or the reason it failed.
        """
        if len(entries) > 1 and _repeats_a_partition(entries):
            return self._append_merged(entries)
        try:
            with self.lock:
                self._check_running()
                return self._append(entries)
        except OSError as error:
            return [disk_error(error)] * len(entries)
        except StoreError as error:
            return [error] * len(entries)

    def sync(self, topic: str, partition: int, from_offset: int = 0) -> int:
        with self.locked():  # so that a failing append cannot roll this end back
            found = self.topic_with(topic, partition)
            end = self._safe_end(found, partition)
            self.sync_settings(found)
        try:
            self._layout.sync(found, partition, from_offset)
        except OSError as error:
            raise disk_error(error) from error
        except SyncError:
            with self.locked():  # which sees the error, and stops all further writes
                raise
        return end

    def sync_settings(self, topic: Topic) -> None:
        """Make a topic's settings survive power loss."""
        if topic.id and topic not in self._synced_topics:
            self.catalog.sync()
            self._synced_topics.add(topic)

    def watch(self) -> Watch:
        """Start watching for topics that any process changes. See `Watch.poll`."""
        return Watch(self.site.fs, os.path.join(self.site.root, LOCK_FILE), self.topic_names)

    def _safe_end(self, topic: Topic, partition: int) -> int:
        """Return the log's end, after making sure that no offset before it can be used again."""
        end = self._layout.next_offset(topic, partition)
        if not topic.id:  # a broker's own log, which is not ours to repair
            return end
        if end < self._ends.expected(topic, partition).offset:
            try:
                end = self._checked_end(topic, partition).offset
            except (OSError, DiskError) as error:  # what is left can be read on a full disk too
                if isinstance(error, SyncError):
                    raise
                self._handle_failure(error)
        self._ends.save(topic.name, partition, end)
        return end

    def _checked_end(self, topic: Topic, partition: int) -> End:
        """Recover a partition, and mark any offsets that its end has lost."""
        end = self._ends.expected(topic, partition)
        log_end = self._layout.recover(topic, partition)
        if log_end < end.offset:
            self.lock.announce_topics([topic.name])
            self._ends.mark_lost(self._layout, topic, partition, log_end, end.offset)
        end.offset, end.epoch = max(end.offset, log_end), self._ends.epoch
        return end

    def recover_end(self, topic: Topic, partition: int, reached: int) -> None:
        """Under the lock, mark as lost the offsets between a partition's end and `reached`."""
        end = self._ends.expected(topic, partition)
        end.offset = max(end.offset, reached)
        self._checked_end(topic, partition)

    def save_ends(self) -> None:
        """Write down how far this process has appended."""
        with self.lock.threads:
            if self._ends.any_unsaved():
                with suppress(StoreError), self.locked():
                    self._ends.save_all(cache(self.catalog.load))

    def new_ends(self) -> Ends:
        """Return an `Ends` that has not read any file yet."""
        return Ends(self.site, self._hooks.saved_positions(self))

    def revive_topics(self, options: Mapping[str, int]) -> None:
        """Make appends create a deleted topic again: as it was last seen, plus these options."""
        self._options = dict(options)

    def remember(self, topic: Topic) -> Topic:
        """Keep a topic's settings for `revive_topics`, and return the topic."""
        if self._options is not None:
            self._last_seen[topic.name] = topic
        return topic

    def _topic_to_create(self, name: str, least_partitions: int) -> Topic:
        last = self._last_seen.get(name) or Topic(name)
        topic = with_settings(last, {} if name.startswith("%") else dict(self._options or {}))
        count = max(topic.num_partitions, last.num_partitions, least_partitions)
        return attrs.evolve(topic, num_partitions=count, id="", imported=False)

    def _append(self, entries: Sequence[Entry]) -> list[int | StoreError]:
        ready = []
        ends = self._ends
        reached: list[End] = []
        refused: list[tuple[int, StoreError]] = []
        for name, partition, batches in entries:
            topic = self._topics.get(name)
            try:
                if not batches:
                    raise InvalidArgumentError("an entry needs at least one batch")
                if topic is None or not 0 <= partition < topic.num_partitions:
                    topic = self.remember(self._topic_for_append(name, partition))
                    self._topics[name] = topic
                end = ends.known.get((name, partition))
                if end is None or end.epoch != ends.epoch:
                    end = self._checked_end(topic, partition)
                ready.append((topic, partition, batches))
                reached.append(end)
            except (OSError, StoreError) as error:
                refusal = disk_error(error) if isinstance(error, OSError) else error
                refused.append((len(ready) + len(refused), refusal))
        if self.lock.is_watched():
            self.lock.announce_topics([topic.name for topic, _, _ in ready])
        results = self._layout.append(ready)
        index = 0
        for result in results:
            if type(result) is int:
                offset, delta = _OFFSET_AND_DELTA(ready[index][2][-1])
                reached[index].offset = offset + delta + 1
            else:
                self._handle_failure(result)
            index += 1  # noqa: SIM113 (enumerate costs more, and this runs for every append)
        for index, refusal in refused:
            self._handle_failure(refusal)
            results.insert(index, refusal)
        return results

    def _append_merged(self, entries: Sequence[Entry]) -> list[int | StoreError]:
        """Entries for one partition succeed or fail together, which keeps their order."""
        merged: dict[tuple[str, int], list[bytearray | memoryview]] = {}
        for name, partition, batches in entries:
            merged.setdefault((name, partition), []).extend(batches)
        results = self.append_many([(*key, batches) for key, batches in merged.items()])
        by_key = dict(zip(merged, results, strict=True))
        return [
            read_header(batches[0]).base_offset
            if isinstance(result := by_key[name, partition], int) and batches
            else result
            for name, partition, batches in entries
        ]

    @typed_errors
    def _topic_for_append(self, name: str, partition: int) -> Topic:
        check_topic_name(name)
        check_number("partition", partition, 0, MAX_PARTITIONS - 1)
        old = self.find(name)
        if old is None:
            return self.save_topic(self._topic_to_create(name, partition + 1), None)
        if partition >= old.num_partitions or not old.id:
            count = max(old.num_partitions, partition + 1)
            return self.save_topic(attrs.evolve(old, num_partitions=count), old)
        if self.site.fsync:  # whoever saved it may not have synced
            self.catalog.sync()
        return old

    def save_topic(self, topic: Topic, old: Topic | None) -> Topic:
        """Under the lock, create a topic or replace its `old` settings."""
        self.lock.announce_topics([topic.name])
        if self.catalog.is_being_deleted(topic.name):
            self.finish_deletion(topic.name)
        if old:
            self.lock.announce_change()
            self._topics.pop(topic.name, None)
        topic = attrs.evolve(topic, id=topic.id or new_id())
        added = range(old.num_partitions if old else 0, topic.num_partitions)
        if not old:
            self.catalog.begin_creation(topic)
        self._layout.create_partitions(topic, added)
        if old:
            self.catalog.save(topic)
        else:
            self.catalog.end_creation(topic.name)
        if self.site.fsync:
            self.catalog.sync()
        return self.remember(topic)

    def ensure_topic(self, wanted: Topic) -> Topic:
        with self.locked():
            return self.remember(self.find(wanted.name) or self.save_topic(wanted, None))

    def delete_topic(self, name: str) -> None:
        with self.locked():
            if not self.catalog.is_being_deleted(name):
                with suppress(DamageError):  # its settings are about to go anyway
                    self.topic(name)
                self.announce_change()
                self.lock.announce_topics([name])
                self.catalog.begin_deletion(name)
            self.finish_deletion(name)

    def finish_deletion(self, name: str) -> None:
        self._layout.delete_topic(name)
        self._ends.remove(name)
        self.catalog.end_deletion(name)

    def retain(self, topics: Sequence[Topic], now_ms: int) -> int:
        """Apply these topics' limits, which may differ from the stored ones. Count the segments."""
        with self.locked(), self._hooks.retention_pass():
            self._ends.epoch += 1
            return self._layout.apply_retention(topics, now_ms)

    def announce_change(self) -> None:
        """Under the lock, make every writer drop what it has cached, this one included."""
        self.lock.announce_change()
        self._others_wrote(False)

    def _others_wrote(self, only_appends: bool) -> None:
        self._ends.epoch += 1
        if not only_appends:
            self.site.fs.keep_log_open(False)
            self._topics.clear()
            self._check_running()
            self._read_marker()
            if not self.has_marker:
                write_marker(self.site.fs, self.site.root, self._layout.name)
                self.has_marker = True
        self._layout.others_wrote(only_appends)

    def _handle_failure(self, error: object) -> None:
        self._ends.epoch += 1
        if isinstance(error, SyncError) and not self._stopped_by:
            self._stopped_by = error
            with suppress(OSError):  # makes the other writers rewrite the tail
                self.lock.announce_change()
        elif isinstance(error, DiskError | OSError) and error.errno in _DIRECTORY_CHANGED:
            self.lock.reopen_next_time()

    def _check_running(self) -> None:
        if self.closed:
            self.lock.reopen_next_time()  # which closes the lock file again
            self.check_open()
        if self._stopped_by:
            raise SyncError(f"the store has stopped writing, reopen it: {self._stopped_by}")

    def _reset_writer(self) -> None:
        self.lock = WriterLock(self.site.fs, self.site.root, self._others_wrote)
        self._topics: dict[str, Topic] = {}  # those appended to; guarded by the lock
        self._ends = self.new_ends()


def _repeats_a_partition(entries: Sequence[Entry]) -> bool:
    count = len(entries)  # compare partition numbers first: that builds no tuples
    return (
        len(set(map(_PARTITION, entries))) < count
        and len(set(map(_TOPIC_AND_PARTITION, entries))) < count
    )


def _after_fork_in_child() -> None:
    for log in _logs:
        log.site.fs.keep_log_open(False)
        log.lock.abandon()
        log._reset_writer()
        log._layout = type(log._layout)(log.site)


os.register_at_fork(after_in_child=_after_fork_in_child)
