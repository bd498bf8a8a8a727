"""Read lines as people save them: plain or gzip, UTF-8 or UTF-16, with any line ending.

Each stage turns one stream of chunks into another and holds nothing back that it could pass on,
so a slow pipe's lines come out as they arrive. Memory is bounded by the longest line allowed.
Every whole line before a fault is yielded first, but for the chunk in which gzip finds damage.
"""

import codecs
import errno
import os
import re
import select
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from ..errors import InvalidValueError
from .reporting import warn

STDIN = "-"

_CHUNK = 256 << 10
_GZIP = b"\x1f\x8b\x08"
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNMARKED = "this is UTF-16 or UTF-32 with no byte-order mark; save it as UTF-8"
# Input that would be stored as nonsense, by its first bytes.
_NOT_LINES = {
    rb"BZh[1-9]1AY&SY": "this is bzip2 data; pipe it through bzcat",
    rb"\xfd7zXZ\0": "this is xz data; pipe it through xzcat",
    rb"\x28\xb5\x2f\xfd": "this is zstd data; pipe it through zstdcat",
    rb"\x04\x22\x4d\x18": "this is lz4 data; pipe it through lz4cat",
    _GZIP: "this is gzip data inside gzip data; pipe it through zcat",
    rb"PK\x03\x04": "this is a zip archive or a spreadsheet; unpack it, or export it as text",
    rb"\xd0\xcf\x11\xe0": "this is an Excel or Word file; export it as text",
    rb"PAR1\x15": "this is a Parquet file; export it as JSON Lines",
    rb"Obj\x01": "this is an Avro file; export it as JSON Lines",
    rb"(?s).{257}ustar(\0|  \0)": "this is a tar archive; unpack it first",
    rb"([^\0]\0){4}|(\0[^\0]){4}|([^\0]\0{3}){2}|(\0{3}[^\0]){2}": _UNMARKED,
}
_JSON_OPENINGS = (b"[", b"{", b"[{")

Chunks = Iterator[bytes]


def input_name(path: str) -> str:
    return "<stdin>" if path == STDIN else path


class BadLineError(InvalidValueError):
    def __init__(self, path: str, number: int, reason: object) -> None:
        super().__init__(f"{input_name(path)}:{number}: {reason}")


class _UnreadableError(Exception):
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
    number = 1
    try:
        for lines in _split(_to_utf8(_unzip(_read(path, on_read))), max_size):
            yield number, lines
            number += len(lines)
    except _UnreadableError as error:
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
                if chunk is None:  # whoever made this pipe left it non-blocking
                    select.select([file], [], [])
                    continue
                on_read(len(chunk))
                yield chunk
    except OSError as error:
        raise _UnreadableError(error.strerror) from None


def _read_head(chunks: Chunks, marks: Iterable[bytes]) -> bytes:
    """Take just enough to tell whether the input starts with one of the marks."""
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(len(head) < len(mark) and mark.startswith(head) for mark in marks):
            break
    return head


def _unzip(chunks: Chunks) -> Chunks:
    head = _read_head(chunks, [_GZIP])
    whole = chain([head], chunks)
    yield from _inflate(whole) if head.startswith(_GZIP) else whole


def _inflate(chunks: Chunks) -> Chunks:
    """Inflate gzip members, as many as `cat a.gz b.gz` has put together."""
    member = None
    for data in chunks:
        while member or (data := data.lstrip(b"\0")):  # zeros may pad a member
            member = member or zlib.decompressobj(16 + zlib.MAX_WBITS)
            try:
                chunk = member.decompress(data, _CHUNK)
            except zlib.error as error:
                raise _UnreadableError(f"the gzip data is damaged: {error}") from None
            yield chunk
            if member.eof:
                data, member = member.unused_data, None
            elif not (data := member.unconsumed_tail) and len(chunk) < _CHUNK:
                break
    if member:
        raise _UnreadableError("the gzip data is cut short")


def _to_utf8(chunks: Chunks) -> Chunks:
    head = _read_head(chunks, _MARKS)
    for pattern, complaint in _NOT_LINES.items():
        if re.match(pattern, head):
            raise _UnreadableError(complaint)
    mark = next(filter(head.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, "utf-8")
    rest = chain([head.removeprefix(mark)], chunks)
    yield from rest if encoding == "utf-8" else _transcode(rest, encoding)


def _transcode(chunks: Chunks, encoding: str) -> Chunks:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode()
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        yield error.object[: error.start].decode(encoding).encode()
        raise _UnreadableError(f"this is not valid {encoding.upper()}: {error.reason}") from None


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
            raise _UnreadableError(
                f"the line is longer than {max_size} bytes, the limit set by max_request_size"
            )
    if last := bytes(unfinished).removeprefix(codecs.BOM_UTF8):
        yield from _trim([last] if seen_lf else last.splitlines())


def _has_mark(data: bytearray) -> bool:
    return b"\xef" in data and codecs.BOM_UTF8 in data  # one byte is much quicker to look for


def _trim(lines: list[bytes]) -> Iterator[list[bytes]]:
    """Drop the CRs that end a line, and the mark that `cat` leaves at the start of one."""
    trimmed: list[bytes] = []
    for line in lines:
        if line.endswith(b"\r\0"):  # as where PowerShell's >> has added to a UTF-8 file
            if trimmed:
                yield trimmed
            raise _UnreadableError(_UNMARKED)
        trimmed.append(line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8))
    yield trimmed


def _cr_to_lf(chunks: Chunks) -> Chunks:
    after_cr = False
    for chunk in filter(None, chunks):
        rest = chunk.removeprefix(b"\n") if after_cr else chunk
        after_cr = chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
