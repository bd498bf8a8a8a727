"""The follower's loop: send what the files have gained, commit, and pause."""

import glob
import os
import signal
import stat
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import click
from attrs import Factory, evolve, frozen

from ...config.producer import OPTIONS
from ...errors import InvalidValueError
from ...producer import Producer
from ...transport.configure import configure
from ..lines import STDIN, BadLineError, check_input
from ..output import PREFIX, warn
from .content import CHUNK, Content, MovedError
from .names import Names, absolute_pattern, is_under
from .outputs import ClusterOutput, StoreOutput, default_position_dir, is_direct
from .positions import saved_fields
from .rotation import QUIET_SECONDS, quiet_seconds
from .source import Block, Source, version
from .tracker import Tracker

#: Sends lines, given their file's name and the first one's number.
Send = Callable[[Producer, list[bytes], str, int], None]

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
#: Looking at idle files may take this share of a core. With many files, the pause grows.
_IDLE_SHARE = 0.01
_SECONDS_TO_STOP = 5
#: While catching up, a kill costs at most this much work.
_SECONDS_BETWEEN_COMMITS = 0.25
# Settings with which a position could be saved for a line that was not stored.
_REFUSED = {"acks": (0,), "when_full": ("drop", "raise")}


@frozen
class Job:
    target: str
    topic: str
    files: tuple[str, ...]
    options: dict[str, Any]
    skips_bad_lines: bool = False
    olddir: str | None = None
    position_dir: str | None = None
    #: A rotated file that was last written before this time is from before the job.
    started_ns: int = Factory(time.time_ns)


def run_job(
    job: Job, send: Send, summarize: Callable[[Mapping[str, float], float], None]
) -> NoReturn:
    """Follow until a signal or an error. `summarize` gets the producer's metrics and the time."""
    _check(job)
    # Starting Python takes a while, and a log may be rotated meanwhile.
    job = evolve(job, started_ns=time.time_ns() - time.process_time_ns())
    # glibc keeps free memory up to twice the largest block that was freed. Without this block, it
    # hands back each chunk's memory, and the next chunk pays a fault for every page.
    bytes(16 * CHUNK)
    stop, started = _Stop(), time.perf_counter()
    with ExitStack() as stack:
        follower = Follower(stack, job, send, lambda: stop.signal is not None)
        while stop.signal is None:
            stop.sleep(follower.step())
        follower.finish()
        signal.alarm(0)  # all is committed, and closing has its own limits
    summarize(follower.producer.metrics(), time.perf_counter() - started)
    sys.exit(128 + stop.signal)


def _check(job: Job) -> None:
    if not job.files or STDIN in job.files:
        raise click.UsageError("--follow needs files: standard input has no position to save")
    is_cluster = is_direct(job.target, job.options)
    if job.position_dir is not None and not is_cluster:
        raise click.UsageError("--position-dir is for a cluster; a store or a spool has its own")
    for name, values in _REFUSED.items():
        if job.options.get(name) in values:
            raise click.UsageError(
                f"--follow cannot use {name}={job.options[name]}: it loses lines"
            )
    for path in filter(os.path.exists, job.files):
        check_input(path)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InvalidValueError(f"{path}: --follow needs a regular file, not a pipe or device")


def _check_outside(store: str, files: tuple[str, ...]) -> None:
    """Refuse files in the store's directory, where nothing is followed."""
    directory = os.path.expanduser(store.removeprefix("commitlog:"))
    for text in files:
        if directory and is_under(absolute_pattern(text), directory):
            raise click.UsageError(
                f"{text} is inside {directory!r}, where the records go; "
                "give the store a directory of its own"
            )


class _Stop:
    """Notes Ctrl-C and SIGTERM. A second signal, or a stop that takes too long, ends it all.

    That is safe at any moment, as kill -9 is.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, self._handle)

    def sleep(self, seconds: float) -> None:
        while seconds > 0 and self.signal is None:
            time.sleep(min(seconds, 0.25))
            seconds -= 0.25

    def _handle(self, number: int, _: object) -> None:
        if self.signal is not None:
            os.write(2, b"forebay: stopped while waiting; the next run goes on from there\n")
            os._exit(128 + self.signal)
        self.signal = number
        signal.alarm(_SECONDS_TO_STOP)


class Follower:
    """One run of a job. `stack` closes it."""

    def __init__(
        self, stack: ExitStack, job: Job, send: Send, is_stopping: Callable[[], bool]
    ) -> None:
        patterns = [absolute_pattern(each) for each in job.files]
        target = str(configure(job.target, job.options)[0])  # kafka:// alone needs the options
        if not is_direct(target, job.options):
            _check_outside(str(job.options.get("spool") or target), job.files)
        common = stack, target, job.topic, patterns, job.options
        self._output = output = (
            ClusterOutput(*common, job.position_dir or default_position_dir())
            if is_direct(target, job.options)
            else StoreOutput(*common)
        )
        self.producer, saved = output.producer, output.positions
        names = Names(patterns, job.olddir, output.own_directories)
        for text, pattern in zip(job.files, patterns, strict=True):
            if not any(map(os.path.isfile, glob.iglob(pattern, recursive=True))):
                warn(f"waiting for {text}: there is no such file yet")
        self._tracker = Tracker(
            names, saved.sources, saved.last_look, saved.is_known, job.started_ns
        )
        stack.callback(self._tracker.close)
        self._send, self._is_stopping = send, is_stopping
        self._skips_bad_lines = job.skips_bad_lines
        self._max_line = job.options.get("max_request_size", OPTIONS["max_request_size"].default)
        self._uncommitted = self._read_in_step = 0
        #: Since when each rotated file's unfinished last line has held up the next file.
        self._holding_since: dict[Source, float] = {}
        self._idle_cost = self._commit_at = 0.0

    def step(self) -> float:
        """Send and commit what the files have now. Return how long to pause."""
        tracker, started = self._tracker, time.thread_time()
        due = tracker.due()
        cost = time.thread_time() - started
        if not tracker.is_ready:
            return _SHORTEST_PAUSE
        if tracker.has_changed:
            self._commit()
        held: set[str] = set()
        self._read_in_step = 0
        self._commit_at = time.monotonic() + _SECONDS_BETWEEN_COMMITS
        try:
            for source, status in due:
                if self._is_stopping():
                    break
                if source.origin not in held and not self._read(source, status):
                    held.add(source.origin)
        except BadLineError as error:
            self._commit()
            self._output.wait()
            if error.is_skippable:
                raise InvalidValueError(f"{error}; --skip-bad-lines goes past it") from None
            raise
        if tracker.has_changed:
            self._commit()
        self._output.wait()
        if self._read_in_step >= CHUNK:
            return 0.0
        # One slow look, as after a rotation, must not hold up the lines that follow it.
        cheaper, self._idle_cost = min(cost, self._idle_cost), cost
        return min(max(cheaper / _IDLE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def finish(self) -> None:
        """End a run that was asked to stop, and say which lines are left for the next."""
        self._commit()  # the time of the last look tells a later copy from a file that was there
        self._output.wait()
        for source in self._tracker.sources:
            if source.awaits_ending and source.path and not source.is_done:
                warn(f"{source.path}: the last line has no ending yet, and waits for the next run")

    def _commit(self) -> None:
        tracker = self._tracker
        self._output.commit(saved_fields(tracker.sources + tracker.absent, tracker.last_look))
        tracker.has_changed, self._uncommitted = False, 0
        self._commit_at = time.monotonic() + _SECONDS_BETWEEN_COMMITS

    def _read(self, source: Source, status: os.stat_result) -> bool:
        """Send a source's new lines. Return whether its log's later files may be read."""
        tracker = self._tracker
        try:
            if source.is_live and status.st_ino != source.inode[1]:
                raise MovedError
            if source.has_outgrown_copy(status):
                raise MovedError
            if source.is_done and not (source.offset and status.st_size > source.size):
                if not source.has_head(tracker.open(source)):
                    raise MovedError
                source.seen = version(status)
                return True
            return self._read_open(source, status, tracker.open(source))
        except MovedError:
            tracker.needs_scan = True
            source.seen = None
            return False
        except PermissionError as error:
            if error.filename != source.path:
                raise
            tracker.warn_once(f"{source.path}: cannot be read: {error.strerror}")
            source.seen = version(status)
            return True
        finally:
            tracker.release(source)

    def _read_open(self, source: Source, status: os.stat_result, content: Content) -> bool:
        tracker, size, is_compressed = self._tracker, status.st_size, content.is_compressed
        is_quiet = quiet_seconds(status) >= QUIET_SECONDS
        is_rotated = tracker.has_successor(source)
        is_final = is_compressed or (is_rotated and is_quiet)
        if not (is_compressed or source.is_in(content)):
            raise MovedError  # before its size is forgotten, which tells how much may be lost
        source.size, source.modified_ns, source.is_done = size, status.st_mtime_ns, False
        source.awaits_ending = False
        while not source.is_done and (block := source.next_block(size, is_final, self._max_line)):
            self._send_block(source, block)
            if self._output.is_commit_due(self._uncommitted) or time.monotonic() > self._commit_at:
                self._commit()
            if self._is_stopping():
                return False
        if is_compressed:
            if (problem := content.problem) and not is_quiet:
                return False  # it is still being written
            if problem:
                warn(f"{source.path}: lost the lines after line {source.lines_sent:,}: {problem}")
            source.is_done = tracker.has_changed = True
        elif size > source.offset and not source.is_done:
            source.awaits_ending = not source.is_skipping
            if is_rotated and not is_final:  # its writer may yet finish the last line
                since = self._holding_since.setdefault(source, time.monotonic())
                return time.monotonic() - since > QUIET_SECONDS + 1
            if source.may_end_at_cr(content.read(source.start, CHUNK)[:-2]):
                tracker.warn_once(f"{source.path} has CRs but no LF yet; waiting for a line's end")
        self._holding_since.pop(source, None)
        source.seen = version(status)
        if source.is_live:
            source.live_ns = tracker.look_ns
        return True

    def _send_block(self, source: Source, block: Block) -> None:
        self._tracker.has_changed = True
        if block.error is not None:
            if not self._skips_bad_lines:
                raise block.error
            source.is_done = block.end == 0  # it is not text at all
            warn(f"{block.error}; skipped the {'file' if source.is_done else 'line'}")
        lines, number = block.lines, source.lines_sent + 1
        while lines:
            try:
                self._send(self.producer, lines, source.path or source.origin, number)
                break
            except BadLineError as error:
                if not (error.is_skippable and self._skips_bad_lines):
                    source.advance(block, error.number - source.lines_sent - 1)
                    raise
                # Our warnings may go to a followed file, and then each would cause another.
                if not lines[error.number - number].startswith(PREFIX.encode()):
                    warn(f"{error}; skipped the line")
                lines, number = lines[error.number - number + 1 :], error.number + 1
        source.advance(block)
        self._uncommitted += block.end - block.first
        self._read_in_step += block.end - block.first
