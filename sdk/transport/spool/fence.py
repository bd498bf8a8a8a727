"""Keeps a process out of a directory that no longer holds the store that it opened.

Files are named by path. So after a spool is deleted, emptied, moved or replaced, its old users
would write into whatever is there now, and their locks would keep nobody out.

A store is the one that was opened for as long as its lock files are at their paths. They are held
open, so that no new file can get the inode of one. A log's directory that goes counts too: `rm -r`
may take it first, and making it again would leave a plain store behind. The verdict is final.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from storage_local import Store, StoreError
from storage_local.io.file_writer import file_id
from storage_local.io.fs import open_file_id
from storage_local.log.lock import LOCK_FILE
from storage_local.log.read import typed_errors

_REASON = "it was deleted, moved or replaced while in use, so the store must be opened again"


class Fence:
    @typed_errors
    def __init__(self, store: Store, lock_paths: Iterable[str]) -> None:
        """Open it before taking these locks, so that those who hold them have the same files."""
        self._root = self._gone = str(store.path)
        self._catalog = store.log.catalog
        self._missing_at_first = set(self._missing_logs())
        #: What `is_intact` last found.
        self.was_intact = True
        self._ids: dict[str, tuple[int, int]] = {}
        self._descriptors: list[int] = []
        try:
            for path in (os.path.join(self._root, LOCK_FILE), *lock_paths):
                self._descriptors.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                self._ids[path] = open_file_id(self._descriptors[-1])
        except BaseException:
            self.release()
            raise
        self.guard(store)

    @property
    def reason(self) -> str:
        return f"{self._gone}: {_REASON}"

    def is_intact(self) -> bool:
        """Return whether the directory still holds the store that was opened."""
        if any(file_id(path) != opened for path, opened in self._ids.items()):
            self.was_intact = False
        return self.was_intact

    @typed_errors
    def check(self) -> None:
        """Raise StoreError unless `is_intact`."""
        self._refuse_if_gone()

    def guard(self, store: Store) -> None:
        """Make a store refuse to write once the directory holds another, or none.

        The writers' lock is opened again once it is gone, and a new journal waits for its own
        lock. So these are the ways into another store, and an ordinary append takes none of them.
        """
        fs = store.log.site.fs
        for name, check in (
            ("open_lock", self._refuse_if_gone),
            ("wait_for_lock", self._refuse_if_gone),
            ("make_directory", self._check_directory),
        ):
            setattr(fs, name, partial(_checked, check, getattr(fs, name)))

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _refuse_if_gone(self, *_: object) -> None:
        if not self.is_intact():
            raise OSError(errno.EIDRM, _REASON, self._gone)  # not ENOENT, which would be retried

    def _check_directory(self, path: str) -> None:
        if self.is_intact() and file_id(path) is None and self._was_a_log(path):
            self._gone, self.was_intact = path, False
        self._refuse_if_gone()

    def _was_a_log(self, path: str) -> bool:
        """Whether a missing directory is a log that has gone, and not one that is being added."""
        parent, log = os.path.split(path)
        name, _, number = log.rpartition("-")
        if parent != self._root or not number.isdecimal() or log in self._missing_at_first:
            return False
        if topic := self._catalog.load(name):
            return int(number) < topic.num_partitions
        return not self._catalog.is_in_transit(name)

    def _missing_logs(self) -> Iterator[str]:
        present = set(os.listdir(self._root))
        for name in self._catalog.names():
            with suppress(StoreError):  # the forwarder reports damage
                if topic := self._catalog.load(name):
                    logs = (f"{name}-{number}" for number in range(topic.num_partitions))
                    yield from (log for log in logs if log not in present)


def _checked(
    check: Callable[[Any], None], operation: Callable[[Any], object], argument: Any
) -> object:
    check(argument)
    return operation(argument)
