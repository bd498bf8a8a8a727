"""How far a partition has been forwarded.

A position is a few bytes that are overwritten in place. They lie in one sector, so power loss
leaves the old ones or the new, and saving them needs no free space.
"""

import hashlib
import struct

from attrs import frozen
from crc32c import crc32c

from ..kafka.protocol import ProducerId

_FORMAT = 1
_FIELDS = struct.Struct(">B8s8sqqhi")
SIZE = _FIELDS.size + 4
#: Nothing has been forwarded.
BLANK = bytes(SIZE)


@frozen
class Position:
    #: Tells the local topic from an earlier one of the same name.
    topic: bytes
    #: Kafka has every record before this local offset, or has refused it for good.
    offset: int = 0
    #: None if no batch is in doubt. Otherwise the batch at `offset` is sent as this producer of
    #: this cluster, with this sequence, and those behind it follow on.
    producer: ProducerId | None = None
    cluster: bytes = bytes(8)
    sequence: int = 0

    def to_bytes(self) -> bytes:
        producer = self.producer or (-1, -1)
        data = _FIELDS.pack(
            _FORMAT, self.topic, self.cluster, self.offset, *producer, self.sequence
        )
        return data + crc32c(data).to_bytes(4)


def parse_position(data: bytes) -> Position | None:
    """None if the bytes are damaged."""
    if len(data) != SIZE or crc32c(data[:-4]).to_bytes(4) != data[-4:] or data[0] != _FORMAT:
        return None
    _, topic, cluster, offset, producer_id, epoch, sequence = _FIELDS.unpack_from(data)
    producer = ProducerId(producer_id, epoch) if producer_id >= 0 else None
    return Position(topic, offset, producer, cluster, sequence)


def fingerprint(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:8]
