"""How far a partition has been forwarded.

A position is a few bytes that are overwritten in place. They lie in one sector, so power loss
leaves the old ones or the new, and saving them needs no free space.
"""

from attrs import frozen

from storage_local.forwarding import POSITION_SIZE, pack_position, unpack_position

from ..kafka.protocol import ProducerId

#: Nothing has been forwarded.
BLANK = bytes(POSITION_SIZE)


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
        return pack_position(self.topic, self.cluster, self.offset, *producer, self.sequence)


def parse_position(data: bytes) -> Position | None:
    """None if the bytes are damaged."""
    if (fields := unpack_position(data)) is None:
        return None
    topic, cluster, offset, producer_id, epoch, sequence = fields
    producer = ProducerId(producer_id, epoch) if producer_id >= 0 else None
    return Position(topic, offset, producer, cluster, sequence)
