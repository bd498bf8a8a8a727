"""One process's journal: it hands out slots of a shared file mapping to build batches in.

`reserve`, `release` and `disown` are called under the caller's lock, and `make_room` without it.

On a copy-on-write file system, writing to a mapping can raise SIGBUS. There the slots are in plain
memory, and each change is copied to the file by a system call, which fails cleanly.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic

from ..errors import DiskError
from ..io import threads
from ..io.file_writer import file_id, write_cached
from ..io.fs import SECONDS_IN_PLACE, FileSystem
from ..records.builder import BatchBuilder, view_of
from .file import JournalFile
from .format import BATCH_AT, LABEL_AT, LABEL_MARK_SHIFT, MARKER_SIZE, pack_settings
from .labels import free_slot, label_slot

try:
    import cython
except ImportError:
    from ..io import uncompiled as cython

_Wrap = Callable[[DiskError], Exception]


def _write_record(
    file: JournalFile, wrap_error: _Wrap, at: int, slot: memoryview, start: int, end: int
) -> None:
    """Copy a record to a file that is not mapped. A method of its slot would make a cycle."""
    record = view_of(slot, BATCH_AT + start, BATCH_AT + end)
    try:
        write_cached(file.fd, at + BATCH_AT + start, record)
        write_cached(file.fd, at + MARKER_SIZE, view_of(slot, MARKER_SIZE, LABEL_AT))
    except OSError as error:
        raise wrap_error(file.failure(error)) from error


class JournalSlot:
    """The part of a journal in which one batch is built."""

    def __init__(self, journal: "Journal", start: int, view: memoryview) -> None:
        self._journal = journal
        self._start = start
        self._size = len(view)
        self._view = view
        self._progress = view_of(view, MARKER_SIZE, LABEL_AT)
        # Kept for the next batch, which is usually of the same size.
        self._room = view_of(view, 0, 0)
        self._in_use = False
        #: What goes in the MARK_MASK bits of its batch's attributes.
        self.mark = 0

    def stamp(self) -> tuple[int, int, int]:
        """Return what to seal the batch with, so that recovery can find it in the log."""
        return stamp(self._journal._id, self._sequence)

    def disown(self) -> None:
        """Erase records that were reported as failed, so that recovery never stores them."""
        self._vacate()
        self._journal._has_disowned = True

    def _occupy(self, capacity: int, topic: str, partition: int, timestamp_ms: int) -> None:
        journal = self._journal
        journal._sequence = self._sequence = journal._sequence + 1
        codec_and_mark = journal._codec_id
        if self.mark:
            codec_and_mark |= self.mark << LABEL_MARK_SHIFT
        checksum = label_slot(
            self._view, journal._id, self._sequence, timestamp_ms, partition, codec_and_mark, topic
        )
        if len(self._room) != capacity:
            self._room = view_of(self._view, BATCH_AT, BATCH_AT + capacity)
        on_record = None
        if journal._is_unmapped:
            file = journal._file
            at = file.slots_at + self._start
            try:  # the id and the progress share a page, so a kill cannot revive the old records
                write_cached(file.fd, at, view_of(self._view, 0, BATCH_AT))
            except OSError as error:
                raise file.failure(error) from error
            on_record = partial(_write_record, file, journal._wrap_error, at, self._view)
        self.builder = BatchBuilder(self._room, timestamp_ms, self._progress, checksum, on_record)
        self._in_use = True
        self._journal._in_use += 1

    def _vacate(self) -> None:
        if self._in_use:
            free_slot(self._view)
            if self._journal._is_unmapped:
                self._journal._file.mark_free(self._start, self._sequence)
            self._in_use = False
            self._journal._in_use -= 1


class Journal:
    """Lends slots in one file. A topic gets `settings` if recovery has to create it.

    If a builder cannot write a record to the file, it raises what `wrap_error` makes of the error.
    """

    def __init__(
        self,
        root: str,
        limit: int,
        codec_id: int,
        settings: Mapping[str, int] | None = None,
        wrap_error: _Wrap | None = None,
        fs: FileSystem | None = None,
    ) -> None:
        self._wrap_error = wrap_error or _unchanged
        self._id = int.from_bytes(os.urandom(8), "big") >> 1
        self._file = JournalFile(fs or FileSystem(), root, self._id, pack_settings(settings))
        self._is_unmapped = False
        self._trusted_until = 0.0
        self._limit = limit
        self._codec_id = codec_id
        self._sequence = 0
        self._view = memoryview(b"")
        #: The length of `_view`, which can be read with no critical section.
        self._mapped = 0
        #: The ranges that belong to no slot, in order. The last may reach past the file's end.
        self._gaps = [(0, limit)]
        self._free: dict[int, list[JournalSlot]] = {}
        self._lent = 0
        self._in_use = 0
        self._has_disowned = False
        # Two threads that grew the file at once would write zeros over each other's records.
        self._resizing = threads.Lock()
        self._closed = False

    @property
    def path(self) -> str:
        return self._file.path

    def reserve(
        self, capacity: int, topic: str, partition: int, timestamp_ms: int, mark: int = 0
    ) -> JournalSlot | None:
        """Lend a slot for one batch, which is stored with `mark`, from 0 to 3.

        Returns None if there is no room until slots are released.
        """
        now = monotonic()
        if now >= self._trusted_until:
            file = self._file
            if file.id is not None and file_id(file.path) != file.id:  # recovery would not find it
                if self._lent:
                    return None
                self._leave_file()
            self._trusted_until = now + SECONDS_IN_PLACE
        size = min(BATCH_AT + _round_up(capacity), self._limit)
        free = self._free.get(size)
        slot = free.pop() if free else self._new_slot(size)
        if slot is not None:
            slot.mark = mark
            self._lent += 1
            try:
                slot._occupy(capacity, topic, partition, timestamp_ms)
            except BaseException:
                self.release(slot)
                raise
        return slot

    def has_room(self, capacity: int) -> bool:
        """Whether the next `reserve` of up to `capacity` is sure not to touch the disk."""
        return self._size_for(capacity) <= self._mapped

    def make_room(self, capacity: int) -> None:
        """Grow until `has_room`, for a caller that must not wait for the disk in `reserve`."""
        with suppress(OSError), self._resizing:  # `reserve` will meet an error again, and report it
            if not self._closed:
                self._grow(self._size_for(capacity))

    def release(self, slot: JournalSlot) -> None:
        slot._vacate()
        self._lent -= 1
        free = self._free.get(slot._size)
        if free is None:
            free = self._free[slot._size] = []
        free.append(slot)

    def sync_disowned(self) -> None:
        """Sync erased slots. Call before each append: their records may have been sent again."""
        if self._has_disowned:
            self._has_disowned = False
            self._file.sync()

    def close(self) -> None:
        """Remove the file, unless it holds records. Then it is left for the next writer."""
        with self._resizing:
            self._closed = True
        if self._in_use:
            self.sync_disowned()
        self._file.unlock(remove=not self._in_use)
        self.abandon()

    def abandon(self) -> None:
        """Close without writing. In a forked child, the mapping still belongs to the parent."""
        self._closed = True
        self._resizing = threads.Lock()  # one of the parent's threads may have held it
        self._file.close()
        self._free.clear()
        self._set_view(memoryview(b""))

    def _leave_file(self) -> None:
        """Give up a file with no slot in use, so that the next slot makes a new one."""
        with self._resizing:
            self._join_gaps()
            self._set_view(memoryview(b""))
            self._file.close()

    def _set_view(self, view: memoryview) -> None:
        size = len(view)
        with cython.critical_section(self):
            self._view, view = view, self._view  # the old one is unmapped outside
            self._mapped = size

    def _size_for(self, capacity: int) -> int:
        """The size of a file that has room for this after its last slot."""
        with cython.critical_section(self):
            gaps = self._gaps
        if not gaps:
            return self._limit
        start: int = gaps[-1][0]
        return min(start + BATCH_AT + _round_up(capacity), self._limit)

    def _new_slot(self, size: int) -> JournalSlot | None:
        number = self._find_gap(size, self._limit if self._lent else self._mapped)
        if number < 0:
            self._join_gaps()
            number = self._find_gap(size, self._limit)
            if number < 0:
                return None
        start, gap_end = self._gaps[number]
        end = start + size
        if end > self._mapped:
            try:
                with self._resizing:
                    self._grow(end)
            except OSError as error:
                raise self._file.failure(error) from error
        self._gaps[number] = end, gap_end
        with cython.critical_section(self):
            view = self._view
        return JournalSlot(self, start, view_of(view, start, end))

    def _find_gap(self, size: int, before: int) -> int:
        for number in range(len(self._gaps)):
            start, end = self._gaps[number]
            if start + size <= min(end, before):
                return number
        return -1

    def _join_gaps(self) -> None:
        """Give up the free slots, so that their room can be cut to other sizes."""
        free, self._free = self._free, {}
        joined: list[tuple[int, int]] = []
        if not self._lent:
            joined.append((0, self._limit))
        elif not free:
            return
        else:
            pieces = list(self._gaps)
            for slots in free.values():
                for slot in slots:
                    pieces.append((slot._start, slot._start + slot._size))
            for start, end in sorted(pieces):
                if joined and joined[-1][1] == start:
                    start = joined.pop()[0]
                if start < end:
                    joined.append((start, end))
        with cython.critical_section(self):
            self._gaps = joined

    def _grow(self, least: int) -> None:
        if least > self._mapped:
            view = self._file.grow(
                self._mapped, least, min(max(least, 2 * self._mapped), self._limit)
            )
            self._is_unmapped = self._file.is_unmapped
            self._set_view(view)  # older slots keep the older mapping


def stamp(journal_id: int, sequence: int) -> tuple[int, int, int]:
    """The producer id, epoch and base sequence by which a slot's batch is known in the log."""
    return journal_id, sequence >> 31 & 0x7FFF, sequence & 0x7FFFFFFF


def _unchanged(error: DiskError) -> Exception:
    return error


def _round_up(capacity: int) -> int:
    """Round up to one of eight sizes per doubling, so that a freed slot soon fits another batch."""
    step = 128 if capacity <= 2048 else 1 << ((capacity - 1).bit_length() - 4)
    return (capacity + step - 1) // step * step
