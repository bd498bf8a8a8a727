"""Append to one partition. The store's lock is held throughout.

During an append, a writer's fields run ahead of the disk. So if anything fails, the writer is
thrown away, and a new one reads its state from the files.
"""

from itertools import chain

from ...errors import DamageError, StoreError, disk_error
from ...io.file_writer import Write
from ...records.decoder import summarize_batches
from ...records.header import Summary
from ...topics import INT64_MAX, Topic
from ..base import Buffers, Site, StoredBatch
from ..segment import age_start_of, cut_tail, rewrite_tail, roll_back, warn
from .index import NO_TIMESTAMP, OFFSET_ENTRY, TIME_ENTRY, IndexFile
from .indexer import Indexer
from .reader import Partition
from .segment import Place, Segment

# Index entries stay in memory until they cover this much log, or take this many bytes. Readers and
# recovery scan the part of the log that the index files do not cover yet.
_UNINDEXED_BYTES = 1 << 20
_WAITING_BYTES = 64 * OFFSET_ENTRY.size


class PartitionWriter:
    def __init__(self, site: Site, partition: Partition) -> None:
        self._site = site
        self._fs = site.fs
        self.partition = partition
        self.generation = 0  # the layout's, when this writer last caught up
        self._index_size = self._time_index_size = self._written_position = 0
        self._open()

    def catch_up(self) -> None:
        """Read what other writers have appended."""
        fs, segment, indexer = self._fs, self.segment, self.indexer
        size, known = fs.size(segment.log), indexer.size
        if (
            size is None
            or not known <= size <= known + _UNINDEXED_BYTES
            or (fs.size(segment.index) or 0) < self._index_size
            or (fs.size(segment.time_index) or 0) < self._time_index_size
        ):
            self._open()
            return
        if size > known:
            # Skip the CRCs: no power was lost while we ran, so at worst a write was cut short.
            fresh = fs.read(segment.log, known, size - known, True)
            indexer.add(summarize_batches(fresh, indexer.next_offset))
            if indexer.size < size:
                self._recover(Place(indexer.size, indexer.next_offset))
        following = self.partition.segment(self.indexer.next_offset)
        if self.indexer.size and self._fs.size(following.log) is not None:
            self._open()

    def index_is_due(self) -> bool:
        indexer = self.indexer
        return (
            len(indexer.offset_entries) >= _WAITING_BYTES
            or indexer.indexed_position - self._written_position >= _UNINDEXED_BYTES
        )

    def take_index_writes(self) -> list[Write]:
        """Hand over the pending index entries as two writes.

        The time index comes first, because recovery assumes that it is not behind the offset index.
        """
        indexer, segment = self.indexer, self.segment
        writes: list[Write] = [
            (segment.time_index, self._time_index_size, [indexer.time_entries], False, False),
            (segment.index, self._index_size, [indexer.offset_entries], False, False),
        ]
        self._time_index_size += len(indexer.time_entries)
        self._index_size += len(indexer.offset_entries)
        self._written_position = indexer.indexed_position
        indexer.time_entries, indexer.offset_entries = bytearray(), bytearray()
        return writes

    def write_indexes(self) -> None:
        for path, position, buffers, _, _ in self.take_index_writes():
            if buffers[0]:
                self._fs.write(path, position, buffers)

    def append_across_rolls(
        self, topic: Topic, batches: Buffers, summaries: list[Summary], position: int, taken: int
    ) -> None:
        """Write the `taken` batches that fit at `position`, and the rest to new segments."""
        first, first_size = self.segment, position
        made: list[Segment] = []
        try:
            done = 0
            while True:
                if taken:
                    group = batches[done : done + taken]
                    self._fs.write(self.segment.log, position, group, self._site.fsync)
                if (done := done + taken) == len(batches):
                    return
                made.append(self.partition.segment(self.indexer.next_offset))
                self.roll()
                rest = map(summaries.__getitem__, range(done, len(summaries)))
                position, taken = 0, self.indexer.add(rest, topic.segment_bytes, topic.segment_ms)
        except (OSError, StoreError) as cause:
            error = disk_error(cause) if isinstance(cause, OSError) else cause
            raise self.undo_append(error, first, first_size, made) from error.__cause__

    def undo_append(
        self, error: StoreError, segment: Segment, size: int, made: list[Segment]
    ) -> StoreError:
        """Undo a failed append: remove the segments it `made`, and cut `segment` back to `size`."""

        def undo() -> None:
            for new in reversed(made):
                for path in (new.index, new.time_index, new.log):
                    self._fs.remove(path)
            if made:  # sealing wrote index entries for batches that are about to go
                self._fs.truncate(segment.index, 0)
                self._fs.truncate(segment.time_index, 0)
            self._fs.truncate(segment.log, size)
            if self._site.fsync and not error.may_be_written:
                self._fs.sync(segment.log)
                self._fs.sync(self.partition.directory)

        return roll_back(error, undo)

    def roll(self) -> None:
        self.indexer.index_time()
        self.write_indexes()
        if self._site.fsync:  # the last batches may be those of a writer that does not sync
            self._fs.sync(self.segment.log)
        self._use(self.partition.segment(self.indexer.next_offset))
        self._create_files()
        self._trim_indexes()
        if self._site.fsync:
            self._fs.sync(self.partition.directory)

    def _use(self, segment: Segment) -> None:
        self.segment = segment
        self.indexer = Indexer(segment.base)
        self._index_size = self._time_index_size = self._written_position = 0

    def _create_files(self) -> None:
        # The log comes first, so an index without one always means that a log was lost.
        for path in (self.segment.log, self.segment.time_index, self.segment.index):
            if self._fs.size(path) is None:
                self._fs.create(path)

    def _trim_indexes(self) -> None:
        segment = self.segment
        sizes = {segment.index: self._index_size, segment.time_index: self._time_index_size}
        for path, size in sizes.items():
            if self._fs.size(path) != size:
                self._fs.truncate(path, size)

    def _open(self) -> None:
        fs, partition = self._fs, self.partition
        fs.make_directory(partition.directory)
        listing = partition.listing()
        bases = listing.bases
        for lost in partition.lost_segments(listing):
            warn(f"{lost.path!r}: {lost.problem}")
        for base in listing.unindexed():
            rebuild_indexes(partition.segment(base), sealed=True)
        self._use(partition.segment(bases[-1] if bases else listing.start))
        segment = self.segment
        self._create_files()
        start = self._resume_from_indexes() if bases else segment.start
        self._trim_indexes()
        self._recover(start)
        if self._site.fsync:
            if self.indexer.size:
                rewrite_tail(fs, segment.log, start.position, self.indexer.size)
            fs.sync(partition.directory)
            fs.sync(self._site.root)

    def _resume_from_indexes(self) -> Place:
        """Return where recovery starts: the last indexed batch, if both indexes end correctly.

        Otherwise it is the segment's start, and recovery rebuilds the indexes.
        """
        segment, indexer = self.segment, self.indexer
        last = IndexFile(self._fs, segment.index, OFFSET_ENTRY).floor(INT64_MAX)
        header = last and segment.indexed_batch(*last[1:])
        first = header and segment.header_at(0)
        if not (last and header and first):
            return segment.start
        start = Place(last[2], header.base_offset)
        if not isinstance(next(segment.walk(start), None), StoredBatch):
            return segment.start
        times = IndexFile(self._fs, segment.time_index, TIME_ENTRY)
        timed = times.floor(INT64_MAX)
        while timed and timed[2] > last[1]:  # it is written first, so it may be further on
            earlier = times.floor(timed[1] - 1)
            timed = earlier if earlier and earlier[0] < timed[0] else None
        number, timestamp, relative_offset = timed or (-1, NO_TIMESTAMP, 0)
        if timestamp < header.max_timestamp or (
            timed and not segment.timed_batch(timestamp, relative_offset)
        ):
            return segment.start
        indexer.size = indexer.indexed_position = self._written_position = start.position
        later = (each.max_timestamp for each in segment.headers(segment.start))
        timestamps = chain([first.max_timestamp], later)
        indexer.first_timestamp = age_start_of(timestamps, first.max_timestamp)
        indexer.max_timestamp = indexer.indexed_timestamp = timestamp
        indexer.offset_of_max = segment.base + relative_offset
        self._index_size = (last[0] + 1) * OFFSET_ENTRY.size
        self._time_index_size = (number + 1) * TIME_ENTRY.size
        return start

    def _recover(self, start: Place) -> None:
        """Follow the log from `start` to its end, cutting a torn tail."""
        segment, indexer = self.segment, self.indexer
        for found in segment.walk(start):
            if isinstance(found, StoredBatch):
                header = found.header
                if not indexer.add([(header.size, header.last_offset, header.max_timestamp)]):
                    raise DamageError(segment.log, found.position, "the segment is too large")
            elif found.resume:
                damage = DamageError(segment.log, found.start.position, found.problem)
                warn(f"{str(damage)!r}; appending behind it. Run `forebay verify --repair`.")
                indexer.size = found.resume.position
            else:
                cut_tail(self._fs, self._site.root, segment.log, indexer.size, found.problem)


def rebuild_indexes(segment: Segment, sealed: bool) -> int:
    """Make a segment's indexes match its log, and return the offset after the segment."""
    indexer = Indexer(segment.base)
    for found in segment.walk(segment.start):
        if isinstance(found, StoredBatch):
            header, indexer.size = found.header, found.position
            indexer.add([(header.size, header.last_offset, header.max_timestamp)])
    if sealed:
        indexer.index_time()
    fs = segment.fs
    for path, entries in (
        (segment.time_index, indexer.time_entries),
        (segment.index, indexer.offset_entries),
    ):
        if fs.size(path) != len(entries) or fs.read(path, 0, len(entries)) != entries:
            fs.replace(path, bytes(entries))
    return indexer.next_offset
