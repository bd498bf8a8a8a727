"""What every writer must know of a spool: how far it has been forwarded. See docs/spool.md.

Retention can run in any process, so this is read from the files and not asked of a forwarder.
"""

import hashlib
import os
import struct
from typing import TYPE_CHECKING, Any

from crc32c import crc32c

from .topics import Topic

if TYPE_CHECKING:
    from .reader import StoreReader

SETTINGS = "spool/spool.json"
POSITIONS = "spool/positions"

_FORMAT = 1
_FIELDS = struct.Struct(">B8s8sqqhi")
POSITION_SIZE = _FIELDS.size + 4


def is_forwarded(topic: Topic) -> bool:
    """Not %DELAY% and its like, nor a broker's own topics."""
    return not (topic.name.startswith("%") or (topic.imported and topic.name.startswith("__")))


def fingerprint(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]


def pack_position(*fields: bytes | int) -> bytes:
    """The topic's and the cluster's fingerprints, the offset, producer id, epoch and sequence."""
    data = _FIELDS.pack(_FORMAT, *fields)
    return data + crc32c(data).to_bytes(4)


def unpack_position(data: bytes) -> tuple[Any, ...] | None:
    """What `pack_position` took, or None if the bytes are damaged."""
    if len(data) != POSITION_SIZE or crc32c(data[:-4]).to_bytes(4) != data[-4:]:
        return None
    return _FIELDS.unpack_from(data)[1:] if data[0] == _FORMAT else None


def saved_offset(store: "StoreReader", name: str, partition: int) -> int:
    """The highest offset that a forwarding position has saved for a partition, or 0."""
    site = store._live_layout.site
    path = os.path.join(site.root, POSITIONS, f"{name}-{partition}")
    try:
        fields = unpack_position(site.fs.read(path, 0, POSITION_SIZE))
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return int(fields[2]) if fields and fields[0] == fingerprint(store.topic(name).id) else 0


def first_offset_needed(store: "StoreReader", name: str, partition: int) -> int | None:
    """A retention hold. In doubt it keeps everything, as the forwarder would send everything."""
    site = store._live_layout.site
    if site.fs.size(os.path.join(site.root, SETTINGS)) is None:
        return None
    if not is_forwarded(topic := store.topic(name)):
        return None
    path = os.path.join(site.root, POSITIONS, f"{name}-{partition}")
    try:
        fields = unpack_position(site.fs.read(path, 0, POSITION_SIZE))
    except FileNotFoundError:
        return 0
    if not fields or fields[0] != fingerprint(topic.id):
        return 0
    site.fs.sync(path)  # or power loss could put the position behind a deletion
    return int(fields[2])
