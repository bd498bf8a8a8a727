"""When a file was created. That tells it from an earlier file that had the same inode."""

import ctypes
import os
import struct
from functools import cache
from typing import Any

#: A file's time comes from a clock that is up to one tick behind.
TICK_NS = 20 * 10**6

_AT_FDCWD, _STATX_BTIME, _STATX_SIZE = -100, 0x800, 256
#: The mask and the birth time in Linux's `struct statx`.
_STATX = struct.Struct("=I76xqI")


def birth_ns(path: str, status: os.stat_result) -> int:
    """Return a file's birth time, or zero if the file system does not tell."""
    if seconds := getattr(status, "st_birthtime", 0):
        return max(int(seconds * 10**9), 0)
    statx, result = _statx(), ctypes.create_string_buffer(_STATX_SIZE)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result):
        return 0
    mask, seconds, nanoseconds = _STATX.unpack_from(result)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0


@cache
def _statx() -> Any:
    return getattr(ctypes.CDLL(None), "statx", None)
