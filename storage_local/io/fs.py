"""Every file operation of the store, as a method of one object that tests can replace.

Files are named by path and closed again at once, except under `keep_log_open`. So the lock file is
the only one that stays open, however many partitions there are. Nothing is written through a
symbolic link.
"""

import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import DiskError, SyncError, disk_error
from . import Bytes, file_writer, threads
from .file_writer import SYNCING, Failure, FileWriter
from .syncing import sync_file

#: The temporary file of `replacing`. Its name must not clash with a user's files in the directory.
TEMPORARY = "forebay.draft"
#: The file that marks a store as a spool.
SPOOL_SETTINGS = "spool/spool.json"
#: For this long, an open file is trusted to be still at its path. Deleting a store takes longer,
#: and asking each time would slow batches of one record by a fifth.
SECONDS_IN_PLACE = 100e-6
_FINE_TICK_MS, _COARSE_TICK_MS = 100, 3000


class FileSystem(FileWriter):
    """The real file system. Methods raise OSError, except that a failed sync is a SyncError."""

    read = staticmethod(file_writer.read_file)
    size = staticmethod(file_writer.file_size)
    create_files = staticmethod(file_writer.create_files)
    try_lock = staticmethod(file_writer.try_lock)
    read_lock = staticmethod(file_writer.read_lock)
    unlock = staticmethod(file_writer.unlock)

    def open_lock(self, path: str) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    def wait_for_lock(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX)

    def write_lock(self, fd: int, position: int, data: bytes) -> None:
        while data:
            written = os.pwrite(fd, data, position)
            position, data = position + written, data[written:]

    def modified_ms(self, path: str) -> int:
        return os.stat(path).st_mtime_ns // 1_000_000

    def names(self, directory: str) -> list[str]:
        """List a directory. A missing directory counts as empty."""
        try:
            return os.listdir(directory)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def create(self, path: str) -> None:
        """Create an empty file, unless there is a file already."""
        file_writer.create_files([path])

    def truncate(self, path: str, size: int) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            os.ftruncate(fd, size)
        finally:
            os.close(fd)

    def sync(self, path: str) -> None:
        """Make a file's bytes, or a directory's names, survive power loss."""
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            sync_file(fd)
        except OSError as error:
            error.filename = path
            raise disk_error(error, SyncError) from error
        finally:
            threads.close(fd)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        """Remove a file, a link or an empty directory, if it is there."""
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                os.rmdir(path)
            else:
                os.unlink(path)

    def make_directory(self, path: str) -> None:
        """Make a directory, unless there is one already."""
        try:
            os.mkdir(path, allowed_mode(os.path.dirname(path)))
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                raise DiskError(f"{path}: a file or a link is where a directory belongs") from None

    # The rest is built from the operations above, so a replacement need not override it.

    def write(self, path: str, position: int, buffers: Sequence[Bytes], sync: bool = False) -> None:
        if failure := self.write_files([(path, position, buffers, False, sync)])[0]:
            raise write_error(path, failure)

    def replace(self, path: str, data: bytes) -> None:
        with self.replacing(path) as temporary:
            self.write(temporary, 0, [data])

    @contextmanager
    def replacing(self, path: str) -> Iterator[str]:
        """Yield the path of an empty file to fill, and then rename it to `path`.

        Even after power loss, `path` is either the old file or the whole new one.
        """
        temporary = os.path.join(os.path.dirname(path), TEMPORARY)  # the store's lock guards it
        self.remove(temporary)
        self.create(temporary)
        try:
            yield temporary
            self.sync(temporary)
            self.rename(temporary, path)
        except (OSError, DiskError):
            with suppress(OSError):  # the disk may be full
                self.remove(temporary)
            raise

    def remove_tree(self, path: str) -> None:
        if not os.path.islink(path):
            for name in self.names(path):
                self.remove_tree(os.path.join(path, name))
        self.remove(path)


def allowed_mode(directory: str) -> int:
    """Return the most permissions that we may give to what we make in a directory.

    A spool's directory may have to stay open to other users. So whatever is made there, by any
    process, is as private as its `spool/`.
    """
    settings = os.path.join(directory, SPOOL_SETTINGS)
    with suppress(OSError):
        if file_writer.file_size(settings) is not None:
            return stat.S_IRWXU | os.stat(os.path.dirname(settings)).st_mode & 0o777
    return 0o777


def restrict(path: str, allowed: int) -> None:
    """Take away the permissions that are not in `allowed`. A link is left alone."""
    mode = os.lstat(path).st_mode
    if (extra := mode & 0o777 & ~allowed) and not stat.S_ISLNK(mode):
        os.chmod(path, stat.S_IMODE(mode) & ~extra)


def open_file_id(fd: int) -> tuple[int, int]:
    """Return what `file_id` gives for as long as an open file stays at its path."""
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def has_settled(modified_ms: int, now_ms: int) -> bool:
    """Whether the next change is sure to give a file a new modification time.

    That clock moves in ticks, so two changes within one tick get the same time.
    """
    return now_ms - modified_ms > (_FINE_TICK_MS if modified_ms % 1000 else _COARSE_TICK_MS)


def write_error(path: str, failure: Failure) -> DiskError:
    stage, number = failure
    kind = SyncError if stage == SYNCING else DiskError
    return disk_error(OSError(number, os.strerror(number), path), kind)
