"""The bytes of a queue table, which opens each file of the log but the first."""

import struct
from collections.abc import Callable, Mapping
from typing import Protocol

from ...topics import is_topic_name

_TOPIC = struct.Struct(">QIB")  # id, queue count, name size; then the name and the queues
_QUEUE = struct.Struct(">iqqqq")  # partition, batches, next offset, largest timestamp, bytes


class Totals(Protocol):
    """What a table holds of a queue."""

    partition: int
    count: int
    offset: int
    newest: int
    size: int


def pack_table(topics: Mapping[str, tuple[int, Mapping[int, Totals]]]) -> bytes:
    """`topics` has each topic's id and queues, by its name."""
    parts = []
    for name, (topic_id, queues) in topics.items():
        parts += [_TOPIC.pack(topic_id, len(queues), len(name)), name.encode()]
        parts += [
            _QUEUE.pack(q.partition, q.count, q.offset, q.newest, q.size) for q in queues.values()
        ]
    return b"".join(parts)


def unpack_table(data: bytes | memoryview, open_queue: Callable[[str, int, int], Totals]) -> bool:
    """Set the totals of each `open_queue(name, topic_id, partition)`. Return False if damaged."""
    at = 0
    try:
        while at < len(data):
            topic_id, count, name_size = _TOPIC.unpack_from(data, at)
            start = at + _TOPIC.size + name_size
            name = str(data[start - name_size : start], "ascii")
            at = start + count * _QUEUE.size
            if at > len(data) or not is_topic_name(name):  # it becomes part of a path
                return False
            for partition, *totals in _QUEUE.iter_unpack(data[start:at]):
                queue = open_queue(name, topic_id, partition)
                queue.count, queue.offset, queue.newest, queue.size = totals
    except (struct.error, UnicodeDecodeError):
        return False
    return True
