"""Which files a job's patterns name, and which others are their rotated forms."""

import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from attrs import Factory, define

from storage_local.io.fs import has_settled
from storage_local.io.letter_case import other_spelling

from .birth import TICK_NS, birth_ns

_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4)$")
# The year comes first or last, or these are seconds since 1970.
_DATE = r"[._-](?:20\d\d[._-]?[0-5]\d|(?:[0-3]\d[._-]?){2}20\d\d|\d{10})[\d._:T-]*"
# app.log.1, app.log-20260131 and app.log.old; then app.1.log and app-2026-01-31.log.
_SUFFIXED = re.compile(rf"(.+?)(?:(?:{_DATE}|\.\d+)(?:\.old)?|\.old)()", re.DOTALL)
_INFIXED = re.compile(rf"(.+?)(?:{_DATE}|\.\d{{1,3}})(\.[A-Za-z]+)", re.DOTALL)
# Any other error ends the run. To take a file for gone would send it again when it is back.
_ABSENT = FileNotFoundError, NotADirectoryError
_NUMBER = re.compile(r"\.(\d{1,5})")
# What a script may add to the name of a log's copy: a number or a date, and a word for a backup.
_ADDED_NUMBER = r"[._ (~-]+v?\d[\d._:TZ)~-]*"
_ADDED_WORD = r"(?:[._ -]+(?i:bak|backup|copy|old|orig|prev|previous|rotated|saved?)|~)"


class Found(NamedTuple):
    """A regular file, as it was listed."""

    path: str
    #: The path that its lines were written to. It differs from `path` for a rotated file.
    origin: str
    #: Whether a pattern names the file itself.
    is_named: bool
    status: os.stat_result

    @property
    def inode(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def born_ns(self) -> int:
        return birth_ns(self.path, self.status)

    @property
    def is_archive(self) -> bool:
        """Whether its name ends as a compressed file's does."""
        return self.path != uncompressed_name(self.path)

    @property
    def may_be_live(self) -> bool:
        """Whether its name may be a rotated one or a log's own, as web.1.log under `*.log`."""
        looks_rotated = self.path != self.origin and _is_infixed(self.path)
        return self.is_named and looks_rotated and not self.is_archive


def absolute_pattern(text: str) -> str:
    """Make a pattern absolute. The name of a file that exists is taken literally."""
    text = os.path.expanduser(text)
    pattern = glob.escape(text) if os.path.lexists(text) else text
    pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
    return os.path.join(pattern, "*") if os.path.basename(pattern) == "**" else pattern


def is_under(pattern: str, directory: str) -> bool:
    """Whether every file that a pattern can match is in or below a directory."""
    while (literal := _literal(pattern)) is None:
        pattern = os.path.dirname(pattern)
    return Path(os.path.realpath(literal)).is_relative_to(os.path.realpath(directory))


def uncompressed_name(path: str) -> str:
    return _COMPRESSED.sub("", path)


def is_dated(path: str) -> bool:
    return re.search(_DATE, os.path.basename(path)) is not None


def is_backup_name(origin: str, path: str) -> bool:
    """Whether a name says that it is a log's backup, as app.bak and app.log.v2.bak do."""
    return _adds(origin, path, f"(?:{_ADDED_NUMBER})?{_ADDED_WORD}(?:{_ADDED_NUMBER}|\\d+)?")


def is_derived_name(origin: str, path: str) -> bool:
    """Whether a name may be that of a copy or of another log, as app-2.log and app.log.Mon may."""
    return path.startswith(origin) or _adds(origin, path, _ADDED_NUMBER)


def _adds(origin: str, path: str, addition: str) -> bool:
    stem, extension = os.path.splitext(origin)
    extension = re.escape(extension)
    form = f"{addition}(?:{extension})?|{extension}{addition}"
    return path.startswith(stem) and bool(re.fullmatch(form, uncompressed_name(path)[len(stem) :]))


def rotated_form(origin: str, path: str) -> re.Pattern[str] | None:
    """Return a pattern for names like a rotated file's, unless it needs none or gives no hint."""
    log, name = os.path.basename(origin), os.path.basename(path)
    stem = os.path.splitext(log)[0]
    if log in _earlier_names(name) or not name.startswith(stem):
        return None
    parts = re.split(r"\d+", uncompressed_name(name).removeprefix(stem))
    return re.compile(re.escape(stem) + r"\d+".join(map(re.escape, parts)))


def oldest_first(found: Found) -> tuple[bool, int, int, str]:
    """Order one log's files. A number is surer than a time, which compression may change."""
    name = os.path.basename(uncompressed_name(found.path))
    number = _NUMBER.fullmatch(name.removeprefix(os.path.basename(found.origin)))
    age = int(number[1]) if number else -1
    return found.path == found.origin, -age, found.status.st_mtime_ns, found.path


@lru_cache(1 << 16)
def _earlier_names(name: str) -> tuple[str, ...]:
    """Return the names that a file may have had before rotation, the likeliest first."""
    plain = uncompressed_name(name)
    matches = (_SUFFIXED.fullmatch(plain), _INFIXED.fullmatch(plain))
    return *(match[1] + match[2] for match in matches if match), plain, name


def numbered_logs(files: Iterable[Found]) -> set[str]:
    """Return the logs whose own names look rotated, such as 10.0.0.1.log.

    Where `*.log` matches such a name, only a rotated form, as 10.0.0.1.log.1, shows that it is not.
    """
    origins = {found.origin for found in files}
    return {origin for origin in origins if _is_infixed(origin)}


@lru_cache(1 << 16)
def _is_infixed(path: str) -> bool:
    return _INFIXED.fullmatch(os.path.basename(path)) is not None


class _Wanted:
    """The names that are followed in one directory."""

    def __init__(self) -> None:
        self.literals: dict[str, int] = {}
        self.wildcards: dict[str, int] = {}

    def rank(self, name: str) -> int | None:
        """Return the number of a pattern that matches, or None."""
        if name in self.literals:
            return self.literals[name]
        for pattern, rank in self.wildcards.items():
            if fnmatchcase(name, pattern) and (name[0] != "." or pattern[0] == "."):
                return rank
        return None


@define
class _Learned:
    """What is known of a log's rotated files whose names have one form."""

    #: When the first of them was last written to.
    modified_ns: int
    #: When the first of them was last seen as the live log, or zero. Later ones are born after it.
    live_ns: int
    #: The names that such files are known to have had, without a suffix for compression.
    paths: set[str] = Factory(set)

    def includes(self, found: Found) -> bool:
        """Whether a file with such a name is one of them, and not older or another log."""
        return found.status.st_mtime_ns >= self.modified_ns and (
            uncompressed_name(found.path) in self.paths
            or not 0 < found.born_ns < self.live_ns - TICK_NS
        )


class Names:
    """Lists the files of absolute patterns, except in or under the directory pattern `excluded`."""

    def __init__(self, patterns: Sequence[str], olddir: str | None = None, excluded: str = ""):
        self._olddir = olddir
        self._excluded = os.path.join(excluded, "*") if excluded else None
        #: By directory, and then by a log and a form of its rotated names.
        self._learned: dict[str, dict[tuple[str, re.Pattern[str]], _Learned]] = {}
        self._patterns: dict[str, list[tuple[str, int]]] = {}
        for rank, pattern in enumerate(patterns):
            directory, name = os.path.split(pattern)
            self._patterns.setdefault(directory, []).append((name, rank))
        self._wanted: dict[str, _Wanted] = {}
        #: The symbolic links among the files, and the directories that no pattern names.
        self._also_watched: list[str] = []
        self._versions: list[tuple[int, int]] | None = None

    def rank(self, origin: str) -> int | None:
        """Return the number of the pattern that names a path, as of the last `find`."""
        directory, name = os.path.split(origin)
        return self._wanted[directory].rank(name) if directory in self._wanted else None

    def learn(self, origin: str, path: str, modified_ns: int, live_ns: int) -> bool:
        """Note that a log was rotated to `path`. Return whether such names are new to us.

        From now on, later files whose names differ from it only in their numbers are listed too.
        """
        if (form := rotated_form(origin, path)) is None:
            return False
        directory, log = os.path.split(origin)
        forms = self._learned.setdefault(directory, {})
        is_new = (log, form) not in forms
        learned = forms.setdefault((log, form), _Learned(modified_ns, live_ns))
        learned.modified_ns = min(learned.modified_ns, modified_ns)
        learned.live_ns = min(filter(None, (learned.live_ns, live_ns)), default=0)
        learned.paths.add(uncompressed_name(path))
        return is_new

    def forget(self, origin: str, form: re.Pattern[str]) -> None:
        """Stop listing the files of a form that was learned by mistake."""
        directory, log = os.path.split(origin)
        self._learned.get(directory, {}).pop((log, form), None)

    def may_have_changed(self) -> bool:
        """Whether a file may have come, gone or moved since the last `find`. This is cheap."""
        return self._versions != self._read_versions()

    def find(self) -> dict[str, Found]:
        """Return the named files and their rotated forms, by path. Links are resolved."""
        watched, versions = self._also_watched, self._read_versions()
        listings = self._find_directories()
        places = [(directory, directory) for directory in self._wanted]
        if self._olddir is not None:
            places += [(os.path.realpath(os.path.join(d, self._olddir)), d) for d in self._wanted]
        self._also_watched += sorted({place for place, _ in places}.difference(listings))
        found = {}
        for place, home in places:
            names = listings[place] if place in listings else _list_directory(place)
            found.update({each.path: each for each in self._files(place, names, home)})
        for path in numbered_logs(found.values()) & found.keys():
            found[path] = found[path]._replace(origin=path)
        now_ms = time.time_ns() // 1_000_000
        is_sure = all(has_settled(changed // 1_000_000, now_ms) for _, changed in versions)
        self._versions = versions if is_sure and watched == self._also_watched else None
        return found

    def _find_directories(self) -> dict[str, Sequence[str]]:
        """Work out what is wanted in each directory, and return the patterns' own listings."""
        self._wanted, self._also_watched = {}, []
        listings: dict[str, Sequence[str]] = {}
        for pattern, names in self._patterns.items():
            for directory in map(os.path.realpath, _directories(pattern)):
                if self._is_excluded(directory):
                    continue
                wanted = self._wanted.setdefault(directory, _Wanted())
                for name, rank in names:
                    literal = _literal(name)
                    group = wanted.wildcards if literal is None else wanted.literals
                    group.setdefault(literal or name, rank)
                listings[directory] = []
        for directory in listings:
            entries = []
            with suppress(*_ABSENT, PermissionError):
                entries = list(os.scandir(directory))
            listings[directory] = [entry.name for entry in entries]
            literals = self._wanted[directory].literals
            for name in literals.keys() - listings[directory]:
                with suppress(OSError):  # on macOS, App.log is also a name of app.log
                    if other := other_spelling(os.path.join(directory, name)):
                        literals.setdefault(other, literals[name])
            for link in (entry for entry in entries if entry.is_symlink()):
                if (number := self._wanted[directory].rank(link.name)) is not None:
                    home, name = os.path.split(os.path.realpath(link.path))
                    self._also_watched.append(link.path)
                    if not self._is_excluded(home):
                        self._wanted.setdefault(home, _Wanted()).literals.setdefault(name, number)
        return listings

    def _is_excluded(self, directory: str) -> bool:
        return self._excluded is not None and fnmatchcase(f"{directory}/", self._excluded)

    def _files(self, place: str, names: Iterable[str], home: str) -> Iterator[Found]:
        rank = self._wanted[home].rank
        here, there = os.path.join(place, ""), os.path.join(home, "")
        for name in names:
            origin = next((each for each in _earlier_names(name) if rank(each) is not None), None)
            if origin is None:
                if place in self._learned and (found := self._of_learned_form(place, name)):
                    yield found
            elif status := regular_status(here + name):
                is_named = place == home and rank(name) is not None
                yield Found(here + name, there + origin, is_named, status)

    def _of_learned_form(self, directory: str, name: str) -> Found | None:
        path, plain = os.path.join(directory, name), uncompressed_name(name)
        for (log, form), learned in self._learned[directory].items():
            if form.fullmatch(plain) and (status := regular_status(path)):
                found = Found(path, os.path.join(directory, log), False, status)
                if learned.includes(found):
                    return found
        return None

    def _read_versions(self) -> list[tuple[int, int]]:
        versions = []
        directories = [each for pattern in self._patterns for each in _directories(pattern)]
        for path in directories + self._also_watched:
            with suppress(OSError):
                status = os.stat(path)
                is_directory = stat.S_ISDIR(status.st_mode)
                versions.append((status.st_ino, status.st_ctime_ns if is_directory else 0))
        return versions


def regular_status(path: str) -> os.stat_result | None:
    """Return a regular file's status, or None for a link, any other kind, or nothing."""
    try:
        status = os.lstat(path)
    except _ABSENT:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def all_files(directory: str) -> Iterator[Found]:
    for name in _list_directory(directory):
        if status := regular_status(path := os.path.join(directory, name)):
            yield Found(path, "", False, status)


def _list_directory(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except (*_ABSENT, PermissionError):
        return []


@lru_cache(1 << 16)
def _literal(pattern: str) -> str | None:
    """Return the one name that a pattern can match, or None if it has a wildcard."""
    text = re.sub(r"\[([*?[])\]", r"\1", pattern)
    return text if glob.escape(text) == pattern else None


def _directories(pattern: str) -> list[str]:
    literal = _literal(pattern)
    return [literal] if literal else sorted(glob.glob(os.path.join(pattern, ""), recursive=True))
