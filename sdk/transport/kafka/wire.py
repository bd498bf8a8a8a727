"""Kafka's primitive types. No length from a peer is trusted beyond the bytes that came with it."""

import struct
from typing import Any

from ..network.channel import Broken

INT16 = struct.Struct(">h")
INT32 = struct.Struct(">i")
NULL_STRING = INT16.pack(-1)


def string(text: str) -> bytes:
    data = text.encode()
    return INT16.pack(len(data)) + data


def blob(data: bytes) -> bytes:
    return INT32.pack(len(data)) + data


def malformed(what: str) -> Broken:
    return Broken(f"sent a malformed reply: {what}", foreign=True)


class Reader:
    """A cursor over one reply."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data
        self._position = 0

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack_from(self._data, self.skip(layout.size))

    def skip(self, size: int) -> int:
        """Step over `size` bytes and return where they start."""
        start = self._position
        if not 0 <= size <= len(self._data) - start:
            raise malformed("it is cut short")
        self._position = start + size
        return start

    def int16(self) -> int:
        value: int = self.unpack(INT16)[0]
        return value

    def int32(self) -> int:
        value: int = self.unpack(INT32)[0]
        return value

    def count(self) -> int:
        """The length of an array. A null array is empty."""
        count = self.int32()
        if count > len(self._data) - self._position:
            raise malformed(f"it is too short for a list of {count}")
        return max(count, 0)

    def string(self) -> str:
        """A null string is empty."""
        size = self.int16()
        return self._take(size).decode(errors="replace") if size > 0 else ""

    def blob(self) -> bytes:
        return self._take(max(self.int32(), 0))

    def _take(self, size: int) -> bytes:
        start = self.skip(size)
        return bytes(self._data[start : start + size])
