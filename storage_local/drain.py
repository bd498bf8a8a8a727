"""The steps of an append that run for every drain. The compiled twin is drain.pyx.

Getting the GIL back from a busy application takes 5 ms, so the twin gives it up only once, for
all the writes. Nothing is decided here.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Sequence

from .records.header import HEADER_SIZE, LENGTH_END, Bytes

#: A file that exists, a position, the bytes to put there, whether that position must be the
#: file's end, and whether to sync the file afterwards.
Write = tuple[str, int, Sequence[Bytes], bool, bool]
#: How far a failed write got, and its errno.
Failure = tuple[int, int]
#: A batch's size, last offset and largest timestamp.
Summary = tuple[int, int, int]

OPENING, WRITING, SYNCING = range(3)

_IOV_MAX = 1024
_BASE_OFFSET = struct.Struct(">q")
_OFFSET_AND_LENGTH = struct.Struct(">qi")
_DELTA_AND_TIME = struct.Struct(">23xi8xq")


def number_batches(batches: Sequence[bytearray | memoryview], offset: int) -> list[Summary]:
    """Give consecutive batches their base offsets, from `offset` on."""
    summaries = []
    for batch in batches:
        if len(batch) < HEADER_SIZE:
            raise ValueError("a batch is shorter than its header")
        _BASE_OFFSET.pack_into(batch, 0, offset)
        delta, timestamp = _DELTA_AND_TIME.unpack_from(batch)
        summaries.append((len(batch), offset + delta, timestamp))
        offset += delta + 1
    return summaries


def summarize_batches(data: bytes, offset: int) -> list[Summary]:
    """The whole batches that open `data` and follow on from `offset`. CRCs are not checked."""
    summaries = []
    at = 0
    while len(data) - at >= HEADER_SIZE:
        base_offset, length = _OFFSET_AND_LENGTH.unpack_from(data, at)
        delta, timestamp = _DELTA_AND_TIME.unpack_from(data, at)
        size = LENGTH_END + length
        if base_offset != offset or delta < 0 or not HEADER_SIZE <= size <= len(data) - at:
            break
        summaries.append((size, offset + delta, timestamp))
        offset += delta + 1
        at += size
    return summaries


def file_size(path: str) -> int | None:
    """None if there is no such file."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def read_file(path: str, position: int, size: int, recent: bool = False) -> bytes:
    """Fewer than `size` bytes means that the file ends there. `recent` bytes should be cached."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # or a FIFO would hang us
    try:
        return os.pread(fd, size, position)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    """Lock a file, unless it is locked already."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def create_files(paths: Sequence[str]) -> None:
    """Make each an empty file, unless there is a file already."""
    for path in paths:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666))


class FileWriter:
    #: Set while getting the GIL back is slow. The twin then has another thread do a small write,
    #: and gives up the GIL only if that takes over a millisecond, as on a stalled disk.
    keeps_gil = False

    def keep_log_open(self, keeping: bool) -> None:
        """While appends come back to back, the twin need not open the same log for each.

        Say False before any pause: an open file holds its disk space, and prevents unmounting.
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
                os.fdatasync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        return stage, error.errno or errno.EIO
    return None


def _write_all(fd: int, position: int, buffers: Sequence[Bytes]) -> None:
    for start in range(0, len(buffers), _IOV_MAX):
        group = buffers[start : start + _IOV_MAX]
        end = position + sum(map(len, group))
        position += os.pwritev(fd, group, position)
        while position < end:  # a short write; the next one finishes it or says why not
            position += os.pwrite(fd, b"".join(group)[position - end :], position)
