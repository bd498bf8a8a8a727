"""A journal's file. It is made on first use, and is locked for as long as its writer lives."""

import mmap
import os
import time
from contextlib import suppress

from ..errors import DiskError, disk_error
from ..io.file_writer import write_cached
from ..io.fs import FileSystem, open_file_id
from ..io.overwriting import overwrites_in_place
from ..io.syncing import sync_file
from .format import DIRECTORY, MARKER_SIZE, VOID, file_name, remove_journal

_ZEROS_AT_A_TIME = 1 << 20


class JournalFile:
    def __init__(self, fs: FileSystem, root: str, journal_id: int, prefix: bytes) -> None:
        self._fs = fs
        self._directory = os.path.join(root, DIRECTORY)
        self._journal_id = journal_id
        self._prefix = prefix
        self._has_voided = False
        self.slots_at = len(prefix)
        self.path = ""
        self.fd = -1
        #: What `file_id(path)` gives unless the file has been deleted or moved. None with no file.
        self.id: tuple[int, int] | None = None
        #: The file system copies on write, so the slots are in plain memory.
        self.is_unmapped = False

    def grow(self, size: int, least: int, wanted: int) -> memoryview:
        """Grow the room for slots from `size` to `wanted`, or to `least` if the disk fills."""
        while self.fd < 0:
            self._create()
        if self.is_unmapped:
            return memoryview(mmap.mmap(-1, wanted, mmap.MAP_PRIVATE))
        # Not the lock's descriptor: mmap keeps a copy, which a forked child would inherit.
        fd = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            # Write real zeros: on a full disk, filling a hole through a mapping raises SIGBUS.
            zeros = memoryview(bytes(min(wanted - size, _ZEROS_AT_A_TIME)))
            try:
                while size < wanted:
                    size += os.pwrite(fd, zeros[: wanted - size], self.slots_at + size)
            except OSError:
                if size < least:
                    raise
            return memoryview(mmap.mmap(fd, self.slots_at + size))[self.slots_at :]
        finally:
            os.close(fd)

    def mark_free(self, start: int, sequence: int) -> None:
        """Mark a slot as free. If the disk is too full for that, say so with an empty file."""
        if self.fd >= 0:
            try:
                write_cached(self.fd, self.slots_at + start, bytes(MARKER_SIZE))
            except OSError:
                self._has_voided = True
                with suppress(OSError):
                    self._fs.create(f"{self.path}.{sequence}{VOID}")

    def sync(self) -> None:
        if self.fd >= 0:
            with suppress(OSError, DiskError):  # the disk is failing, as the appends will report
                sync_file(self.fd)
                if self._has_voided:
                    self._fs.sync(self._directory)

    def failure(self, error: OSError) -> DiskError:
        error.filename = error.filename or self.path or self._directory
        return disk_error(error)

    def unlock(self, remove: bool) -> None:
        if self.fd >= 0:
            if remove:
                with suppress(OSError):  # whoever finds it will remove it
                    remove_journal(self._fs, self.path)
            self._fs.unlock(self.fd)  # a child may still have the descriptor

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
        self.id = None

    def _create(self) -> None:
        path = os.path.join(self._directory, file_name(time.time_ns(), self._journal_id))
        if not os.path.isdir(self._directory):
            self._fs.make_directory(self._directory)
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            self._fs.wait_for_lock(self.fd)
            if os.fstat(self.fd).st_nlink:  # zero if a sibling removed it before we locked it
                write_cached(self.fd, 0, self._prefix)
                self.is_unmapped = not overwrites_in_place(self._directory)
                self.path, self.id = path, open_file_id(self.fd)
            else:
                self.close()
        except BaseException:
            self.close()
            with suppress(OSError):
                remove_journal(self._fs, path)
            raise
