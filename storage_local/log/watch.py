"""How watchers learn which topics have changed.

After the lock file's stamp come a token and a ring of topic names. Before it changes a topic, a
writer adds the name to the ring, but only once for each token. A watcher that has read the ring
replaces the token. So a busy topic costs one entry for each poll. Idle topics and unwatched stores
cost nothing.
"""

import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from ..errors import disk_error
from ..io.fs import FileSystem

TOKEN_AT, TOKEN_END = 16, 24

_RING_ID_SIZE = 4  # a token's first bytes never change, so a new or emptied file shows
_HEAD = struct.Struct(">QQ")  # bytes ever added to the ring; twice, so that a torn read shows
_RING_AT = TOKEN_END + _HEAD.size
_RING_SIZE = 256 << 10
_REACH = _RING_SIZE // 2  # a writer may be filling the other half


class _RingHead(NamedTuple):
    ring: bytes
    position: int

    def reaches(self, later: "_RingHead") -> bool:
        return self.ring == later.ring and 0 <= later.position - self.position <= _REACH


def add_names(fs: FileSystem, fd: int, names: Iterable[str]) -> None:
    """Add topics to the ring. The store's lock is held."""
    head, _ = _HEAD.unpack(fs.read_lock(fd, TOKEN_END, _HEAD.size).ljust(_HEAD.size, b"\0"))
    data = "".join(f"{name}\n" for name in names).encode()
    step = _RING_SIZE  # out of every watcher's reach, which means that any topic may have changed
    if len(data) <= _REACH:
        with suppress(OSError):  # the ring may have no room on the disk, but its head has
            at = head % _RING_SIZE
            fs.write_lock(fd, _RING_AT + at, data[: _RING_SIZE - at])
            if wrapped := data[_RING_SIZE - at :]:
                fs.write_lock(fd, _RING_AT, wrapped)
            step = len(data)
    head = (head + step) % 2**64
    fs.write_lock(fd, TOKEN_END, _HEAD.pack(head, head))


class Watch:
    """Reports changed topics to one thread. It holds no open file, so it needs no close."""

    def __init__(self, fs: FileSystem, lock_path: str, all_names: Callable[[], set[str]]) -> None:
        self._fs = fs
        self._path = lock_path
        self._all_names = all_names
        self._seen: _RingHead | None = None
        self._known: set[str] = set()  # so that a deletion is reported after an overflow too
        #: What to report again, because a writer may not have finished. None means all topics.
        self._unsettled: set[str] | None = None

    def poll(self) -> list[str]:
        """The topics that may have been created, changed, deleted or appended to, in order of name.

        The first poll gives all. For each change that a Store makes, in any process, some poll
        returns its topic after the change is complete, even if its writer is killed. So a caller
        that looks at each topic after each poll that returns it misses nothing. The first poll
        that starts after a change has returned reports it, unless an earlier one already has.

        It never waits for the writers' lock. While that is held, topics are reported again.
        Files that something else writes, such as a broker, are not watched. Raises StoreError.
        """
        try:
            if (head := self._head()) is None:
                self._seen = None
                self._renew_token()  # which starts a ring
                head = self._head()
            if head is not None and head == self._seen and self._unsettled == set():
                return []
            names = self._names_up_to(head)
            # In this order: a writer that comes after the new token adds its topics again.
            is_settled = self._renew_token()
            if names is None or self._unsettled is None:
                present = self._all_names()
                report, unsettled = self._known | present, None
                self._known = present if is_settled else report
            else:
                report = unsettled = names | self._unsettled
                self._known |= names
        except OSError as error:
            raise disk_error(error) from error
        self._seen, self._unsettled = head, set() if is_settled else unsettled
        return sorted(report)

    def _head(self) -> _RingHead | None:
        """Read how far the ring has been filled. Returns None if the ring cannot be trusted."""
        size = _RING_AT - TOKEN_AT
        try:
            data = self._fs.read(self._path, TOKEN_AT, size, True).ljust(size, b"\0")
        except FileNotFoundError:
            return None
        head, copy = _HEAD.unpack_from(data, TOKEN_END - TOKEN_AT)
        return (
            _RingHead(data[:_RING_ID_SIZE], head)
            if head == copy and any(data[:_RING_ID_SIZE])
            else None
        )

    def _names_up_to(self, head: _RingHead | None) -> set[str] | None:
        """Read the names added since the last poll. Returns None if any topic may have changed."""
        seen = self._seen
        if not (seen and head and seen.reaches(head)):
            return None
        at, size = seen.position % _RING_SIZE, head.position - seen.position
        data = self._fs.read(self._path, _RING_AT + at, min(size, _RING_SIZE - at), True)
        if at + size > _RING_SIZE:
            data += self._fs.read(self._path, _RING_AT, at + size - _RING_SIZE, True)
        later = self._head()
        if len(data) < size or not (later and seen.reaches(later)):
            return None
        return set(data.decode("ascii", "replace").split())

    def _renew_token(self) -> bool:
        """Replace the token. Return whether every writer that saw the old one has finished."""
        fs = self._fs
        try:
            fd = fs.open_lock(self._path)
            try:
                token = os.urandom(TOKEN_END - TOKEN_AT)
                if any(ring := fs.read_lock(fd, TOKEN_AT, _RING_ID_SIZE)):
                    token = ring + token[_RING_ID_SIZE:]
                fs.write_lock(fd, TOKEN_AT, token)
                if is_free := fs.try_lock(fd):
                    fs.unlock(fd)
            finally:
                os.close(fd)
        except OSError:  # a full or read-only disk: the same topics are reported until it works
            return False
        return is_free
