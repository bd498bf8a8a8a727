"""Append to the log, and file units and checkpoints now and then. The store's lock is held.

A writer's ledger runs ahead of the disk while an append is under way. If anything fails, the
writer is thrown away, and its successor learns the truth from the files.
"""

import errno
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..drain import OPENING, number_batches
from ..errors import DiskError, StoreError, SyncError, disk_error
from ..fs import write_error
from ..layout import Buffers, Site
from ..records.header import Bytes
from ..segment import cut_tail, rewrite_tail, warn
from ..topics import Topic
from .checkpoint import checkpoints, save_checkpoint
from .consumequeue import ConsumeQueue, file_pending
from .entry import BATCH, DELETE, END, HEAD_SIZE, TABLE, Entry, crc_in, entry_header, mark
from .ledger import Ledger, Queue
from .log import Bad, Log
from .tail import Tail, table_of

# Units wait until there are this many or they cover this much log, and longer the more queues
# there are, because filing takes a write for each. Readers scan whatever is not yet filed.
_UNFILED_ENTRIES, _ENTRIES_PER_QUEUE = 4096, 32
_UNFILED_BYTES, _BYTES_PER_QUEUE = 4 << 20, 32 << 10
_UNITS_IN_A_REBUILD = 1 << 18
_SPARE_BYTES = 16 << 10


class LogWriter:
    def __init__(self, site: Site, log: Log) -> None:
        self._site = site
        self._fs = site.fs
        self._log = log
        self._spare = f"{site.root}/spare"
        #: What is to be written: each file's start, the position in the log, and the bytes.
        self._plan: list[tuple[int, int, list[Bytes]]] = []
        #: Whether the last append began a new file.
        self.rolled = False
        # The last file's start, and the timestamp and position of its first batch.
        self._base = 0
        self._first_timestamp: int | None = None
        self._batches_from = 0
        self._open()

    def catch_up(self) -> None:
        """Take in what other writers have appended."""
        unread = self.tail.unread()
        if unread is None or unread > _UNFILED_BYTES:
            self._open()
        elif unread:
            try:
                is_plain = not self.tail.advance() and not self.tail.sealed
            except FileNotFoundError:
                is_plain = False
            if not is_plain or self._log.listing.files[-1].base != self._base:
                self._open()
            elif self._first_timestamp is None:
                self._find_first_batch()

    def append(self, entries: Sequence[tuple[Topic, int, Buffers]]) -> list[int | StoreError]:
        """All of them or none, with one write unless a file fills up."""
        tail, ledger = self.tail, self.tail.ledger
        results: list[int | StoreError] = []
        buffers = self._begin()
        position = tail.end
        known = None
        for topic, partition, batches in entries:
            if topic is not known:
                known, name, topic_id = topic, topic.name.encode(), ledger.id_of(topic)
            queue = ledger.open(topic.name, topic_id, partition)
            results.append(queue.offset)
            summaries = number_batches(batches, queue.offset)
            for batch, (size, last_offset, timestamp) in zip(batches, summaries, strict=True):
                first = self._first_timestamp
                if first is not None and (
                    position + size + HEAD_SIZE + len(name) - self._batches_from
                    > topic.segment_bytes
                    or (timestamp - first > topic.segment_ms and first >= 0)
                ):
                    tail.end = position
                    buffers = self._plan_roll()
                    position, first = tail.end, None
                if first is None:
                    self._first_timestamp, self._batches_from = timestamp, position
                header = entry_header(
                    BATCH, position, name, topic_id, partition, queue.count, batch
                )
                buffers.append(header)
                buffers.append(batch)
                entry_size = len(header) + size
                queue.add(position, entry_size, size, last_offset + 1, timestamp)
                position += entry_size
            tail.unfiled += len(batches)
        tail.end, tail.last = position, (position - entry_size, crc_in(header))
        try:
            self._write(self._site.fsync)
        finally:
            self.rolled = len(self._plan) > 1
            self._plan = []  # the batches are the caller's
        return results

    @property
    def has_batches(self) -> bool:
        """Whether the last file has any."""
        return self._first_timestamp is not None

    def roll(self) -> None:
        """Begin a new file, whose table survives power loss."""
        self._begin()
        self._plan_roll()
        self._write_despite_a_full_disk()

    def mark_deleted(self, name: str) -> None:
        self._begin()
        self._plan_mark(DELETE, name)
        self._write_despite_a_full_disk()
        self._fs.sync(self._log.directory)

    def filing_is_due(self) -> bool:
        tail = self.tail
        size = tail.end - tail.filed
        if tail.unfiled < _UNFILED_ENTRIES and size < _UNFILED_BYTES:
            return False
        queues = tail.ledger.queue_count()
        return tail.unfiled >= queues * _ENTRIES_PER_QUEUE or size >= queues * _BYTES_PER_QUEUE

    def file(self) -> None:
        """Bring the consume queues and the checkpoint up to the log's end."""
        tail = self.tail
        tail.filed, tail.unfiled = tail.end, 0  # so that a failure is not retried at every append
        file_pending(self._fs, self._site.root, tail.ledger)
        if tail.last and not tail.sealed:
            save_checkpoint(self._log, tail.ledger, tail.end, *tail.last)

    def _begin(self) -> list[Bytes]:
        tail = self.tail
        buffers: list[Bytes] = []
        self._plan = [(self._base, tail.end, buffers)]
        if tail.end == self._base > 0:  # a crash came between making the file and writing to it
            self._plan_mark(TABLE, body=tail.ledger.encode())
        return buffers

    def _plan_roll(self) -> list[Bytes]:
        self._plan_mark(END)
        self._base, self._first_timestamp = self.tail.end, None
        self._plan.append((self._base, self._base, []))
        self._plan_mark(TABLE, body=self.tail.ledger.encode())
        return self._plan[-1][2]

    def _plan_mark(self, kind: int, name: str = "", body: bytes = b"") -> None:
        tail = self.tail
        entry = mark(kind, tail.end, name, body=body)
        self._plan[-1][2].append(entry)
        tail.end, tail.last = tail.end + len(entry), (tail.end, crc_in(entry))

    def _write(self, sync: bool) -> None:
        fs, log = self._fs, self._log
        made: list[str] = []
        try:
            for number, (base, position, buffers) in enumerate(self._plan):
                path = log.path(base)
                if number:
                    made.append(path)
                    fs.create(path)
                (failure,) = fs.write_files([(path, position - base, buffers, True, sync)])
                if failure and failure[0] == OPENING and not number:
                    break
                if failure:
                    raise write_error(path, failure)
                if number and sync:
                    fs.sync(log.directory)
            else:
                if made:
                    log.list()
                return
        except (OSError, DiskError) as cause:
            error = disk_error(cause) if isinstance(cause, OSError) else cause
            raise self._take_back(error, made) from error.__cause__
        raise write_error(path, failure)

    def _write_despite_a_full_disk(self) -> None:
        """Deleting has to write a little first, so it gives up what the store can do without."""
        try:
            self._write(sync=True)
        except DiskError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not error.retriable:
                raise
            for path in (self._spare, *(found.path for found in checkpoints(self._log))):
                self._fs.remove(path)
            self._write(sync=True)

    def _take_back(self, error: StoreError, made: list[str]) -> StoreError:
        """Undo a failed write, and note in `error` if some of it may remain."""
        fs, (base, position, _) = self._fs, self._plan[0]
        error.may_be_written = isinstance(error, SyncError)
        try:
            for path in reversed(made):
                fs.remove(path)
            if made:  # or power loss could bring back a file that starts inside another
                fs.sync(self._log.directory)
            fs.truncate(self._log.path(base), position - base)
            if self._site.fsync and not error.may_be_written:
                fs.sync(self._log.path(base))
        except (OSError, DiskError) as second:
            error = second if isinstance(second, SyncError) else error
            error.may_be_written, error.retriable = True, False
        return error

    def _open(self) -> None:
        fs, log = self._fs, self._log
        fs.make_directory(log.directory)
        self.tail = tail = Tail.saved(log)
        for checkpoint in checkpoints(log):
            is_untrue = checkpoint.end > tail.end or (checkpoint.end == tail.end and not tail.last)
            if is_untrue or (checkpoint.end < 0 and fs.size(checkpoint.path)):
                fs.remove(checkpoint.path)
        if not _are_filed(log, tail.ledger):
            try:
                refile(log, tail)
            except (OSError, DiskError) as error:  # readers do without, and appending may work
                warn(f"cannot rebuild the consume queues yet: {str(error)!r}")
        for bad in tail.advance():
            self._deal_with(bad)
        self._base = tail.end if tail.sealed else log.listing.files[-1].base
        tail.sealed = False
        if fs.size(log.path(self._base)) is None:
            fs.create(log.path(self._base))
            log.list()
        self._find_first_batch()
        if fs.size(self._spare) != _SPARE_BYTES:
            with suppress(OSError, DiskError):
                fs.create(self._spare)
                fs.write(self._spare, 0, [bytes(_SPARE_BYTES)])
        if self._site.fsync:
            for file in log.listing.files:
                if not file.gone and (file.limit or tail.end) > tail.filed and fs.size(file.path):
                    start = max(0, tail.filed - file.base)
                    rewrite_tail(fs, file.path, start, (file.limit or tail.end) - file.base)
            fs.sync(log.directory)
            fs.sync(self._site.root)

    def _deal_with(self, bad: Bad) -> None:
        if bad.end is None:
            file = bad.file
            cut_tail(self._fs, self._site.root, file.path, bad.position - file.base, bad.problem)
        else:
            warn(f"{str(bad.error())!r}; appending behind it. Run `forebay verify --repair`.")

    def _find_first_batch(self) -> None:
        """A file's size and age count from its first batch, so that its table is left out."""
        self._first_timestamp = None
        self._batches_from = self._base
        for found in self._log.walk(self._base):
            if isinstance(found, Entry) and found.kind == BATCH:
                self._first_timestamp, self._batches_from = (
                    found.batch.max_timestamp,
                    found.position,
                )
                return


def refile(log: Log, goal: Tail, from_start: bool = False) -> None:
    """Rebuild the consume queues as far as `goal`, from the newest file that they do reach."""
    tail = Tail(log, Ledger(), 0)
    for file in () if from_start else reversed(log.listing.files):
        table = table_of(log, file) if file.base < goal.end else None
        if table and _are_filed(log, (q for q in table if goal.ledger.same(q).count)):
            tail = Tail(log, table, file.base)
            break

    def file_live_queues() -> None:
        file_pending(log.fs, log.root, (q for q in tail.ledger if goal.ledger.same(q).count))
        for queue in tail.ledger:
            queue.pending = []
        tail.unfiled = 0

    for _ in tail.follow():
        if tail.end >= goal.end:
            break
        if tail.unfiled >= _UNITS_IN_A_REBUILD:
            file_live_queues()
    tail.ledger.adopt(goal.ledger)
    file_live_queues()


def _are_filed(log: Log, queues: Iterable[Queue]) -> bool:
    return all(ConsumeQueue(log.fs, log.root, q).is_filed() for q in queues if q.count)
