"""What this process has open."""

from contextlib import suppress
from pathlib import Path


def open_under(directory):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # such as the listing's own
            found.append(link.readlink())
    return [path for path in found if path.is_relative_to(directory.resolve())]
