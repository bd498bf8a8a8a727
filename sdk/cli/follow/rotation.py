"""Work out what has happened to one log: where its missing sources are, and which files are new.

This only plans. The tracker applies a plan if the log's files have stayed put meanwhile.
"""

import os
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from attrs import Factory, define, evolve

from .birth import TICK_NS
from .content import CHUNK, SAMPLE, Content, MovedError
from .names import (
    Found,
    is_backup_name,
    is_dated,
    is_derived_name,
    oldest_first,
    regular_status,
    rotated_form,
    uncompressed_name,
)
from .source import Source, version

#: How long a file must be unchanged before whoever was writing it is taken to have finished.
QUIET_SECONDS = 3.0

_SLOWEST_SYNC = 5e6  # bytes a second; logrotate syncs a copy before it truncates the log
_SHORTEST_ARCHIVE = 14  # bytes; a shorter one has only been begun
_SHORTEST_PATTERN = 16  # bytes; a shorter text may repeat itself by chance
_LONGEST_BANNER = SAMPLE  # bytes; two logs do not start with more of the same than this
_CLOCK_SLACK_NS = 2 * 10**9


@define
class Plan:
    origin: str
    #: Each source that was found elsewhere, and whether that file goes on past its position.
    moves: list[tuple[Source, Found, bool]] = Factory(list)
    lost: list[Source] = Factory(list)
    #: Oldest first.
    new: list[Source] = Factory(list)
    #: The paths of those among them that are from before the job.
    left_out: list[str] = Factory(list)
    #: Files that have no text yet, and copies. They get no source, for now.
    empty: list[Found] = Factory(list)
    copies: list[Found] = Factory(list)
    unreadable: list[tuple[Found, str]] = Factory(list)
    #: True if a file among the copies will count as a log of its own once it has been quiet.
    is_provisional: bool = False


def quiet_seconds(status: os.stat_result) -> float:
    return abs(time.time() - status.st_ctime)  # the clock may have been put back


def plan_log(
    origin: str,
    placed: Sequence[Source],
    missing: Sequence[Source],
    unknown: Sequence[Found],
    spares: Callable[[str], list[Found]],
    first_run_ns: int | None,
    copies: Collection[tuple[int, int, int]],
) -> Plan:
    """Account for a log's missing sources and unknown files. Raises MovedError if it is too soon.

    `spares` lists a directory's files that belong to no log. `first_run_ns` is given at the first
    look at a log: rotated files from before then are taken as sent, unless a pattern names them.
    `copies` has the version of each file that the last plan took for a copy.
    """
    plan = Plan(origin)
    fresh = _fingerprint(plan, sorted(unknown, key=oldest_first))
    _set_twins_aside(plan, fresh, placed)
    live = next((source for source in (*placed, *fresh.values()) if source.is_live), None)
    _find_missing(plan, missing, fresh, spares, {inode for inode, _, _ in copies})
    if any(version(to.status) in copies for _, to, _ in plan.moves):
        copies = ()  # the log is rotated by copying, so the others may be its later files
    # logrotate's renamecopy moves the log to this name, copies it, and then removes it.
    staged = next((source for source in placed if source.path == f"{origin}.tmp"), None)
    rotated = [source for source in placed if not source.is_live]
    rotated += [evolve(source, path=to.path, inode=to.inode) for source, to, _ in plan.moves]
    is_known = live is not None and live not in fresh.values()
    for found, source in fresh.items():
        if staged and source is not live and _is_held_as_copy(plan, found, source, staged):
            plan.copies.append(found)
            continue
        if live and source is not live and _is_held_as_copy(plan, found, source, live):
            # Either the log is about to be truncated, or it has begun again with the same lines.
            if is_known or first_run_ns is not None:
                plan.copies.append(found)
                continue
            if _may_be_syncing(found):
                raise MovedError
        is_old = first_run_ns is not None and source.modified_ns <= first_run_ns
        if is_left_out := is_old and not found.is_named:
            plan.left_out.append(found.path)
        was_copy = version(found.status) in copies
        # Logs often start with the same lines, so one that may be a log of its own is no backup.
        may_be_log = _may_be_worker(found) or (found.is_named and live is None)
        is_backup = not (is_left_out or may_be_log) and any(
            _is_backup(found, source, each, was_copy) for each in rotated if not each.may_be_live
        )
        if is_left_out or is_backup:
            source.is_copy = is_backup and not source.is_compressed and is_doubtful(origin, found)
            with Content(found.path, found.inode) as content:
                source.skip_to_end(content, source.size)
        plan.new.append(source)
    if live and any(found.path != origin for found in unknown):
        with Content(live.path, live.inode) as content:  # was it truncated while we compared?
            if not (live.is_compressed or live.is_in(content)):
                raise MovedError
    return plan


def _fingerprint(plan: Plan, unknown: Sequence[Found]) -> dict[Found, Source]:
    fresh = {}
    for found in unknown:
        source, problem = None, None
        try:
            if found.status.st_size >= (_SHORTEST_ARCHIVE if found.is_archive else 1):
                with Content(found.path, found.inode) as content:
                    source, problem = Source.at_start(found, content), content.problem
                    if found.path != found.origin and _is_being_shredded(found, content):
                        raise MovedError
        except PermissionError as error:
            problem = error.strerror
        if source and not (problem and quiet_seconds(found.status) < QUIET_SECONDS):
            fresh[found] = source
        elif problem:
            plan.unreadable.append((found, problem))
        else:
            plan.empty.append(found)
    return fresh


def _may_be_syncing(found: Found) -> bool:
    """Whether a file changed so lately that its writer may only be waiting for the disk."""
    return quiet_seconds(found.status) < QUIET_SECONDS + found.status.st_size / _SLOWEST_SYNC


def _is_held_as_copy(plan: Plan, found: Found, source: Source, other: Source) -> bool:
    """Whether a file is a copy of another source, for now.

    One that may be a log of its own is held only for as long as a rotation could take.
    """
    if _may_be_worker(found) and not _may_be_syncing(found):
        return False
    is_copy = _is_copy(found, source, other)
    plan.is_provisional |= is_copy and _may_be_worker(found)
    return is_copy


def _may_be_worker(found: Found) -> bool:
    """Whether a file such as web.2.log may be a log that shares only a banner with web.log."""
    return found.may_be_live and found.status.st_size < _LONGEST_BANNER and not is_dated(found.path)


def is_doubtful(origin: str, copy: Found) -> bool:
    """Whether a supposed copy's name could be another log's. If not, it may be appended to."""
    is_odd = rotated_form(origin, copy.path) and not is_backup_name(origin, copy.path)
    return bool(is_odd) or _may_be_worker(copy)


def _is_being_shredded(found: Found, content: Content) -> bool:
    """Whether logrotate's shred is filling a file with random bytes, or with three that repeat."""
    if content.is_compressed or not _may_be_syncing(found):
        return False
    head = content.read(0, SAMPLE)
    if len(head) >= _SHORTEST_PATTERN and head[3:] == head[:-3]:
        return b"\n" not in head and any(head)
    return "\ufffd" in head.decode(errors="replace") and len(zlib.compress(head)) > len(head)


def _set_twins_aside(plan: Plan, fresh: dict[Found, Source], placed: Sequence[Source]) -> None:
    """Of a file and its compressed form, keep the one that is known, or else the plain one."""
    kept = {uncompressed_name(source.path): source for source in placed}
    for found, source in sorted(fresh.items(), key=lambda pair: pair[1].is_compressed):
        twin = kept.setdefault(uncompressed_name(found.path), source)
        if twin is source or source.is_live:
            continue
        if source.may_be_live or twin.may_be_live:  # a log may begin again beside its archive
            is_twin = _is_held_as_copy(plan, found, source, twin)
        else:
            with Content(found.path, found.inode) as content:
                is_twin = twin.has_part_of_head(content)
        if is_twin:
            plan.copies.append(found)
            del fresh[found]


def _find_missing(
    plan: Plan,
    missing: Sequence[Source],
    fresh: dict[Found, Source],
    spares: Callable[[str], list[Found]],
    copies: Collection[int],
) -> None:
    """Give each missing source the oldest file that has its bytes, and take that from `fresh`.

    `copies` has the inode numbers of the files that were copies at the last look.
    """
    left = sorted(missing, key=lambda source: -source.offset)  # the surest first
    for test in (_has_all, _has_part):
        for source in [each for each in left if not each.is_archived]:
            candidates = [each for each in fresh if not _may_be_other_log(source, each)]
            if test is _has_all:
                candidates += _oddly_named(source, spares)
            else:  # a few bytes prove nothing, so the name or an earlier look must vouch for it
                candidates = [
                    each for each in candidates if not each.may_be_live or each.inode[1] in copies
                ]
            taken = {found.inode for _, found, _ in plan.moves}
            for found in (each for each in candidates if each.inode not in taken):
                with suppress(PermissionError), Content(found.path, found.inode) as content:
                    if test(source, found, content):
                        plan.moves.append((source, found, bool(content.read(source.offset, 1))))
                        left.remove(source)
                        fresh.pop(found, None)
                        break
    if left and any(quiet_seconds(found.status) < QUIET_SECONDS for found, _ in plan.unreadable):
        raise MovedError  # that file may be what we look for, once it is finished
    plan.lost = left


def _oddly_named(source: Source, spares: Callable[[str], list[Found]]) -> list[Found]:
    """List the files that no pattern knows, but that a source may have been renamed or copied to.

    The same bytes are not enough, because another log may start with the same lines.
    """
    stem = os.path.splitext(source.origin)[0]
    return [
        found
        for found in spares(os.path.dirname(source.origin))
        if source.has_inode_of(found)
        or (found.path.startswith((stem, source.path or stem)) and _may_be_copy(source, found))
    ]


def _may_be_copy(source: Source, found: Found) -> bool:
    """Whether having a source's bytes makes a file its copy, given its name and its times."""
    if source.offset - source.start >= _LONGEST_BANNER:
        return True
    if uncompressed_name(found.path) == uncompressed_name(source.path):
        return True
    if is_backup_name(source.origin, found.path):
        return True
    if not (source.is_live and (found.is_archive or is_derived_name(source.origin, found.path))):
        return False
    # A copy that was finished before the log was last read to its end has nothing to add.
    earliest_ns = source.live_ns - TICK_NS - _copying_ns(source.size)
    if (born_ns := found.born_ns) <= max(earliest_ns, 0):
        return False
    if found.is_archive:  # it is made later, and no program logs to one
        return True
    longest_ns = QUIET_SECONDS * 10**9 + _copying_ns(found.status.st_size)
    was_written_in_one_go = found.status.st_mtime_ns - born_ns <= longest_ns
    return was_written_in_one_go and not _is_newer_than_log(found, source)


def _is_newer_than_log(found: Found, source: Source) -> bool:
    """Whether a file was written to after the log had begun again."""
    live = regular_status(source.origin)
    return live is not None and found.status.st_mtime_ns > live.st_ctime_ns + TICK_NS


def _copying_ns(size: int) -> float:
    return size / _SLOWEST_SYNC * 10**9


def _may_be_other_log(source: Source, found: Found) -> bool:
    """Whether a file with a rotated name may be a log of its own, and not a source's new place."""
    if uncompressed_name(found.path) == uncompressed_name(source.path):
        return False
    if source.has_inode_of(found):
        return False
    if source.is_live:
        return _may_be_worker(found) and _is_newer_than_log(found, source)
    may_be_sibling = source.may_be_live or (found.is_named and not found.is_archive)
    has_log = source.live_ns or regular_status(source.origin)  # to have been rotated from
    return may_be_sibling and not has_log


def _has_all(source: Source, found: Found, content: Content) -> bool:
    status = found.status
    if found.path == source.origin and (not source.is_live or found.inode == source.inode):
        return False  # the log has begun again, perhaps with the same lines
    if not source.has_head(content):
        return False
    if source.is_done:  # a new file must not pass for it just by starting in the same way
        is_as_old = abs(status.st_mtime_ns - source.modified_ns) < _CLOCK_SLACK_NS
        if content.is_compressed:
            return status.st_size == source.size and (is_as_old or found.path == source.path)
        is_unpacked = found.path == uncompressed_name(source.path)
        return is_unpacked or status.st_mtime_ns == source.modified_ns
    has_tail = source.has_tail(content)
    if has_tail is None and content.problem and quiet_seconds(status) < QUIET_SECONDS:
        raise MovedError  # it is still being compressed
    return has_tail is True


def _has_part(source: Source, found: Found, content: Content) -> bool:
    """Whether a file is a copy that was made before the last lines that we read were written."""
    return (
        (source.is_live or not source.path or source.content is not None)
        and found.path != source.origin
        and found.status.st_mtime_ns < source.modified_ns + _CLOCK_SLACK_NS
        and source.has_part_of_head(content)
        and (source.has_tail(content) is None or not source.has_head(content))
    )


def _is_backup(found: Found, source: Source, other: Source, was_copy: bool) -> bool:
    """Whether a file was copied from another source: we saw it as a copy, or that has grown since.

    A later file of the log may have the same lines too, but it is never the older one.
    """
    if source.is_live or not (was_copy or source.modified_ns < _last_growth_ns(other)):
        return False
    if any(ours != theirs for ours, theirs in zip(source.head[:-1], other.head[:-1], strict=False)):
        return False
    with (
        suppress(PermissionError),
        Content(found.path, found.inode) as copy,
        Content(other.path, other.inode) as original,
    ):
        at = source.start
        while (data := copy.read(at, CHUNK)) and data == original.read(at, len(data)):
            at += len(data)
        return not data
    return False


def _last_growth_ns(source: Source) -> int:
    """Return when a source was last written to. A newer time counts only with a larger size."""
    status = regular_status(source.path)
    is_plain = not source.is_compressed and source.path == uncompressed_name(source.path)
    if status and is_plain and status.st_size > source.size:
        return max(status.st_mtime_ns, source.modified_ns)
    return source.modified_ns


def _is_copy(found: Found, source: Source, other: Source) -> bool:
    """Whether a rotated file has nothing but the first bytes of another source."""
    with Content(found.path, found.inode) as copy, Content(other.path, other.inode) as original:
        last = source.start if copy.is_compressed else max(source.size - SAMPLE, source.start)
        samples = ((at, copy.read(at, SAMPLE)) for at in (source.start, last))
        return all(data == original.read(at, len(data)) for at, data in samples)
