"""What a target in memory has been sent."""

from collections import Counter
from math import inf

from attrs import field, frozen

from storage_local.records.decoder import decode_batch
from storage_local.records.tags import TAG_HEADER

from ..message import Delay, Half, Header
from ..routing.queue import Queue

_DELAY_HEADER = "forebay.testing.delay"
_HALF_HEADER = "forebay.testing.half"
_OWN_HEADERS = (TAG_HEADER, _DELAY_HEADER, _HALF_HEADER)


@frozen
class SentRecord:
    """One record, as bytes. `offset` is None in a batch that was not stored."""

    topic: str
    value: bytes | None
    key: bytes | None
    headers: list[Header]
    tag: str | None
    timestamp_ms: int
    partition: int
    offset: int | None
    broker: str
    _visible_at_ms: float = field(repr=False, eq=False)
    _transaction: str | None = field(repr=False, eq=False)


@frozen
class SentBatch:
    """One attempt to store a batch. `size` is in bytes, after compression."""

    topic: str
    partition: int
    broker: str
    records: list[SentRecord]
    size: int
    sent_at_ms: float
    stored: bool
    #: What the producer was told, unless that was success.
    error: str | None


def hiding_header(until: Delay | Half) -> Header:
    if isinstance(until, Delay):
        return _DELAY_HEADER, b"%d" % until.delay_ms
    return _HALF_HEADER, until.transaction_id.encode()


class Ledger:
    def __init__(self) -> None:
        self.attempts: list[SentBatch] = []
        #: Whether each settled transaction was committed.
        self.verdicts: dict[str, bool] = {}
        self._next_offsets: Counter[tuple[str, Queue]] = Counter()

    def enter(
        self, topic: str, queue: Queue, sealed: bytes, now_ms: float, store: bool, error: str | None
    ) -> int | None:
        """Return the batch's base offset, if it is stored."""
        base = self._next_offsets[topic, queue] if store else None
        records = []
        for record in decode_batch(sealed):
            headers = dict(record.headers)
            transaction = headers.get(_HALF_HEADER)
            records.append(
                SentRecord(
                    topic,
                    record.value,
                    record.key,
                    [header for header in record.headers if header[0] not in _OWN_HEADERS],
                    record.tag,
                    record.timestamp_ms,
                    queue.id,
                    None if base is None else base + record.offset,
                    queue.broker,
                    now_ms + float(headers.get(_DELAY_HEADER) or -inf),
                    None if transaction is None else transaction.decode(),
                )
            )
        if store:
            self._next_offsets[topic, queue] += len(records)
        self.attempts.append(
            SentBatch(topic, queue.id, queue.broker, records, len(sealed), now_ms, store, error)
        )
        return base

    def is_visible(self, record: SentRecord, now_ms: float) -> bool:
        if record._transaction is not None:
            return self.verdicts.get(record._transaction, False)
        return record._visible_at_ms <= now_ms
