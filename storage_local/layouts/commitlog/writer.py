"""Append to the log, and now and then write the consume queues and a checkpoint. The lock is held.

During an append, a writer's queue table runs ahead of the disk. So if anything fails, the writer is
thrown away, and a new one reads its state from the files.
"""

import errno
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter

from ...errors import DiskError, StoreError, disk_error
from ...io.file_writer import OPENING
from ...io.fs import write_error
from ...topics import Topic
from ..base import Buffers, Site
from ..segment import age_start_of, cut_tail, rewrite_tail, roll_back, warn
from .consumequeue import ConsumeQueue, write_pending_units
from .format import BATCH, DELETE, POSITION, SIZE, AppendPlanner, Entry, Part, Queue, QueueTable
from .log import BadRange, Log, Tail, checkpoints, save_checkpoint, table_of

# Units stay in memory until there are this many, or they cover this much log. With many queues they
# wait longer, because each queue costs a write. Readers scan the log that is not yet indexed.
_UNINDEXED_ENTRIES, _ENTRIES_PER_QUEUE = 4096, 32
_UNINDEXED_BYTES, _BYTES_PER_QUEUE = 16 << 20, 64 << 10
_UNITS_IN_A_REBUILD = 1 << 18
_SPARE_BYTES = 16 << 10  # reserved in a file, and freed when deleting needs room on a full disk


class LogWriter:
    def __init__(self, site: Site, log: Log) -> None:
        self._site = site
        self._fs = site.fs
        self._log = log
        self._spare = f"{site.root}/spare"
        #: Whether the last append began a new file.
        self.rolled = False
        self._others_wrote = False
        self._queue_count = 0  # when they were last counted
        self._open()

    def catch_up(self) -> None:
        """Read what other writers have appended."""
        unread = self.tail.unread()
        self._others_wrote = True
        if unread is None or unread > _UNINDEXED_BYTES:
            self._open()
        elif unread:
            try:
                is_plain = not self.tail.advance() and not self.tail.sealed
            except FileNotFoundError:
                is_plain = False
            if not is_plain or self._log.listing.files[-1].base != self._planner.base:
                self._open()
            elif not self.has_batches:
                self._find_first_batch()

    def append(self, entries: Sequence[tuple[Topic, int, Buffers]]) -> list[int | StoreError]:
        """Append all entries or none, with one write unless a file fills up."""
        offsets = self._planner.add_batches(entries)
        parts = self._planner.take()
        write_parts(self._log, parts, self._site.fsync)
        self.rolled = len(parts) > 1
        return offsets

    @property
    def has_batches(self) -> bool:
        """Whether the last file has any batch."""
        return self._planner.has_batches

    def roll(self) -> None:
        """Begin a new file, whose table survives power loss."""
        self._planner.add_file()
        self._write_despite_a_full_disk()

    def mark_deleted(self, name: str) -> None:
        self._planner.add_control_entry(DELETE, name)
        self._write_despite_a_full_disk()
        self._fs.sync(self._log.directory)

    def index_is_due(self) -> bool:
        tail = self.tail
        size = tail.end - tail.indexed_to
        if tail.unindexed < _UNINDEXED_ENTRIES and size < _UNINDEXED_BYTES:
            return False
        enough_for = max(tail.unindexed // _ENTRIES_PER_QUEUE, size // _BYTES_PER_QUEUE)
        if enough_for < self._queue_count:  # counting takes a step for each topic
            return False
        self._queue_count = sum(len(queues) for _, queues in tail.queue_table.topics.values())
        return enough_for >= self._queue_count

    def write_indexes(self) -> None:
        """Bring the consume queues and the checkpoint up to the log's end."""
        tail = self.tail
        self._drop_what_others_indexed()
        tail.indexed_to, tail.unindexed = (
            tail.end,
            0,
        )  # so that a failure is not retried at every append
        write_pending_units(self._fs, self._site.root, tail.queue_table)
        if tail.last and not tail.sealed:
            save_checkpoint(self._log, tail.queue_table, tail.end, *tail.last)

    def _drop_what_others_indexed(self) -> None:
        tail = self.tail
        if (
            self._others_wrote
            and tail.indexed_to < (indexed_to := checkpoints(self._log)[0].end) <= tail.end
        ):
            for queue in tail.queue_table:
                if all(unit[SIZE] for unit in queue.pending):  # a lost batch has no position
                    del queue.pending[
                        : bisect_left(queue.pending, indexed_to, key=itemgetter(POSITION))
                    ]
        self._others_wrote = False

    def _write_despite_a_full_disk(self) -> None:
        """Write what is planned. On a full disk, first remove the spare file and the checkpoints.

        Deleting has to write a little before it can free any space.
        """
        parts = self._planner.take()
        try:
            write_parts(self._log, parts, sync=True)
        except DiskError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not error.retriable:
                raise
            for path in (self._spare, *(found.path for found in checkpoints(self._log))):
                self._fs.remove(path)
            write_parts(self._log, parts, sync=True)

    def _open(self) -> None:
        fs, log = self._fs, self._log
        fs.make_directory(log.directory)
        self.tail = tail = Tail.saved(log)
        for checkpoint in checkpoints(log):
            is_stale = checkpoint.end > tail.end or (checkpoint.end == tail.end and not tail.last)
            if is_stale or (checkpoint.end < 0 and fs.size(checkpoint.path)):
                fs.remove(checkpoint.path)
        if not _are_indexed(log, tail.queue_table):
            try:
                rebuild_consume_queues(log, tail)
            except (OSError, DiskError) as error:  # readers do without, and appending may work
                warn(f"cannot rebuild the consume queues yet: {str(error)!r}")
        for bad in tail.advance():
            self._cut_or_warn(bad)
        base = tail.end if tail.sealed else log.listing.files[-1].base
        self._planner = AppendPlanner(tail, base)
        tail.sealed = False
        if fs.size(log.path(base)) is None:
            fs.create(log.path(base))
            log.list()
        self._find_first_batch()
        if fs.size(self._spare) != _SPARE_BYTES:
            with suppress(OSError, DiskError):
                fs.create(self._spare)
                fs.write(self._spare, 0, [bytes(_SPARE_BYTES)])
        if self._site.fsync:
            for file in log.listing.files:
                if (
                    not file.gone
                    and (file.limit or tail.end) > tail.indexed_to
                    and fs.size(file.path)
                ):
                    start = max(0, tail.indexed_to - file.base)
                    rewrite_tail(fs, file.path, start, (file.limit or tail.end) - file.base)
            fs.sync(log.directory)
            fs.sync(self._site.root)

    def _cut_or_warn(self, bad: BadRange) -> None:
        if bad.end is None:
            file = bad.file
            cut_tail(self._fs, self._site.root, file.path, bad.position - file.base, bad.problem)
        else:
            warn(f"{str(bad.error())!r}; appending behind it. Run `forebay verify --repair`.")

    def _find_first_batch(self) -> None:
        walk = self._log.walk(self._planner.base)
        batches = (found for found in walk if isinstance(found, Entry) and found.kind == BATCH)
        if first := next(batches, None):
            timestamps = (entry.batch.max_timestamp for entry in chain([first], batches))
            since = age_start_of(timestamps, first.batch.max_timestamp)
            self._planner.note_first_batch(first.position, since)


def rebuild_consume_queues(log: Log, goal: Tail, from_start: bool = False) -> None:
    """Rebuild the consume queues up to `goal`, starting at the newest file that they reach."""
    tail = Tail(log, QueueTable(), 0)
    for file in () if from_start else reversed(log.listing.files):
        table = table_of(log, file) if file.base < goal.end else None
        if table and _are_indexed(log, (q for q in table if goal.queue_table.same(q).count)):
            tail = Tail(log, table, file.base)
            break

    def write_live_queues() -> None:
        write_pending_units(
            log.fs, log.root, (q for q in tail.queue_table if goal.queue_table.same(q).count)
        )
        for queue in tail.queue_table:
            queue.pending = []
        tail.unindexed = 0

    for _ in tail.follow():
        if tail.end >= goal.end:
            break
        if tail.unindexed >= _UNITS_IN_A_REBUILD:
            write_live_queues()
    tail.queue_table.adopt(goal.queue_table)
    write_live_queues()


def _are_indexed(log: Log, queues: Iterable[Queue]) -> bool:
    return all(ConsumeQueue(log.fs, log.root, q).is_complete() for q in queues if q.count)


def write_parts(log: Log, parts: list[Part], sync: bool) -> None:
    """Write the parts, with one write and one sync for each file, or leave the log as it was."""
    base, position, buffers = parts[0]
    fs, first = log.fs, log.path(base)
    (failure,) = fs.write_files([(first, position - base, buffers, True, sync)])
    if failure and failure[0] == OPENING:
        raise write_error(first, failure)
    made: list[str] = []
    try:
        if failure:
            raise write_error(first, failure)
        for new_base, _, buffers in parts[1:]:
            made.append(log.path(new_base))
            fs.create(made[-1])
            fs.write(made[-1], 0, buffers, sync)
            if sync:
                fs.sync(log.directory)
        if made:
            log.list()
    except (OSError, DiskError) as cause:
        error = disk_error(cause) if isinstance(cause, OSError) else cause

        def undo() -> None:
            for path in reversed(made):
                fs.remove(path)
            if made:  # power loss must not bring back a file that starts inside another
                fs.sync(log.directory)
            fs.truncate(first, position - base)
            if sync and not error.may_be_written:
                fs.sync(first)

        raise roll_back(error, undo) from error.__cause__
