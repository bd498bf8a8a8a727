"""Read lines from a file or a pipe: plain or compressed, in UTF-8, UTF-16 or UTF-32.

The stages are: read, decompress, skip a hole, convert to UTF-8 and split. Each passes on its chunks
at once, so a slow pipe's lines come out as they arrive, and the lines before an error come first.
"""

import codecs
import errno
import io
import os
import re
import select
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain
from typing import Any

import filetype

from ..errors import InvalidValueError
from .output import warn

STDIN = "-"
UTF8 = "utf-8"
#: A writer that keeps its offset across a log's truncation leaves NULs at the start: more of them
#: than any encoding starts with.
HOLE = bytes(4)

_CHUNK = 256 << 10
# By filetype's name for a format: its usual name, and the module whose open() reads it.
# xopen cannot do this: it holds back a pipe's lines, loses gzip and zstd lines before a cut-off
# end, takes a damaged second bzip2 or xz stream for the end of the file, and has no lz4.
_COMPRESSIONS = {
    "gz": ("gzip", "gzip"),
    "bz2": ("bzip2", "bz2"),
    "xz": ("xz", "lzma"),
    "lz4": ("lz4", "lz4.frame"),
    "zst": ("zstd", "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"),
}
_NOT_TEXT = "this is UTF-16 or UTF-32 with no byte-order mark, or not text; save it as UTF-8"
# Input that would be stored as nonsense, by its first bytes.
_REFUSED_FORMATS = {
    rb"PK\x03\x04": "this is a zip archive or a spreadsheet; unpack it, or export it as text",
    rb"\xd0\xcf\x11\xe0": "this is an Excel or Word file; export it as text",
    rb"7z\xbc\xaf|Rar!\x1a|LZIP\x01|\x1f\x9d": "this is 7z, RAR, lzip or .Z data; unpack it first",
    rb"PAR1\x15": "this is a Parquet file; export it as JSON Lines",
    rb"Obj\x01": "this is an Avro file; export it as JSON Lines",
    rb"(?s).{257}ustar(\0|  \0)": "this is a tar archive; unpack it first",
    rb"(?s).?\0|[^\n]*\n\0": _NOT_TEXT,  # a NUL where a line starts
}
# What a CRLF of single bytes reads as in Windows' UTF-16. Unicode has no such character.
_NARROW_CRLF = b"\r\n".decode("utf-16-le")
_JSON_OPENINGS = (b"[", b"{", b"[{")

Chunks = Iterator[bytes]


def input_name(path: str) -> str:
    return "<stdin>" if path == STDIN else path


class BadLineError(InvalidValueError):
    """A line cannot be sent. If it `is_skippable`, the cause is in the line and not elsewhere."""

    def __init__(self, path: str, number: int, reason: object, is_skippable: bool = False) -> None:
        super().__init__(f"{input_name(path)}:{number}: {reason}")
        self.number = number
        self.is_skippable = is_skippable


class UnreadableError(Exception):
    """A stage cannot go on. It doesn't know the line number, so `read_lines` adds that."""


def check_input(path: str) -> int | None:
    """Raise OSError unless `path` can be read, and return its size if it has one.

    This doesn't open it, which would disturb the writer of a named pipe.
    """
    status = os.stat(0 if path == STDIN else path)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "this is a directory; name the files in it", path)
    if path != STDIN and not os.access(path, os.R_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def read_lines(
    path: str, max_size: int, on_read: Callable[[int], object] = lambda size: None
) -> Iterator[tuple[int, list[bytes]]]:
    """Yield blocks of lines, without their endings, each with the number of its first line.

    A line is refused once more than `max_size` bytes of it are waiting for their line ending.
    `on_read` is told how many bytes each read took from the file.
    """
    number, longest_hole = 1, max_size  # so that endless NULs are refused
    with suppress(OSError):  # reading will report it
        longest_hole += check_input(path) or 0
    try:
        data = _skip_hole(decompress(_read(path, on_read)), longest_hole)
        for lines in _split(_to_utf8(data), max_size):
            yield number, lines
            number += len(lines)
    except UnreadableError as error:
        raise BadLineError(path, number, error) from None


def warn_of_spread_json(path: str, first_line: bytes) -> None:
    if first_line.strip() in _JSON_OPENINGS:
        warn(
            f"{input_name(path)} looks like JSON spread over lines, and each line is taken as a "
            "record; jq -c '.[]' unpacks an array, and jq -c . joins an object"
        )


def _read(path: str, on_read: Callable[[int], object]) -> Chunks:
    try:
        with open(0 if path == STDIN else path, "rb", buffering=0, closefd=path != STDIN) as file:
            while (chunk := file.read(_CHUNK)) != b"":
                if chunk is None:  # a non-blocking pipe with no data yet
                    select.select([file], [], [])
                    continue
                on_read(len(chunk))
                yield chunk
    except OSError as error:
        raise UnreadableError(error.strerror) from None


def _read_head(chunks: Chunks, size: int) -> bytes:
    """Read at least `size` bytes, but stop at a line ending, so that a line never waits."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= size or b"\n" in chunk:
            break
    return head


def compression_of(head: bytes) -> tuple[str, str] | None:
    if re.match(rb"BZh(?![1-9](1AY&SY|\x17rE8P))", head):  # text that filetype takes for bzip2
        return None
    kind = filetype.archive_match(head)
    return _COMPRESSIONS.get(kind.extension) if kind else None


class _ChunkFile(io.RawIOBase):
    """A file that reads from chunks. A read returns what has arrived, and waits for no more."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()
        self.at_end = False

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        chunk = next(self._chunks, b"")
        self._chunk, self.at_end = io.BytesIO(chunk), not chunk
        return self._chunk.readinto(buffer)


def _cut_at_members(chunks: Chunks) -> Chunks:
    """Start a chunk at each gzip member. GzipFile holds back one that starts inside a read."""
    start = b"\x1f\x8b\x08"
    for chunk in chunks:
        first, *others = chunk.split(start)
        yield from filter(None, [first, *(start + other for other in others)])


def decompress(chunks: Chunks) -> Chunks:
    head = _read_head(chunks, 10)
    chunks = chain([head], chunks)
    if (compression := compression_of(head)) is None:
        yield from chunks
        return
    name, module = compression
    source = _ChunkFile(_cut_at_members(chunks) if name == "gzip" else chunks)
    try:
        with import_module(module).open(source) as file:
            while chunk := file.read1(_CHUNK):
                yield chunk
    except UnreadableError:
        raise
    except EOFError:
        raise UnreadableError(f"the {name} data is cut short") from None
    except Exception as error:  # each module has its own errors, and Python may lack the module
        raise UnreadableError(f"the {name} data cannot be read: {error}") from None
    if not source.at_end:  # bz2 and lzma stop without an error at a later stream that is damaged
        raise UnreadableError(f"the {name} data is followed by damaged or other data")


def detect_encoding(head: bytes) -> tuple[str, int]:
    """Return a text's encoding and the size of its byte-order mark. Refuse what is not text."""
    from bs4.dammit import EncodingDetector

    padded = head.ljust(4)  # bs4 finds no UTF-16 mark in fewer than four bytes
    rest, encoding = EncodingDetector.strip_byte_order_mark(padded)
    if encoding in (None, UTF8):
        if compression_of(head):
            raise UnreadableError("this is compressed twice; decompress it once first")
        for pattern, message in _REFUSED_FORMATS.items():
            if re.match(pattern, head):
                raise UnreadableError(message)
    return encoding or UTF8, len(padded) - len(rest)


def split_lines(data: bytes, encoding: str, ends_at_cr: bool) -> list[bytes]:
    """Split whole lines as `read_lines` does. The last one may lack its ending."""
    if encoding != UTF8:
        data = b"".join(_transcode(iter([data]), encoding))
    if ends_at_cr:
        data = b"".join(_cr_to_lf(iter([data])))
    lines = data.split(b"\n")
    if not lines[-1].removeprefix(codecs.BOM_UTF8):
        lines.pop()
    if b"\r" in data or _has_mark(data):
        return list(chain.from_iterable(_trim(lines)))
    return lines


def too_long(max_size: int) -> UnreadableError:
    return UnreadableError(
        f"the line is longer than {max_size} bytes, the limit set by max_request_size"
    )


def _skip_hole(chunks: Chunks, longest: int) -> Chunks:
    head = _read_head(chunks, len(HOLE))
    if head.startswith(HOLE):
        skipped = 0
        while head and skipped <= longest and head == bytes(len(head)):
            skipped += len(head)
            head = next(chunks, b"")
        if not (head := head.lstrip(b"\0")):
            raise UnreadableError(
                f"the first {skipped:,} bytes are all NULs; if text follows, as in a log that was "
                "truncated, pipe it through tr -d '\\0'"
            )
    yield from chain([head], chunks)


def _to_utf8(chunks: Chunks) -> Chunks:
    head = _read_head(chunks, 512)
    encoding, mark_size = detect_encoding(head)
    chunks = chain([head[mark_size:]], chunks)
    yield from chunks if encoding == UTF8 else _transcode(chunks, encoding)


def _transcode(chunks: Chunks, encoding: str) -> Chunks:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for chunk in chunks:
            text, narrow, _ = decoder.decode(chunk).partition(_NARROW_CRLF)
            yield text.encode()
            if narrow:  # as after cmd's >> on a file that PowerShell began
                raise UnreadableError(f"{encoding.upper()} gives way to another encoding here")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        yield from _transcode(iter([error.object[: error.start]]), encoding)
        raise UnreadableError(f"this is not valid {encoding.upper()}: {error.reason}") from None


def _split(chunks: Chunks, max_size: int) -> Iterator[list[bytes]]:
    """Split at LF and CRLF. A lone CR is data, unless the input turns out to have no LF."""
    unfinished = bytearray()
    seen_lf = False
    for chunk in chunks:
        unfinished += chunk
        if b"\n" in chunk:
            seen_lf = True
            is_plain = b"\r" not in unfinished and not _has_mark(unfinished)
            lines = bytes(unfinished).split(b"\n")
            unfinished = bytearray(lines.pop())
            yield from [lines] if is_plain else _trim(lines)
        if len(unfinished) > max_size + len(b"\r"):
            if not seen_lf and b"\r" in unfinished:
                yield from _split(_cr_to_lf(chain([bytes(unfinished)], chunks)), max_size)
                return
            raise too_long(max_size)
    if last := bytes(unfinished).removeprefix(codecs.BOM_UTF8):
        yield from _trim([last] if seen_lf else last.splitlines())


def _has_mark(data: bytes | bytearray) -> bool:
    return b"\xef" in data and codecs.BOM_UTF8 in data  # one byte is much quicker to look for


def _trim(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Drop each line's final CRs, and the byte-order mark that `cat` leaves at its start."""
    trimmed: list[bytes] = []
    for line in lines:
        if line.endswith(b"\r\0"):  # PowerShell's >> appends UTF-16 to a UTF-8 file
            if trimmed:
                yield trimmed
            raise UnreadableError(_NOT_TEXT)
        trimmed.append(line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8))
    yield trimmed


def _cr_to_lf(chunks: Chunks) -> Chunks:
    after_cr = False
    for chunk in filter(None, chunks):
        rest = chunk.removeprefix(b"\n") if after_cr else chunk
        after_cr = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
