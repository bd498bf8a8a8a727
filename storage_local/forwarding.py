"""What every writer must know of a spool: how far it has been forwarded. See docs/formats.md.

Retention can run in any process, so this is read from the files and not asked of a forwarder.
"""

import hashlib
import os
import struct

from .io.fs import SPOOL_SETTINGS
from .log.core import Log
from .records.header import crc32c
from .topics import Topic

POSITIONS = "spool/positions"
#: Under POSITIONS. A store that is not a spool has a directory of positions here for each cluster.
CLUSTERS = "clusters"

#: A position's size in each format. Both start with these fields and end with a CRC-32C.
POSITION_SIZES = {1: 43, 2: 128}
POSITION_SIZE = POSITION_SIZES[2]
_START = struct.Struct(">B8s8sq")  # format; fingerprints of the topic and the cluster; offset


def is_spool(root: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.join(root, SPOOL_SETTINGS))


def is_forwarded(topic: Topic) -> bool:
    """Whether a spool forwards a topic. It skips the store's and a broker's internal topics."""
    return not (topic.name.startswith("%") or (topic.imported and topic.name.startswith("__")))


def fingerprint(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]


def is_sound_position(data: bytes) -> bool:
    """Whether the bytes begin with a whole position."""
    size = POSITION_SIZES.get(data[0], 0) if data else 0
    return 0 < size <= len(data) and crc32c(data[: size - 4]).to_bytes(4) == data[size - 4 : size]


def saved_offset(log: Log, name: str, partition: int) -> int:
    """The highest offset that has been forwarded from a partition to any cluster, or 0."""
    site = log.site
    positions = os.path.join(site.root, POSITIONS)
    clusters = os.path.join(positions, CLUSTERS)
    directories = [positions, *(os.path.join(clusters, each) for each in site.fs.names(clusters))]
    return max(_offset_in(log, directory, name, partition) for directory in directories)


def first_offset_needed(log: Log, name: str, partition: int) -> int | None:
    """In a spool, return the first offset that is not forwarded, or 0 if no position is intact."""
    site = log.site
    if site.fs.size(os.path.join(site.root, SPOOL_SETTINGS)) is None:
        return None
    if not is_forwarded(log.topic(name)):
        return None
    directory = os.path.join(site.root, POSITIONS)
    if offset := _offset_in(log, directory, name, partition):
        # Sync it, so that power loss cannot move it back to records that we then delete.
        site.fs.sync(os.path.join(directory, f"{name}-{partition}"))
    return offset


def _offset_in(log: Log, directory: str, name: str, partition: int) -> int:
    path = os.path.join(directory, f"{name}-{partition}")
    try:
        data = log.site.fs.read(path, 0, POSITION_SIZE)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    if not is_sound_position(data):
        return 0
    _, topic, _, offset = _START.unpack_from(data)
    return int(offset) if topic == fingerprint(log.topic(name).id) else 0
