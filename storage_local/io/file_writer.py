"""The system calls that every append or read makes. The compiled twin is file_writer.pyx.

Getting the GIL back from a busy application takes 5 ms. So the twin keeps the GIL through calls
that cannot wait for the disk, and gives it up at most once for all the writes of an append.
"""

import errno
import fcntl
import os
from collections.abc import Sequence

from . import Bytes
from .syncing import sync_file

#: The path of an existing file, a position, the bytes to put there, whether that position must be
#: the file's end, and whether to sync the file afterwards.
Write = tuple[str, int, Sequence[Bytes], bool, bool]
#: The stage at which a write failed, and its errno.
Failure = tuple[int, int]

OPENING, WRITING, SYNCING = range(3)

_IOV_MAX = 1024


class FileWriter:
    #: Set while getting the GIL back is slow. The twin then has the native worker do a small
    #: write, and gives up the GIL only if that takes over a millisecond, as on a stalled disk.
    keeps_gil = False

    def keep_log_open(self, keeping: bool) -> None:
        """Allow the compiled twin to keep a log open between appends that come back to back.

        It notices at once that the log was deleted or changed size, and within 32 writes that it
        was renamed. Pass False before any pause: an open file holds its disk space, and prevents
        unmounting.
        """

    def write_files(self, writes: Sequence[Write]) -> list[Failure | None]:
        """Do each write in turn. One that fails does not stop the rest."""
        return [_write_file(*write) for write in writes]


def _write_file(
    path: str, position: int, buffers: Sequence[Bytes], at_end: bool, sync: bool
) -> Failure | None:
    stage = OPENING
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if at_end and os.lseek(fd, 0, os.SEEK_END) != position:
                return stage, errno.ESTALE
            stage = WRITING
            _write_all(fd, position, buffers)
            if sync:
                stage = SYNCING
                sync_file(fd, data_only=True)
        finally:
            os.close(fd)
    except OSError as error:
        return stage, error.errno or errno.EIO
    return None


def _write_all(fd: int, position: int, buffers: Sequence[Bytes]) -> None:
    for start in range(0, len(buffers), _IOV_MAX):
        group = buffers[start : start + _IOV_MAX]
        end = position + sum(map(len, group))
        os.lseek(fd, position, os.SEEK_SET)
        position += os.writev(fd, group)
        while position < end:  # a short write; the next one finishes it or says why not
            position += os.pwrite(fd, b"".join(group)[position - end :], position)


def file_size(path: str) -> int | None:
    """Return a file's size, or None if there is no such file."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def file_id(path: str) -> tuple[int, int] | None:
    """Return the device and the inode that a path leads to, or None if it leads nowhere."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def read_file(path: str, position: int, size: int, recent: bool = False) -> bytes:
    """Read `size` bytes, or fewer if the file ends first.

    Set `recent` if the bytes are probably in the page cache. The twin then tries to keep the GIL.
    """
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO would block otherwise
    try:
        return os.pread(fd, size, position)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    """Lock a file without waiting. Return False if it is locked already."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_lock(fd: int, position: int, size: int) -> bytes:
    """Read from the lock file, whose first page every writer keeps in the cache."""
    return os.pread(fd, size, position)


def write_cached(fd: int, position: int, data: Bytes) -> None:
    """Write a few bytes to the page cache, in place of a write to mapped memory."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, position)
        position, rest = position + written, rest[written:]


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def create_files(paths: Sequence[str]) -> None:
    """Create an empty file at each path that has no file yet."""
    for path in paths:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666))
