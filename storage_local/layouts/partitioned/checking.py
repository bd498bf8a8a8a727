"""Verify, dump and repair a partition's files. Only `repair_partition` writes."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from attrs import evolve

from ...errors import DamageError, InvalidArgumentError
from ...io.fs import FileSystem
from ...records.header import MAX_BATCH_SIZE, Bytes, read_header
from ..base import Finding, Report, Site, StoredBatch, verify_batch
from ..framing import stand_ins, with_restored_header
from ..segment import Edit, set_aside, splice
from .index import NO_TIMESTAMP, OFFSET_ENTRY, TIME_ENTRY, IndexFile
from .indexer import Indexer
from .reader import INDEX_NAME, Listing, Partition, gap_problem
from .segment import BadRange, Place, Segment
from .writer import rebuild_indexes

_REBUILT = "rebuilt from the log"
_WIDEST_GAP = 2**42


def check_partition(partition: Partition, report: Report) -> None:
    report.findings += _lost_directory(partition)
    listing = partition.listing()
    end = listing.start
    for base in listing.bases:
        segment = partition.segment(base)
        if base < end or (base > end and segment.dense):
            report.findings.append(Finding(segment.log, 0, gap_problem(end, base)))
        following = listing.following(base)
        end = following or base
        with suppress(FileNotFoundError):  # retention has just taken it
            valid_end = check_segment(segment, following is not None, report)
            end = end if valid_end is None else valid_end
    report.findings += partition.lost_segments(listing)


def check_segment(segment: Segment, sealed: bool, report: Report) -> int | None:
    """Check a segment's files. Return the offset after it, or None if its end is damaged."""
    # The indexes are read first: a live writer's may then lag, but cannot run ahead.
    offsets = _IndexCheck(segment, segment.index, OFFSET_ENTRY)
    times = _IndexCheck(segment, segment.time_index, TIME_ENTRY)
    whole = Indexer(segment.base)
    already_found = len(report.findings)
    newest = NO_TIMESTAMP
    end: int | None = segment.base
    for found in segment.walk(segment.start):
        if isinstance(found, BadRange):
            report.findings.append(describe(segment, found, sealed))
            end = None
            continue
        header, end = found.header, found.header.last_offset + 1
        verify_batch(found, report)
        whole.add([(header.size, header.last_offset, header.max_timestamp)])
        offsets.offer(header.last_offset - segment.base, found.position)
        if header.max_timestamp > newest:
            newest = header.max_timestamp
            times.offer(newest, header.last_offset - segment.base)
    if len(report.findings) == already_found:  # indexes cannot match a damaged log
        whole.index_time()
        complete = sealed and segment.dense
        report.findings += offsets.findings(len(whole.offset_entries) if complete else 0)
        report.findings += times.findings(len(whole.time_entries) if complete else 0)
    return end


class _IndexCheck:
    """Checks an index: its entries must be among those passed to `offer`, in the same order."""

    def __init__(self, segment: Segment, path: str, entry: struct.Struct) -> None:
        self._path = path
        self._entry_size = entry.size
        self._is_needed = segment.dense and bool(segment.fs.size(segment.log))
        self._size = segment.fs.size(path)
        self._entries = [] if self._size is None else IndexFile(segment.fs, path, entry).entries()
        self._matched = 0

    def offer(self, *entry: int) -> None:
        if self._matched < len(self._entries) and self._entries[self._matched] == entry:
            self._matched += 1

    def findings(self, least_size: int) -> Iterator[Finding]:
        position = self._matched * self._entry_size
        if self._size is None:
            if self._is_needed:
                yield Finding(self._path, 0, "the index is missing")
        elif self._matched < len(self._entries):
            yield Finding(self._path, position, "an index entry does not match the log")
        elif self._size % self._entry_size:
            yield Finding(self._path, position, "the index ends inside an entry")
        elif position < least_size:
            yield Finding(self._path, position, "the index stops before the log does")


def describe(segment: Segment, bad: BadRange, sealed: bool) -> Finding:
    problem = bad.problem if bad.resume or sealed else f"torn tail: {bad.problem}"
    return Finding(segment.log, bad.start.position, problem)


def _lost_directory(partition: Partition) -> Iterator[Finding]:
    if not partition.topic.imported and not os.path.isdir(partition.directory):
        yield Finding(partition.directory, 0, "the directory is missing")


def survey(partition: Partition, offset: int) -> Iterator[StoredBatch | Finding]:
    yield from _lost_directory(partition)
    listing = partition.listing()
    end: int | None = listing.start  # None if the last segment was skipped or ended in damage
    for base in listing.bases:
        segment, following = partition.segment(base), listing.following(base)
        if end is not None and end != base > offset and segment.dense:
            yield Finding(segment.log, 0, gap_problem(end, base))
        end = None
        if following is None or following > offset:
            with suppress(FileNotFoundError):  # retention has just taken it
                last: StoredBatch | Finding | None = None
                for last in survey_segment(segment, offset, following is not None):
                    yield last
                if not isinstance(last, Finding):
                    end = last.header.last_offset + 1 if last else segment.end_offset()
    yield from partition.lost_segments(listing)


def survey_segment(segment: Segment, offset: int, sealed: bool) -> Iterator[StoredBatch | Finding]:
    start: Place = segment.place_before(offset) if offset > segment.base else segment.start
    for found in segment.walk(start):
        if isinstance(found, BadRange):
            if not found.resume or found.resume.offset > offset:
                yield describe(segment, found, sealed)
        elif found.header.last_offset >= offset:
            yield found


def index_entries(segment: Segment) -> Iterator[tuple[str, dict[str, int]]]:
    fs, base = segment.fs, segment.base
    with suppress(FileNotFoundError):
        for offset, position in IndexFile(fs, segment.index, OFFSET_ENTRY).entries():
            yield segment.index, {"offset": base + offset, "position": position}
    with suppress(FileNotFoundError):
        for timestamp, offset in IndexFile(fs, segment.time_index, TIME_ENTRY).entries():
            yield segment.time_index, {"timestamp_ms": timestamp, "offset": base + offset}


def survey_file(path: str, offset: int) -> Iterator[StoredBatch | Finding]:
    """Read the batches and damage of one file, which may have any name and be outside any store."""
    segment = _named_segment(path)
    if segment is None:
        segment = Segment(FileSystem(), os.path.dirname(path), 0, dense=False)
        segment.log = path
        first = segment.header_at(0)
        segment.base = first.base_offset if first else 0
        segment.start = Place(0, segment.base)
    return survey_segment(segment, offset, sealed=True)


def file_index_entries(path: str) -> Iterator[tuple[str, dict[str, int]]]:
    if (segment := _named_segment(path)) is None:
        raise InvalidArgumentError(f"{path}: an index's name must be its 20-digit base offset")
    return (entry for entry in index_entries(segment) if entry[0].endswith(os.path.basename(path)))


def _named_segment(path: str) -> Segment | None:
    directory, name = os.path.split(path)
    match = INDEX_NAME.fullmatch(name.replace(".log", ".index"))
    return match and Segment(FileSystem(), directory or ".", int(match[1]), dense=False)


def repair_partition(site: Site, partition: Partition) -> Iterator[Finding]:
    """Repair a partition, keeping every valid batch at its offset. The caller holds the lock.

    Damaged bytes are first copied to `damaged/` and synced, and a log is replaced by one rename. So
    a repair that is interrupted loses nothing, and can be run again.
    """
    fs = site.fs
    if not os.path.isdir(partition.directory):
        if not partition.topic.imported:
            fs.make_directory(partition.directory)
            yield Finding(partition.directory, 0, "the directory is missing", "made an empty one")
        return
    fs.make_directory(partition.directory)  # refuses a link
    listing = partition.listing()
    _refuse_stray_segments(partition, listing)
    end = listing.start
    for base in listing.bases:
        segment = partition.segment(base)
        if base > end and segment.dense:
            _fill_gap(partition, end, base)
            yield Finding(segment.log, 0, gap_problem(end, base), "marked them as lost")
        following = listing.following(base)
        sealed = following is not None
        report = Report()
        valid_end = check_segment(segment, sealed, report)
        overlaps = following is not None and valid_end is not None and valid_end > following
        if overlaps or any(finding.path == segment.log for finding in report.findings):
            yield from _rewrite(site, segment, following)
        else:
            yield from (evolve(finding, remedy=_REBUILT) for finding in report.findings)
        end = rebuild_indexes(segment, sealed)
    for lost in partition.lost_segments(listing):
        for suffix in (".index", ".timeindex"):
            fs.remove(lost.path.removesuffix(".log") + suffix)
        yield evolve(lost, remedy=f"removed the index; the log stops at offset {end}")
    fs.sync(partition.directory)


def _refuse_stray_segments(partition: Partition, listing: Listing) -> None:
    """Refuse a gap so wide that marking its offsets as lost would fill the disk with files."""
    bases = listing.bases if partition.topic.imported else [listing.start, *listing.bases]
    for before, base in pairwise(bases):
        if base - before > _WIDEST_GAP:
            problem = f"its name is too far past offset {before} for a repair: move the file away"
            raise DamageError(partition.segment(base).log, 0, problem)


def _fill_gap(partition: Partition, start: int, end: int) -> None:
    for batch in stand_ins(start, end):
        segment = partition.segment(read_header(batch).base_offset)
        partition.fs.replace(segment.log, bytes(batch))
        rebuild_indexes(segment, sealed=True)


def _rewrite(site: Site, segment: Segment, following: int | None) -> list[Finding]:
    """Copy a log, putting an empty batch wherever records are lost."""
    fs, log = site.fs, segment.log
    size = fs.size(log) or 0
    findings = []
    edits: list[Edit] = []
    for bad in _bad_ranges(segment, following):
        start, offset = bad.start
        end, next_offset = bad.resume or (size, following)
        finding = describe(segment, bad, following is not None)
        remedies = []
        if end > start:
            copy = set_aside(fs, site.root, log, start, end)
            remedies.append(f"copied {end - start} bytes to {copy}")
        batch = _restored_batch(segment, start, end, offset, next_offset)
        patch: list[Bytes] = [batch] if batch else []
        if batch:
            remedies.append("restored the header, so no record is lost")
        elif next_offset is None:
            remedies.append(f"cut the log at offset {offset}")
        elif next_offset > offset:
            patch += stand_ins(offset, next_offset)
            remedies.append(f"offsets {offset} to {next_offset - 1} are lost")
        edits.append((start, end, patch))
        findings.append(evolve(finding, remedy="; ".join(remedies)))
    fs.remove(segment.index)  # positions are about to change
    fs.remove(segment.time_index)
    splice(fs, log, edits)
    return findings


def _bad_ranges(segment: Segment, following: int | None) -> Iterator[BadRange]:
    for found in segment.walk(segment.start):
        if isinstance(found, BadRange):
            if found.resume and following is not None and found.resume.offset >= following:
                yield found._replace(resume=None)
                return
            yield found
            continue
        header, report = found.header, Report()
        place = Place(found.position, header.base_offset)
        if following is not None and header.last_offset >= following:
            yield BadRange(place, gap_problem(header.last_offset + 1, following), None)
            return
        if not verify_batch(found, report):
            after = Place(found.position + header.size, header.last_offset + 1)
            yield BadRange(place, report.findings[0].problem, after)


def _restored_batch(
    segment: Segment, start: int, end: int, offset: int, next_offset: int | None
) -> bytearray | None:
    if not segment.dense or end - start > MAX_BATCH_SIZE:
        return None
    batch = with_restored_header(segment.fs.read(segment.log, start, end - start), offset)
    return batch if batch and next_offset in (None, read_header(batch).last_offset + 1) else None
