"""The sole use of a directory, among threads and processes. Death gives it up."""

import fcntl
import os
import weakref
from typing import Self

_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


class Claim:
    """False if another has the directory, or if there is no such directory."""

    _fd = -1

    def __init__(self, directory: str, wait: bool = False) -> None:
        _claims.add(self)
        try:
            self._fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(self._fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._fd), os.stat(directory)):
                self.abandon()
        except (BlockingIOError, FileNotFoundError):
            self.abandon()

    def __bool__(self) -> bool:
        return self._fd >= 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        try:
            if self:  # closing is not enough while a child that is starting has the descriptor
                fcntl.flock(self._fd, fcntl.LOCK_UN)
        finally:
            self.abandon()

    def abandon(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = abandon


def _after_fork_in_child() -> None:
    for claim in _claims:
        claim.abandon()  # unlocking would take it from the parent too


os.register_at_fork(after_in_child=_after_fork_in_child)
