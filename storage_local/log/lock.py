"""The lock file. It admits one writer at a time, and tells watchers which topics have changed.

The file starts with a stamp of two random halves. A writer puts its own name in the first half
before it touches anything, so finding that name there means that nobody else has written since.
The second half changes when more than appends happened, and every cache must be dropped.
watch.py describes the rest of the file.
"""

import errno
import os
from collections.abc import Callable, Iterable
from time import monotonic

from ..io.file_writer import file_id
from ..io.fs import SECONDS_IN_PLACE, FileSystem, open_file_id
from ..io.threads import RLock
from .watch import TOKEN_AT, TOKEN_END, add_names

LOCK_FILE = "forebay.lock"

_HALF = 8


class WriterLock:
    """A re-entrant lock among threads and processes.

    `on_change(only_appends)` runs under the lock if another writer has held it since we did.
    """

    def __init__(self, fs: FileSystem, root: str, on_change: Callable[[bool], None]) -> None:
        self._fs = fs
        self._path = os.path.join(root, LOCK_FILE)
        self._on_change = on_change
        self._name = os.urandom(_HALF)
        self.threads = RLock()  # guards the fields below
        self._depth = 0
        self._fd = -1
        self._file_id: tuple[int, int] | None = None
        self._trusted_until = 0.0
        self._stamp: bytes | None = None
        self._token: bytes | None = None
        self._found: bytes | None = None  # the stamp and the token together, as last read
        #: The topics that watchers have been told of under this token. None if nobody watches.
        self._announced: set[str] | None = None
        self._reopen = False

    def __enter__(self) -> None:
        with self.threads:  # so that a KeyboardInterrupt cannot leave it held
            if not self._depth:
                try:
                    self._lock_file()
                except BaseException:
                    self._close_file()
                    raise
            self._depth += 1
            self.threads.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._depth -= 1
            if not self._depth and self._fd >= 0:
                self._fs.unlock(self._fd)
                if self._reopen:
                    self._close_file()
        except OSError:  # closing frees it too, and what was written must not look failed
            self.abandon()
        finally:
            self.threads.release()

    def announce_change(self) -> None:
        """Make other writers drop their caches. Call under the lock, before all but appends."""
        stamp = self._name + os.urandom(_HALF)
        self._stamp, self._found = self._write_stamp(stamp), None

    def is_watched(self) -> bool:
        return self._announced is not None

    def announce_topics(self, names: Iterable[str]) -> None:
        """Tell any watchers. Call with the lock held, before changing these topics."""
        if self._announced is not None and (fresh := set(names) - self._announced):
            try:
                add_names(self._fs, self._fd, fresh)
                self._announced |= fresh
            except OSError as error:
                self._empty_file(error)

    def reopen_next_time(self) -> None:
        """Close the file at the next unlock, and so drop every cache at the next lock."""
        self._reopen = True

    def close(self) -> None:
        with self.threads:
            self._close_file()

    def abandon(self) -> None:
        """Close without unlocking. In a forked child, unlocking would free the parent's lock."""
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.abandon()

    def _lock_file(self) -> None:
        self._open_and_lock()
        now = monotonic()
        if now >= self._trusted_until:
            if file_id(self._path) != self._file_id:  # the directory was emptied, moved or replaced
                self._close_file()
                self._open_and_lock()
            self._trusted_until = now + SECONDS_IN_PLACE
        found = self._fs.read_lock(self._fd, 0, TOKEN_END)
        if found != self._found:
            self._take_over(found)

    def _open_and_lock(self) -> None:
        if self._fd < 0:
            self._fd = self._fs.open_lock(self._path)
            self._file_id = open_file_id(self._fd)
        if not self._fs.try_lock(self._fd):
            self._fs.wait_for_lock(self._fd)

    def _take_over(self, found: bytes) -> None:
        stamp = self._name + found[_HALF:TOKEN_AT].ljust(_HALF, b"\0")
        token = found[TOKEN_AT:]
        if found[:TOKEN_AT] != self._stamp:
            if not any(found[:TOKEN_AT]):  # it was emptied, so any history may lie behind it
                stamp = self._name + os.urandom(_HALF)
            if self._write_stamp(stamp) is None:
                self._on_change(False)
                return
            self._on_change(stamp == self._stamp)
            self._stamp = stamp
        if token != self._token:
            self._token = token
            self._announced = set() if any(token) else None
        self._found = stamp + token

    def _write_stamp(self, stamp: bytes) -> bytes | None:
        """Write the stamp and return it, or None if the file had to be emptied instead."""
        try:
            self._fs.write_lock(self._fd, 0, stamp)
        except OSError as error:
            self._empty_file(error)
            return None
        return stamp

    def _empty_file(self, error: OSError) -> None:
        """Empty the file after a write failed for lack of space. Raise any other error.

        A full copy-on-write disk refuses every write, but we still need the lock to delete. An
        empty file needs no room, and tells writers and watchers that anything may have changed.
        """
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        os.ftruncate(self._fd, 0)
        self._stamp = self._token = self._found = self._announced = None

    def _close_file(self) -> None:
        self._stamp = self._token = self._found = None
        self._reopen = False
        try:
            if self._fd >= 0:  # closing is not enough while a forked child has the descriptor
                self._fs.unlock(self._fd)
        finally:
            self.abandon()
