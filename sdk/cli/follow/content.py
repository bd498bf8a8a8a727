"""A file's text by offset, whether or not the file is compressed."""

import os
from collections.abc import Iterator
from typing import Self

from ..lines import HOLE, UnreadableError, compression_of, decompress

CHUNK = 256 << 10
#: This many bytes at a file's start, and before a position, tell it from other files.
SAMPLE = 4096


class MovedError(Exception):
    """A file is no longer where, or what, it was a moment ago."""


class Content:
    """An open file. A compressed one is read fastest from front to back."""

    def __init__(self, path: str, inode: tuple[int, int]) -> None:
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise MovedError from None
        try:
            status = os.fstat(self.fd)
            if (status.st_dev, status.st_ino) != inode:
                raise MovedError
            self.is_compressed = compression_of(os.pread(self.fd, 16, 0)) is not None
        except BaseException:
            self.close()
            raise
        #: Why compressed data could not be read to its end. It may still be being written.
        self.problem: str | None = None
        self._chunks: Iterator[bytes] | None = None
        self._buffer = b""
        self._buffer_at = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes of the text, or fewer at its end."""
        if not self.is_compressed:
            return os.pread(self.fd, size, offset)
        if self._chunks is None or offset < self._buffer_at:
            self._chunks, self._buffer, self._buffer_at = decompress(self._raw()), b"", 0
            self.problem = None
        parts, end = [self._buffer], self._buffer_at + len(self._buffer)
        try:
            while end < offset + size and (chunk := next(self._chunks, b"")):
                if end <= offset:
                    parts, self._buffer_at = [], end
                parts.append(chunk)
                end += len(chunk)
        except UnreadableError as error:
            self.problem = str(error)
        skipped = min(offset, end) - self._buffer_at
        self._buffer, self._buffer_at = b"".join(parts)[skipped:], self._buffer_at + skipped
        return self._buffer[:size]

    def first_text(self) -> tuple[int, bytes]:
        """Return where the text starts, after any hole, and a sample of it."""
        start, data = 0, self.read(0, SAMPLE)
        if not data.startswith(HOLE):
            return start, data
        while data and data == bytes(len(data)):
            start += len(data)
            data = self.read(start, CHUNK)
        start += len(data) - len(data.lstrip(b"\0"))
        return start, self.read(start, SAMPLE) if data else b""

    def _raw(self) -> Iterator[bytes]:
        offset = 0
        while chunk := os.pread(self.fd, CHUNK, offset):
            offset += len(chunk)
            yield chunk
