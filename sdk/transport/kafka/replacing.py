"""Places records again, in a topic that has replaced theirs and has other partitions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from storage_local.records.record import Record

from ...accumulator.batch import ProducerBatch
from ...errors import InvalidValueError, ProducerError
from ...record import ANY_QUEUE, Message, Queue
from ...routing.choice import Choice
from ...routing.murmur2 import partition_for_key
from .encoding import decode
from .failure import Failure
from .partition import Sendable


def place_again(
    batch: ProducerBatch, part: Sendable, old_partition: int, queues: Sequence[Queue]
) -> Iterator[tuple[int, Sendable]]:
    """Split a part of a batch by its records' new partitions. Fail those that have none."""
    records, codec_id = decode(part.encoded)
    places: dict[int | str, list[int]] = defaultdict(list)
    for number, (index, record) in enumerate(zip(part.record_ids, records, strict=True)):
        try:
            places[_place(batch, index, record, old_partition, queues)].append(number)
        except ProducerError as error:
            places[str(error)].append(number)
    for place, numbers in places.items():
        record_ids = [part.record_ids[number] for number in numbers]
        placed = part.part(record_ids, [records[number] for number in numbers], codec_id)
        if isinstance(place, str):
            part.listener.on_failed(placed, Failure(place, retriable=False))
        else:
            yield place, placed


def _place(
    batch: ProducerBatch, index: int, record: Record, partition: int, queues: Sequence[Queue]
) -> int:
    """Choose a new partition for a record of `partition`, or raise ProducerError."""
    choices = batch.choices or []
    choice = choices[index] if index < len(choices) else None
    if choice is True:
        if partition >= len(queues):
            raise InvalidValueError(f"topic {batch.topic!r} has no partition {partition} now")
        return partition
    if choice is not None:
        again = Choice(choice[0], _as_message(batch.topic, record), choice[1])
        again.make(queues, [queue for queue in queues if queue.available] or queues)
        if again.queue is not None and again.queue is not ANY_QUEUE:
            return again.queue.id % len(queues)
    elif record.key is not None:
        return partition_for_key(record.key, len(queues))
    return partition % len(queues)


def _as_message(topic: str, record: Record) -> Message:
    headers, tag = record.headers, record.tag
    given = tuple(headers if tag is None else headers[:-1])
    return Message(topic, record.value, record.key, given, record.timestamp_ms, None, tag)
