"""Compress one lz4 block without giving up the GIL, which `lz4.block` always does.

It calls the same C library, the one that the `lz4` package has loaded.
"""

import ctypes
from collections.abc import Callable

from lz4.block import _block, compress

from .header import Bytes


def _find_library_function() -> Callable[..., int] | None:
    try:
        return ctypes.PyDLL(_block.__file__).LZ4_compress_default
    except (OSError, AttributeError):  # a build of the package that hides it
        return None


_compress_default = _find_library_function()


def compress_keeping_gil(raw: Bytes) -> bytes:
    size = len(raw)
    room = size + size // 255 + 16  # lz4's bound
    if _compress_default is not None:
        packed = ctypes.create_string_buffer(1 << room.bit_length())  # each size is a new type
        if length := _compress_default(bytes(raw), packed, size, room):
            return bytes(memoryview(packed)[:length])
    return bytes(compress(raw, store_size=False))
