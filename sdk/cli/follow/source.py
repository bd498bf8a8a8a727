"""One file's position, with what recognises the file again under any name.

An inode cannot do that alone: a copy or a compressed file has another, and a new file may get an
old one. So a source also keeps checksums of its first bytes and of those before its position.
"""

import os
from typing import Any, NamedTuple, Self
from zlib import crc32

from attrs import define, field, fields

from ..lines import UTF8, BadLineError, UnreadableError, detect_encoding, split_lines, too_long
from .content import CHUNK, SAMPLE, Content, MovedError
from .names import Found

_UNSAVED = {"unsaved": True}


class Block(NamedTuple):
    """The next lines of a source."""

    lines: list[bytes]
    #: The bytes that were read. The lines are from `first` to `end`, and a sample precedes them.
    data: bytes
    first: int
    end: int
    #: Why the bytes, which are then part or all of one line, cannot be sent.
    error: BadLineError | None = None


@define(eq=False)
class Source:
    #: The path that the lines were written to.
    origin: str
    #: Where the file is now. It is empty if only `content` still leads to it.
    path: str
    inode: tuple[int, int]
    #: The file's size and time when it was last looked at.
    size: int
    modified_ns: int
    #: The offsets of the first byte of text, and of the first that has not been sent.
    start: int
    offset: int
    #: Checksums of the first 1, 2, 4 ... `head_size` bytes, so that a shorter copy is known too.
    head_size: int = 0
    head: list[int] = field(factory=list)
    tail: int = 0
    lines_sent: int = 0
    encoding: str = UTF8
    ends_at_cr: bool = False
    #: True while `offset` is inside a line that was too long, and is being skipped.
    is_skipping: bool = False
    is_compressed: bool = False
    #: True if nothing more is to be read from it.
    is_done: bool = False
    #: True for a deleted file whose compressed form has a source of its own.
    is_archived: bool = False
    #: True if only its name suggests that it was rotated: it has never been seen to move.
    may_be_live: bool = False
    #: True if the file was taken for a copy of the log. A copy never grows, so that can be undone.
    is_copy: bool = False
    #: The file's birth time, or zero if that is not known.
    born_ns: int = 0
    #: When the log was last seen with nothing to read, in this file or an earlier one. Or zero.
    live_ns: int = 0

    content: Content | None = field(default=None, metadata=_UNSAVED)
    #: The `version` of the file that has been read to its end.
    seen: tuple[int, int, int] | None = field(default=None, metadata=_UNSAVED)
    #: Whether the last read stopped at a line that had no ending.
    awaits_ending: bool = field(default=False, metadata=_UNSAVED)

    @classmethod
    def at_start(cls, found: Found, content: Content) -> Self | None:
        """Make a source for a file that has not been read. Return None if it has no text yet."""
        start, head = content.first_text()
        if not head:
            return None
        status = found.status
        source = cls(
            found.origin, found.path, found.inode, status.st_size, status.st_mtime_ns, start, start,
            is_compressed=content.is_compressed, may_be_live=found.may_be_live,
            born_ns=found.born_ns,
        )  # fmt: skip
        source._set_head(head)
        return source

    def saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    @property
    def is_live(self) -> bool:
        """Whether the file is still under the name that the program writes to."""
        return self.path == self.origin

    def close(self) -> None:
        content, self.content = self.content, None
        if content is not None:
            content.close()

    def has_inode_of(self, found: Found) -> bool:
        """Whether a file is this one under any name, and not a new one that was given its inode."""
        if found.status.st_ino != self.inode[1]:  # the device's number can change at each mount
            return False
        return not self.born_ns or found.born_ns in (0, self.born_ns)

    def has_outgrown_copy(self, status: os.stat_result) -> bool:
        """Whether a file that was taken for a copy has grown, as only a log of its own does."""
        return self.is_copy and status.st_size > self.size

    def is_in(self, content: Content) -> bool:
        """Whether a file has the bytes that were read from this source."""
        return self.has_head(content) and self.has_tail(content) is True

    def has_head(self, content: Content) -> bool:
        head = content.read(self.start, self.head_size)
        return len(head) == self.head_size and crc32(head) == self.head[-1]

    def has_part_of_head(self, content: Content) -> bool:
        """Whether a file starts as this source does, as far as it goes."""
        head = content.read(self.start, self.head_size)
        checks = zip(_head_sizes(self.head_size), self.head, strict=True)
        return bool(head) and all(crc32(head[:n]) == crc for n, crc in checks if n <= len(head))

    def has_tail(self, content: Content) -> bool | None:
        """Whether a file has the bytes before the position. None means that it is too short."""
        size = min(self.offset - self.start, SAMPLE)
        tail = content.read(self.offset - size, size)
        return crc32(tail) == self.tail if len(tail) == size else None

    def skip_to_end(self, content: Content, size: int) -> None:
        """Take all of a file, which has `size` bytes on disk, as sent."""
        self._set_head(content.read(self.start, SAMPLE))
        if content.is_compressed:
            self.offset, self.tail, self.is_done = self.start, 0, True
        else:
            self.offset = max(size, self.start)
            sample = min(self.offset - self.start, SAMPLE)
            self.tail = crc32(content.read(self.offset - sample, sample))

    def next_block(self, size: int, is_final: bool, max_line: int) -> Block | None:
        """Read the next whole lines of a file of `size` bytes, but do not move the position.

        If the file `is_final`, its last line needs no ending. Raises MovedError if the file has
        been truncated.
        """
        content = self.content
        assert content is not None
        first, wanted = min(self.offset - self.start, SAMPLE), CHUNK
        while True:
            left = wanted if content.is_compressed else max(size - self.offset, 0)
            data = content.read(self.offset - first, first + min(wanted, left))
            # Checked after the read, so that no truncation can come between the two.
            if not (content.is_compressed or self.is_in(content)):
                raise MovedError
            if len(data) <= first:
                return None
            if self.offset == self.start:
                try:
                    self.encoding = detect_encoding(data[:SAMPLE])[0]
                except UnreadableError as error:
                    return Block([], data, 0, 0, self._bad_line(error))
            is_at_end = len(data) < first + wanted
            may_end = is_at_end and is_final and content.problem is None
            if end := self._last_ending(data, first, len(data)):
                return self._block(data, first, end)
            longest = (max_line + 2) * len(self._encoded("\n"))
            if may_end or len(data) - first > longest:
                if self.may_end_at_cr(data):
                    self.ends_at_cr = True
                    continue
                if may_end:
                    return self._block(data, first, len(data))
                problem = None if self.is_skipping else self._bad_line(too_long(max_line))
                return Block([], data, first, first + longest, problem)
            if is_at_end:
                return None
            wanted *= 2

    def may_end_at_cr(self, data: bytes) -> bool:
        """Whether the start of a file, in which there is no LF, has CRs to end its lines."""
        return self.offset == self.start and not self.ends_at_cr and self._encoded("\r") in data

    def advance(self, block: Block, count: int | None = None) -> None:
        """Move the position past a block, or past its first `count` lines."""
        data, first, end = block.data, block.first, block.end
        if count is not None:
            end = first
            for _ in range(count):
                end = self._next_ending(data, end)
        if end == first:
            return
        if self.head_size < min(len(data), SAMPLE) and self.offset - first == self.start:
            self._set_head(data[:SAMPLE])
        is_whole = bool(block.lines) or self._last_ending(data, first, end) == end
        self.offset += end - first
        self.tail = crc32(data[max(end - SAMPLE, 0) : end])
        self.lines_sent += (len(block.lines) or is_whole) if count is None else count
        self.is_skipping = not is_whole

    def _block(self, data: bytes, first: int, end: int) -> Block:
        """Split lines. If one is bad, return some of those before it, or else that one."""
        if self.is_skipping:
            return Block([], data, first, min(self._next_ending(data, first), end))
        while True:
            try:
                lines = split_lines(data[first:end], self.encoding, self.ends_at_cr)
            except UnreadableError as error:
                one_line = self._next_ending(data, first)
                if end <= one_line:
                    return Block([], data, first, end, self._bad_line(error))
                end = max(self._last_ending(data, first, (first + end) // 2), one_line)
            else:
                return Block(lines, data, first, end)

    def _last_ending(self, data: bytes, first: int, end: int) -> int:
        """Return the index after the last line ending between two indexes, or 0."""
        last = self._find_last(data, "\n", first, end)
        if self.ends_at_cr:  # but an LF may yet follow a CR that is the last character
            limit = min(end, len(data) - len(self._encoded("\n")))
            at_cr = self._find_last(data, "\r", first, limit)
            if at_cr > last:
                return at_cr + data.startswith(lf := self._encoded("\n"), at_cr) * len(lf)
        return last

    def _find_last(self, data: bytes, character: str, first: int, end: int) -> int:
        ending = self._encoded(character)
        while (at := data.rfind(ending, first, end)) >= 0:
            if not (at - first) % len(ending):  # or it is the halves of two wide characters
                return at + len(ending)
            end = at + len(ending) - 1
        return 0

    def _next_ending(self, data: bytes, first: int) -> int:
        """Return the index after the first line from `first` on."""
        lf, cr = self._encoded("\n"), self._encoded("\r")
        end = len(data)
        for ending in (lf, cr) if self.ends_at_cr else (lf,):
            at = data.find(ending, first, end)
            while at >= 0 and (at - first) % len(ending):
                at = data.find(ending, at + 1, end)
            if at >= 0 and not (ending == cr and data.startswith(cr + lf, at)):
                end = at + len(ending)
        return end

    def _encoded(self, character: str) -> bytes:
        return character.encode(self.encoding)

    def _set_head(self, head: bytes) -> None:
        self.head_size = len(head)
        self.head = [crc32(head[:size]) for size in _head_sizes(len(head))]

    def _bad_line(self, error: UnreadableError) -> BadLineError:
        return BadLineError(self.path or self.origin, self.lines_sent + 1, error, True)


_SAVED = [each.name for each in fields(Source) if not each.metadata]


def version(status: os.stat_result) -> tuple[int, int, int]:
    """Return what changes whenever a file is written, renamed or replaced."""
    return status.st_ino, status.st_size, status.st_ctime_ns


def _head_sizes(size: int) -> list[int]:
    return [*(1 << power for power in range((size - 1).bit_length())), size]
