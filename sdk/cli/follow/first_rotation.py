"""Notice the rotation of a log whose text the follower has never seen.

Such a log has no checksums by which to find it again under a name of an unknown form. All that is
known is which file it had, and the time of the last look.
"""

import os
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from attrs import Factory, frozen

from .birth import TICK_NS
from .names import Found, uncompressed_name


class FileId(NamedTuple):
    """A deleted file's inode often goes to the very next new file, so the birth time counts too.

    The device is left out, because its number can change at each mount.
    """

    inode: int
    #: Zero if the file system does not tell.
    born_ns: int

    @classmethod
    def of(cls, found: Found) -> "FileId":
        return cls(found.status.st_ino, found.born_ns)


@frozen
class LastLook:
    time_ns: int = 0
    #: The file of each log that was empty, and had no rotated file with text.
    empty: dict[str, FileId] = Factory(dict)

    def is_untouched(self, live: Found | None) -> bool:
        return live is not None and live.status.st_ctime_ns < self.time_ns - TICK_NS

    def was_replaced(self, live: Found) -> bool:
        return live.path in self.empty and self.empty[live.path].inode != live.status.st_ino

    def same_files(self, log: str, spares: Iterable[Found]) -> list[Found]:
        """List the other names of an empty log's file. Without birth times, that is a guess."""
        if (seen := self.empty.get(log)) is None:
            return []
        inode = seen.inode
        return [f for f in spares if f.status.st_ino == inode and FileId.of(f) == seen]

    def is_rotation(self, log: str, same: Found) -> bool:
        """Whether one of `same_files` is sure to be the log's, and has a name to learn from."""
        return self.empty[log].born_ns != 0 and bool(numbered_forms(log, [same]))

    def written_since(self, files: Iterable[Found]) -> set[str]:
        since_ns = self.time_ns - TICK_NS
        return {f.path for f in files if f.status.st_size and f.status.st_mtime_ns >= since_ns}


def numbered_forms(log: str, files: Iterable[Found]) -> list[Found]:
    """List the files named as the log with a number added, as app_1.log or app.log.v2.bak."""
    stem, extension = os.path.splitext(log)
    return [
        found
        for found in files
        if found.path.startswith(stem)
        and _added_number(extension).fullmatch(uncompressed_name(found.path), len(stem))
    ]


@cache
def _added_number(extension: str) -> re.Pattern[str]:
    extension = re.escape(extension)
    return re.compile(rf"[._ (-]+\d[\d._:T)-]*{extension}|{extension}[._ (~-].*\d.*")
