"""Keeps a source for every file of a job, while files grow, move, are copied and disappear."""

import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from attrs import evolve

from ..output import counted, warn
from .content import Content, MovedError
from .first_rotation import FileId, LastLook, numbered_forms
from .names import (
    Found,
    Names,
    all_files,
    numbered_logs,
    regular_status,
    rotated_form,
    uncompressed_name,
)
from .rotation import QUIET_SECONDS, Plan, is_doubtful, plan_log, quiet_seconds
from .source import Source, version

#: How long a file that has lost its name is still read after its last change.
_SECONDS_TO_KEEP_NAMELESS = 60.0
_MOST_OPEN = 8192
_NO_COPY = "it was truncated, replaced or deleted, and no rotated copy was found"
_FROM_START = "the file is read from its start"


class Tracker:
    """`is_known` tells whether an earlier run has followed a log."""

    def __init__(
        self,
        names: Names,
        sources: Iterable[Source],
        last_look: LastLook,
        is_known: Callable[[str], bool],
        started_ns: int,
    ) -> None:
        #: Each log's sources are in the order in which they were written.
        self.sources: list[Source] = []
        #: The saved sources whose directories have had no files since the start.
        self.absent = list(sources)
        self.last_look = last_look
        #: When the latest call of `due` began.
        self.look_ns = 0
        #: Set when there is something new to save.
        self.has_changed = True
        self.needs_scan = True
        self._names = names
        self._is_known = is_known
        self._started_ns = started_ns
        #: The logs that have yet to get their first look. None before the first scan.
        self._unseen: set[str] | None = None
        #: The version of each file that has no source, such as an empty one.
        self._waiting: dict[str, tuple[int, int, int]] = {}
        #: By log: the versions of the files that were copies at the last look.
        self._copies: dict[str, set[tuple[int, int, int]]] = {}
        self._left_out: list[str] = []
        #: Whether a log that was empty is gone, with all the files beside it.
        self._awaits_volume = False
        #: The logs with a source that has yet to be found again. Their later lines must wait.
        self._unsettled: set[str] = set()
        self._warned: set[str] = set()
        self._open: set[Source] = set()
        self._most_open = _open_file_budget()
        for source in self.absent:
            if source.is_live and not source.live_ns and source.size <= source.offset:
                source.live_ns = last_look.time_ns  # an older position has only this time
            names.learn(source.origin, source.path, source.modified_ns, source.live_ns)

    @property
    def is_ready(self) -> bool:
        """Whether the files that were there before the job have been told from new ones."""
        return self._unseen is not None and not self._unseen

    def due(self) -> list[tuple[Source, os.stat_result]]:
        """Return the sources that may have something to read, in the order to read them in."""
        self.look_ns = began_ns = time.time_ns()
        if self.needs_scan or self._names.may_have_changed() or self._has_waiting_changed():
            self._scan()
        if not (self.needs_scan or self._awaits_volume):
            self.last_look = evolve(self.last_look, time_ns=began_ns)
        due = []
        # Newest first: then a line seen in a new file implies those before it in the old one.
        for source in reversed(self.sources):
            if source.is_done and not source.is_live:
                continue
            content = source.content
            try:
                if content is None or source.is_live:
                    status = os.stat(source.path)
                else:
                    status = os.fstat(content.fd)
            except OSError:
                self.needs_scan = True
                self._unsettled.add(source.origin)
                continue
            if (status.st_ino, status.st_size, status.st_ctime_ns) != source.seen:
                due.append((source, status))
            elif source.is_live:
                source.live_ns = began_ns
            elif content is not None and not (status.st_nlink and source.path):
                self._let_go(source, status)
        due = [pair for pair in reversed(due) if pair[0].origin not in self._unsettled]
        rank = self._names.rank
        due.sort(key=lambda pair: (rank(pair[0].origin) or 0, pair[0].origin, pair[0].is_live))
        return due

    def open(self, source: Source) -> Content:
        """Open a source's file. Raises MovedError if it is not there."""
        if source.content is None:
            source.content = Content(source.path, source.inode)
        return source.content

    def release(self, source: Source) -> None:
        """Keep a file open if there is room, so that its last lines outlast its deletion."""
        content = source.content
        has_room = source in self._open or len(self._open) < self._most_open
        if content is not None and has_room and not content.is_compressed:
            self._open.add(source)
        else:
            self._close(source)

    def has_successor(self, source: Source) -> bool:
        """Whether a file has been rotated, and the program has begun to write the next."""
        if source.is_live or source.may_be_live or not source.path:
            return not source.path
        status = regular_status(source.origin)
        return status is not None and status.st_size > 0

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def close(self) -> None:
        for source in self.sources:
            self._close(source)

    def _close(self, source: Source) -> None:
        source.close()
        self._open.discard(source)

    def _let_go(self, source: Source, status: os.stat_result) -> None:
        if quiet_seconds(status) > _SECONDS_TO_KEEP_NAMELESS:
            self._close(source)
            source.seen = None
            if not source.path:
                self.sources = [each for each in self.sources if each is not source]
                self.has_changed = True

    def _has_waiting_changed(self) -> bool:
        try:
            return any(version(os.stat(path)) != seen for path, seen in self._waiting.items())
        except OSError:
            return True

    def _scan(self) -> None:
        """Match the sources with the files. A log whose files are on the move waits its turn."""
        self.needs_scan = False
        self._drop_false_copies()
        files = self._names.find()
        if self._unseen is None:
            self._unseen = {f.origin for f in files.values() if not self._is_known(f.origin)}
        self._take_up_absent(files)
        numbered = numbered_logs(files.values())
        by_inode = {f.inode: f for f in sorted(files.values(), key=lambda f: f.path == f.origin)}
        placed, missing, unknown = defaultdict(list), defaultdict(list), defaultdict(list)
        claimed = set()
        for source in self.sources:
            if source.path in numbered:
                source.origin = source.path
            if source.inode not in claimed and self._place(source, by_inode.get(source.inode)):
                placed[source.origin].append(source)
                claimed.add(source.inode)
            else:
                missing[source.origin].append(source)
        for inode, found in by_inode.items():
            if inode not in claimed:
                unknown[found.origin].append(found)

        @cache
        def spares(directory: str) -> list[Found]:
            others = (each for each in all_files(directory) if each.inode not in by_inode)
            return [each for each in others if each.inode not in claimed]

        self._waiting, self._unsettled = {}, set(missing)
        self._unseen &= unknown.keys()
        logs = {*missing, *unknown}
        textless = {*logs, *self.last_look.empty} - {*placed, *missing, *self._unseen}
        for log in sorted(textless):
            if self._has_learned_name(log, unknown[log], spares):
                self.needs_scan = True
                logs.discard(log)
        plans = []
        for log in sorted(logs):
            try:
                parts = placed[log], missing[log], unknown[log]
                since_ns = self._started_ns if log in self._unseen else None
                plans.append(plan_log(log, *parts, spares, since_ns, self._copies.get(log, ())))
            except MovedError:
                self.needs_scan = True
        # A listing made during a rotation can miss a file, so it counts only if it is repeated.
        changed = _changed_logs(files, self._names.find()) if plans else set()
        self.needs_scan |= bool(changed)
        for plan in plans:
            try:
                if plan.origin not in changed:
                    self._apply(plan, placed[plan.origin])
            except MovedError:
                self.needs_scan = True
        self._note_empty_logs(files)
        if left_out := self._left_out:
            files_left = counted(len(left_out), "rotated file")
            warn(f"not sending {files_left} from before this first run, such as {left_out[-1]}")
            self._left_out = []

    def _drop_false_copies(self) -> None:
        """Forget each supposed copy that has grown, and what was learned from its name.

        If a pattern names such a file, the scan then finds it as a new one.
        """
        for source in [each for each in self.sources if _is_false_copy(each)]:
            dropped = [source]
            if form := rotated_form(source.origin, source.path):
                self._names.forget(source.origin, form)
                dropped = [
                    each
                    for each in self.sources
                    if each.origin == source.origin
                    and form.fullmatch(os.path.basename(uncompressed_name(each.path)))
                ]
            for each in dropped:
                self._close(each)
            self.sources = [each for each in self.sources if each not in dropped]
            self.has_changed = True
            if source.lines_sent:
                warn(
                    f"{source.origin}: lines may be lost: it was truncated or replaced, and "
                    f"{source.path or 'a deleted file'} is not its copy but another log"
                )

    def _has_learned_name(
        self, log: str, files: list[Found], spares: Callable[[str], list[Found]]
    ) -> bool:
        """Look for the rotated files of a log that has no source. Warn if any may be missed."""
        look, live = self.last_look, next((found for found in files if found.path == log), None)
        if look.is_untouched(live):
            return False
        others = spares(os.path.dirname(log))
        same = look.same_files(log, others)
        if same and look.is_rotation(log, same[0]):
            return self._names.learn(log, same[0].path, same[0].status.st_mtime_ns, look.time_ns)
        # A log that is rotated to names of a known form is not rotated to its neighbours' too.
        alike = numbered_forms(log, others) if files in ([], [live]) else []
        if suspects := sorted(look.written_since(same + alike)):
            self.warn_once(
                f"{log}: lines may be lost: it may have been rotated to {', '.join(suspects)}; "
                "if so, send those lines with `forebay produce`"
            )
        elif live and files == [live] and look.was_replaced(live):
            self.warn_once(f"{log}: any lines written from its start are lost: {_NO_COPY}")
        return False

    def _note_empty_logs(self, files: dict[str, Found]) -> None:
        with_text = {source.origin for source in self.sources}
        empty = {
            path: FileId.of(found)
            for path, found in files.items()
            if path == found.origin and path not in with_text
        }
        if self.needs_scan:  # a rotation may be under way
            empty |= {log: f for log, f in self.last_look.empty.items() if log not in with_text}
        gone = self.last_look.empty.keys() - files.keys()
        gone = {log for log in gone if self._names.rank(log) is not None}
        bare = _bare_directories(set(map(os.path.dirname, gone)))
        unmounted = [log for log in gone if os.path.dirname(log) in bare]
        empty |= {log: self.last_look.empty[log] for log in unmounted}
        self._awaits_volume = bool(unmounted)
        self.has_changed |= empty != self.last_look.empty
        self.last_look = evolve(self.last_look, empty=empty)

    def _take_up_absent(self, files: dict[str, Found]) -> None:
        """Look for the saved sources, except where a volume may have yet to be mounted.

        To give those up would send their files again. But a directory that only a wildcard named,
        such as a container's, has gone for good if other files are there.
        """
        if not self.absent:
            return
        homes = {os.path.dirname(found.origin) for found in files.values()}
        bare = _bare_directories({os.path.dirname(each.origin) for each in self.absent} - homes)
        sources, self.absent = self.absent, []
        for source in sources:
            directory = os.path.dirname(source.origin)
            if directory in bare and (not files or self._names.rank(source.origin) is not None):
                self.absent.append(source)
                self.warn_once(
                    f"the files in {directory} are gone: any lines written since the last run "
                    "are lost, unless the files come back"
                )
            else:
                self.sources.append(source)

    def _place(self, source: Source, found: Found | None) -> bool:
        """Check that a source's inode still has its bytes, and note the name that it has now."""
        if found is None:
            status = regular_status(source.path)  # it may have a name that no pattern knows
            if status is None or (status.st_dev, status.st_ino) != source.inode:
                return False
            found = Found(source.path, source.origin, False, status)
        if found.path != source.path and not source.has_inode_of(found):
            return False
        is_unchanged = (found.status.st_size, found.status.st_mtime_ns) == (
            source.size,
            source.modified_ns,
        )
        # Each rotation renames every archive, and there may be hundreds.
        if version(found.status) != source.seen and not (source.is_done and is_unchanged):
            try:
                born_ns = found.born_ns
                with Content(found.path, found.inode) as content:
                    is_whole = content.is_compressed and source.is_compressed
                    if not (source.has_head(content) if is_whole else source.is_in(content)):
                        return False
                if is_whole and not _is_same_archive(source, found):
                    return False
                source.born_ns = born_ns
            except MovedError:
                self.needs_scan = True
            except PermissionError:
                pass  # reading it will say so
        if source.path != found.path:
            source.is_copy &= found.path != found.origin
            source.path, source.origin, self.has_changed = found.path, found.origin, True
            source.may_be_live = False
        if source.size > source.offset and not (source.is_live or source.is_done):
            source.seen = None  # its last line may have waited for the next file to begin
        return True

    def _apply(self, plan: Plan, placed: list[Source]) -> None:
        for source, found, has_more in plan.moves:
            self._move(source, found, has_more)
            if self._names.learn(plan.origin, found.path, found.status.st_mtime_ns, source.live_ns):
                self.needs_scan = True
                return  # later files may have such names too, and they come before the live one
        is_reported = False
        for source in plan.lost:
            is_reported |= self._lose(source)
        survives = placed or plan.moves or any(source.content for source in plan.lost)
        if plan.lost and not (survives or is_reported) and any(not s.is_live for s in plan.new):
            warn(
                f"{plan.origin}: lines may be lost: it was rotated so often that none of the "
                "files that were seen before is left"
            )
        known = (*placed, *plan.lost, *(source for source, _, _ in plan.moves))
        empty_ns = self.last_look.time_ns if plan.origin in self.last_look.empty else 0
        live_ns = max((source.live_ns for source in known), default=empty_ns)
        for source in plan.new:
            source.live_ns = live_ns
            self._names.learn(plan.origin, source.path, source.modified_ns, live_ns)
        self.sources += plan.new
        self.needs_scan |= plan.is_provisional
        self._left_out += plan.left_out
        self.has_changed |= bool(plan.new)
        self._copies.pop(plan.origin, None)
        if plan.copies:
            self._copies[plan.origin] = {version(found.status) for found in plan.copies}
        for found in plan.empty + plan.copies:
            self._waiting[found.path] = version(found.status)
        for found, problem in plan.unreadable:
            self._waiting[found.path] = version(found.status)
            if quiet_seconds(found.status) < QUIET_SECONDS:  # logrotate may be making it
                self.needs_scan = True
            else:
                self.warn_once(f"{found.path}: cannot be read: {problem}")
        assert self._unseen is not None
        self._unseen.discard(plan.origin)
        self._unsettled.discard(plan.origin)

    def _move(self, source: Source, found: Found, has_more: bool) -> None:
        self.has_changed = True
        with Content(found.path, found.inode) as content:
            size = os.fstat(content.fd).st_size  # a copy may have been listed before it was whole
            if content.is_compressed and _is_still_open(source):
                # The program may still write to the deleted original, so go on reading that. Once
                # we are past the end of the archive, it can be taken as sent.
                source.path, source.seen = "", None
                self.needs_scan |= has_more
                if not has_more and (archive := Source.at_start(found, content)):
                    archive.origin, source.is_archived = source.origin, True
                    archive.skip_to_end(content, size)
                    self.sources.append(archive)
                return
            self._close(source)
            if source.is_done or not (has_more or content.problem):  # a copy may even be shorter
                source.skip_to_end(content, size)
            source.is_compressed = content.is_compressed
        if source.is_compressed:
            source.is_copy = False
        elif source.is_live and found.path != source.path:
            source.is_copy = is_doubtful(source.origin, found) and not source.has_inode_of(found)
        source.born_ns = found.born_ns
        source.may_be_live &= source.path == found.path
        source.path, source.inode, source.seen = found.path, found.inode, None
        source.size, source.modified_ns = size, found.status.st_mtime_ns

    def _lose(self, source: Source) -> bool:
        """Deal with a source whose file is gone. Return whether lines were reported as lost."""
        # Among numbered logs such as web.1.log, there is no web.log that could have been rotated.
        is_log = source.is_live or (source.may_be_live and not os.path.exists(source.origin))
        starts_again = is_log and regular_status(source.path) is not None
        if source.content is not None and _is_still_open(source):
            if starts_again and not os.fstat(source.content.fd).st_nlink:
                warn(f"{source.path}: it was replaced; {_FROM_START}")
            if source.path:
                source.path, source.seen, self.has_changed = "", None, True
            return False
        self._close(source)
        self.sources.remove(source)
        self.has_changed = True
        where = f"after line {source.lines_sent:,}" if source.lines_sent else "from its start"
        if source.is_done:
            return False
        cause = f"{_NO_COPY}; {_FROM_START}" if starts_again else _NO_COPY
        if source.is_compressed or source.size > source.offset:
            left = counted(source.size - source.offset, "byte")
            amount = "the lines" if source.is_compressed else f"at least {left}"
            warn(f"{source.path or source.origin}: lost {amount} {where}: {cause}")
        elif source.is_live or starts_again:
            warn(f"{source.path}: any lines written {where} are lost: {cause}")
        else:
            return False
        return True


def _bare_directories(directories: set[str]) -> set[str]:
    """Return those that are missing or have no files, as before a volume is mounted."""
    return {each for each in directories if next(all_files(each), None) is None}


def _is_same_archive(source: Source, found: Found) -> bool:
    """Whether a compressed file is the one that was read, or that one with more added."""
    return found.status.st_size == source.size or source.is_live


def _is_false_copy(source: Source) -> bool:
    """Whether a supposed copy has grown. A later copy that is written over it has other bytes."""
    if not source.is_copy:
        return False
    if source.content is not None:
        return source.has_outgrown_copy(os.fstat(source.content.fd)) and _is_still_open(source)
    status = regular_status(source.path)
    if status is None or not source.has_outgrown_copy(status):
        return False
    try:
        with Content(source.path, source.inode) as content:
            return source.is_in(content)
    except MovedError:
        return False
    except PermissionError:
        return True


def _is_still_open(source: Source) -> bool:
    return source.content is not None and source.is_in(source.content)


def _changed_logs(before: dict[str, Found], after: dict[str, Found]) -> set[str]:
    def places(files: dict[str, Found]) -> set[tuple[str, str, tuple[int, int]]]:
        return {(found.origin, path, found.inode) for path, found in files.items()}

    return {origin for origin, _, _ in places(before) ^ places(after)}


def _open_file_budget() -> int:
    """Raise the limit on open files if that is allowed, and return how many logs may stay open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_OPEN if hard == resource.RLIM_INFINITY else min(hard, 2 * _MOST_OPEN)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return _MOST_OPEN if soft == resource.RLIM_INFINITY else min(max(soft - 64, 0) // 2, _MOST_OPEN)
