"""What is kept of failed records, so that each one's error can show its Message.

Nothing is kept before a record fails. Then its batch is copied as it is, and decoded only when
somebody asks. Where other records of the batch were stored, only the failed ones are kept.
"""

from array import array
from collections.abc import Collection, Iterable

from attrs import evolve

from storage_local.records.builder import BatchBuilder
from storage_local.records.codecs import Codec
from storage_local.records.decoder import decode_records
from storage_local.records.header import HEADER_SIZE
from storage_local.records.record import Record
from storage_local.records.tags import TAG_HEADER

from ..delivery import Delivery, new_delivery
from ..errors import DeliveryError
from ..message import Message
from ..routing import hints
from ..runtime.completion import Completion, ProducerState
from .batch import PreparedRecord, ProducerBatch

_MESSAGE_OVERHEAD = 256


class FailedBatch:
    """A copy of all the records of a batch."""

    def __init__(self, batch: ProducerBatch) -> None:
        self.indexes = range(batch.record_count)
        self.size = batch.size
        self._topic = batch.topic
        self._base_timestamp = batch.base_timestamp
        self._is_hinted = batch.mark == hints.HINTED
        self._named = _named_partitions(batch.named_runs())
        self._originals = batch.originals or {}
        self._content: tuple[bytes, Codec | None] | list[Record] = batch.copy_records()

    def message(self, index: int) -> Message:
        content = self._content  # read once, because any thread may get here
        if isinstance(content, tuple):
            data, codec = content
            data = data if codec is None else codec.decompress(data)
            self._content = content = decode_records(
                data, len(self.indexes), 0, self._base_timestamp
            )
        partition = self._named[index] if index < len(self._named) else -1
        original = self._originals.get(index)
        return _message(self._topic, content[index], partition, self._is_hinted, original)


class FailedMessages:
    """Some of the records of a batch."""

    def __init__(self) -> None:
        self._messages: dict[int, Message] = {}
        self.size = 0

    @property
    def indexes(self) -> Collection[int]:
        return sorted(self._messages)

    def add(self, messages: Iterable[tuple[int, Message]]) -> None:
        for index, message in messages:
            self._messages[index] = message
            fields = message.key, message.value, *[value for _, value in message.headers]
            self.size += _MESSAGE_OVERHEAD + sum(len(field or b"") for field in fields)

    def message(self, index: int) -> Message:
        return self._messages[index]


class FailedRecord:
    """A record that never joined a batch."""

    indexes = range(1)

    def __init__(self, record: PreparedRecord) -> None:
        record.choice = None  # it holds the selector's argument, which may be large
        self._record = record
        self.size = record.size

    def message(self, index: int) -> Message:
        record = self._record
        if record.deferral is not None:
            return record.deferral[0]
        builder = BatchBuilder(bytearray(record.size), 0)
        builder.append(0, None, None, record.headers)
        [decoded] = decode_records(builder.buffer[HEADER_SIZE : builder.size], 1, 0, 0)
        decoded = Record(0, record.timestamp_ms, record.key, record.value, decoded.headers)
        is_hinted = record.mark == hints.HINTED
        return _message(record.topic, decoded, record.partition, is_hinted, record.original)


def keep_unsettled(batch: ProducerBatch) -> None:
    """Give the completion the records that have no outcome yet, which are about to fail."""
    parts = batch.completion.parts
    if parts is None:
        batch.completion.failed = FailedBatch(batch)
    else:
        keep_some(batch, [index for index in range(batch.record_count) if index not in parts])


def keep_some(batch: ProducerBatch, indexes: Iterable[int]) -> None:
    """Give the completion these records, which are about to fail."""
    if batch.decoded is None:  # a batch may fail in as many parts as it has records
        batch.decoded = FailedBatch(batch)
    kept = batch.completion.failed
    if not isinstance(kept, FailedMessages):
        kept = batch.completion.failed = FailedMessages()
    kept.add((index, batch.decoded.message(index)) for index in indexes)


def dropped_delivery(state: ProducerState, record: PreparedRecord, reason: str) -> Delivery:
    """Return the failed delivery of a record that found no memory. Do not hold the lock.

    flush() raises it only if there is an `on_failure`, and that has not handled it.
    """
    completion = Completion(state, record.topic)
    completion.failed = FailedRecord(record)
    handler = state.failure_handler
    if handler is not None:
        handler.give_way()
    with state.lock:
        completion.drop(reason)
    return new_delivery(completion, 0, record.timestamp_ms)


def fail_alone(state: ProducerState, record: PreparedRecord, error: DeliveryError) -> Delivery:
    """Return the failed delivery of a record that is written with no batch, such as a half one."""
    completion = Completion(state, record.topic)
    completion.failed = FailedRecord(record)
    with state.lock:
        completion.fail(error.with_traceback(None), 1)
    return new_delivery(completion, 0, record.timestamp_ms)


def _named_partitions(runs: list[int]) -> "array[int]":
    """By index, as far as any record named a partition: that one, or -1."""
    named = array("i", [-1]) * runs[-2]
    for start, end, partition in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
        named[start:end] = array("i", [partition]) * (end - start)
    return named


def _message(
    topic: str, record: Record, partition: int, is_hinted: bool, original: Message | None
) -> Message:
    """Return the message as it was sent, without the headers that we have added."""
    if original is not None:
        return evolve(original, value=record.value, key=record.key)
    headers, tag = record.headers, None
    if is_hinted:
        headers.pop()
    if headers and headers[-1][0] == TAG_HEADER and record.tag:
        tag = record.tag
        headers.pop()
    named = None if partition < 0 else partition
    return Message(topic, record.value, record.key, tuple(headers), record.timestamp_ms, named, tag)
