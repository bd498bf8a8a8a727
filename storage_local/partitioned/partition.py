"""A partition's directory: which segments it has, and where its log starts."""

import os
import re
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from ..errors import DamageError, UnknownTopicError
from ..fs import FileSystem
from ..topics import Catalog, Topic
from .segments import Segment

# These search a whole listing at once, its names joined by slashes.
_LOGS = re.compile(r"/(0[0-9]{19})\.log(?=/)")
_STARTS = re.compile(r"\.start/(?<=/(0[0-9]{19})\.start/)")


class Listing(NamedTuple):
    """`start` is where retention last left the log's start. Older segments are left out."""

    names: list[str]
    start: int
    bases: list[int]

    def following(self, base: int) -> int | None:
        found = bisect_right(self.bases, base)
        return self.bases[found] if found < len(self.bases) else None

    def unindexed(self) -> list[int]:
        """The sealed segments that lack an index file."""
        joined = "/".join(self.names)
        if joined.count(".log") == joined.count(".index") == joined.count(".timeindex"):
            return []
        names = set(self.names)
        return [b for b in self.bases[:-1] if {f"{b:020}.index", f"{b:020}.timeindex"} - names]


class Partition:
    """Any thread may use it."""

    def __init__(self, fs: FileSystem, root: str, topic: Topic, number: int) -> None:
        self.fs = fs
        self.topic = topic
        self.number = number
        self.name = f"{topic.name}-{number}"
        self._root = root
        self.directory = os.path.join(root, self.name)
        self._bases: list[int] = []
        self._max_timestamps: dict[int, tuple[int, int | None]] = {}  # of sealed segments

    def segment(self, base: int) -> Segment:
        return Segment(self.fs, self.directory, base, not self.topic.imported)

    def start_file(self, start: int) -> str:
        return f"{self.directory}/{start:020}.start"

    def check_still_there(self) -> None:
        """A topic made again under the same name is another topic."""
        if self.topic.id:
            current = Catalog(self.fs, self._root).load(self.topic.name)
            if current is None or current.id != self.topic.id:
                raise UnknownTopicError(f"topic {self.topic.name!r} has been deleted")
        if not self.topic.imported and self.fs.size(self.directory) is None:
            raise DamageError(self.directory, 0, "the directory is missing")

    def listing(self) -> Listing:
        names = self.fs.names(self.directory)
        joined = f"/{'/'.join(names)}/"
        start = max(map(int, _STARTS.findall(joined)), default=0)
        bases = sorted(map(int, _LOGS.findall(joined)))
        self._bases = bases = bases[bisect_left(bases, start) :]
        return Listing(names, start, bases)

    def bases(self) -> list[int]:
        """The base offsets of the segments that are there now, in order."""
        return self.listing().bases

    def base_for(self, offset: int) -> int | None:
        """The segment to look in: the last that starts at or before `offset`, or else the first."""
        bases = self._bases  # a sealed segment that is still there need not be listed again
        found = bisect_right(bases, offset)
        if not 0 < found < len(bases) or self.fs.size(self.segment(bases[found - 1]).log) is None:
            bases = self.bases()
            found = bisect_right(bases, offset)
        return bases[max(0, found - 1)] if bases else None

    def sealed_max_timestamp(self, base: int) -> tuple[int, int | None]:
        if (found := self._max_timestamps.get(base)) is None:
            found = self._max_timestamps[base] = self.segment(base).max_timestamp()
        return found

    def forget_before(self, start: int) -> None:
        known = self._max_timestamps.copy()  # a reader may be adding to it
        self._max_timestamps = {base: known[base] for base in known if base >= start}
