"""A file system that fails on cue, and knows what power loss would leave behind."""

import errno
import os
from functools import cache
from pathlib import Path

from storage_local import SyncError
from storage_local.errors import disk_error
from storage_local.io import file_writer
from storage_local.io.fs import FileSystem

_PAGE = 512


class Death(BaseException):
    """The process is gone: no operation from this one on happens."""


class _File:
    def __init__(self, data=b""):
        self.durable = bytearray(data)
        self.size = len(data)
        self.dirty = []  # (position, bytes), or (size, None) for a truncation

    def with_changes(self, changes, size):
        data = self.durable.copy()
        for position, written in changes:
            data += bytes(max(0, position - len(data)))
            data[position : position + len(written or data)] = written or b""
        return data[:size].ljust(size, b"\0")

    def after_power_loss(self, rng):
        """Without `rng` only what was synced; with it, also any of the other pages."""
        if rng is None or not self.dirty:
            return self.durable
        data = self.with_changes(self.dirty, self.size)
        del data[rng.randint(min(len(self.durable), len(data)), len(data)) :]
        for at in range(0, len(data), _PAGE):
            if rng.random() < 0.3:
                old = self.durable[at : at + _PAGE].ljust(_PAGE, b"\0")
                data[at : at + _PAGE] = old[: len(data) - at]
        return data


class _Directory:
    def __init__(self):
        self.names = {}
        self.durable = {}
        self.moved_to = {}  # by name: the directory that a file went to since the last sync

    def after_power_loss(self, has_reached_disk):
        """A rename is atomic, so a file that has not arrived elsewhere is still here."""
        if not has_reached_disk(self):
            return self.durable
        return self.names | {
            name: self.durable[name]
            for name, other in self.moved_to.items()
            if name in self.durable
            and not has_reached_disk(other)
            and self.durable[name] not in other.durable.values()
        }


class FaultyFileSystem(FileSystem):
    """Real files under `top`, whose present contents count as synced.

    `fault(number, operation, path)` is asked before each operation, and returns an errno, Death
    or None. A write that fails leaves half its bytes. A sync that fails marks the file's pages
    clean without writing them, as Linux does.
    """

    def __init__(self, top, fault=None):
        self.fault = fault
        self.operations = []
        self._top = Path(top)
        self._tree = self._load(self._top)
        self._dead = False

    def count(self, operation):
        return sum(name == operation for name, _ in self.operations)

    def after_power_loss(self, target, rng=None):
        """Make `target` what `top` would be after power loss."""
        has_reached_disk = cache(lambda directory: rng and rng.random() < 0.5)
        self._save(self._tree, Path(target), rng, has_reached_disk)

    def write_files(self, writes):
        return [self._write(*write) for write in writes]

    def sync(self, path):
        try:
            self._sync(path)
        except OSError as error:
            raise disk_error(error, SyncError) from error

    def create(self, path):
        self._do("create", path)
        self._names(path).setdefault(os.path.basename(path), _File())

    def create_files(self, paths):
        for path in paths:
            self.create(path)

    def make_directory(self, path):
        self._do("make_directory", path)
        self._names(path).setdefault(os.path.basename(path), _Directory())

    def truncate(self, path, size):
        self._do("truncate", path, size)
        file = self._node(path)
        file.dirty.append((size, None))
        file.size = size

    def rename(self, source, target):
        self._do("rename", source, target)
        moved = self._names(source).pop(os.path.basename(source))
        self._names(target)[os.path.basename(target)] = moved
        old, new = (self._node(os.path.dirname(each)) for each in (source, target))
        if new is not old:
            old.moved_to[os.path.basename(source)] = new

    def remove(self, path):
        self._do("remove", path)
        self._names(path).pop(os.path.basename(path), None)

    def read(self, *arguments):
        return self._do("read", *arguments)

    def size(self, path):
        return self._do("size", path)

    def names(self, directory):
        return self._do("names", directory)

    def open_lock(self, path):
        return self._do("open_lock", path)

    def try_lock(self, fd):
        return self._do("try_lock", fd)

    def write_lock(self, fd, position, data):
        return self._do("write_lock", fd, position, data)

    def _do(self, operation, *arguments):
        self._strike(operation, arguments[0])
        return getattr(super(), operation)(*arguments)

    def _strike(self, operation, path):
        if self._dead:
            raise Death
        fault = self.fault and self.fault(len(self.operations), operation, str(path))
        self.operations.append((operation, path))
        if fault is Death:
            self._dead = True
            raise Death
        if fault:
            raise OSError(fault, os.strerror(fault), path)

    def _write(self, path, position, buffers, at_end, sync):
        data = b"".join(buffers)
        stage = file_writer.OPENING
        try:
            self._strike("open", path)
            stage = file_writer.WRITING
            half = len(data) // 2
            if failure := self._put(path, position, data[:half], at_end):
                return failure
            self._strike("write", path)
            self._put(path, position + half, data[half:], False)
            stage = file_writer.SYNCING
            if sync:
                self._sync(path)
        except OSError as error:
            return stage, error.errno
        return None

    def _put(self, path, position, data, at_end):
        (failure,) = super().write_files([(path, position, [data], at_end, False)])
        if data and not failure:
            file = self._node(path)
            file.dirty.append((position, data))
            file.size = max(file.size, position + len(data))
        return failure

    def _sync(self, path):
        node = self._node(path)
        if isinstance(node, _Directory):
            self._strike("sync", path)
            node.durable, node.moved_to = node.names.copy(), {}
        else:
            try:
                self._strike("sync", path)
            except OSError:
                node.dirty = [change for change in node.dirty if change[1] is None]
                raise
            node.durable, node.dirty = node.with_changes(node.dirty, node.size), []

    def _node(self, path):
        node = self._tree
        for part in str(path).removeprefix(str(self._top)).split("/")[1:]:
            node = node.names[part]
        return node

    def _names(self, path):
        return self._node(os.path.dirname(path)).names

    def _load(self, path):
        if path.is_file():
            return _File(path.read_bytes())
        node = _Directory()
        node.names = {child.name: self._load(child) for child in path.iterdir()}
        node.durable = node.names.copy()
        return node

    def _save(self, node, path, rng, has_reached_disk):
        if isinstance(node, _File):
            path.write_bytes(node.after_power_loss(rng))
            return
        path.mkdir()
        for name, child in node.after_power_loss(has_reached_disk).items():
            self._save(child, path / name, rng, has_reached_disk)


def once(number, fault=errno.ENOSPC):
    return lambda n, *_: fault if n == number else None


def from_then_on(number, fault=errno.ENOSPC):
    return lambda n, *_: fault if n >= number else None


def every(operation, fault=errno.EIO):
    return lambda _, name, __: fault if name == operation else None


class NoSyncFileSystem(FileSystem):
    """For tests that sweep thousands of cases, and cut no power."""

    def sync(self, path):
        pass
