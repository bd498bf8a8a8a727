"""What a target says of records that it has stored."""

from attrs import define, frozen

from .routing.queue import Queue


@frozen
class Receipt:
    """Where one record was stored. `offset` is None if the target did not say."""

    topic: str
    partition: int
    offset: int | None
    timestamp_ms: int


@define
class Ack:
    """One answer for a run of consecutive records. Receipts are only built on request.

    A transport with more to say subclasses this and Receipt.
    """

    base_offset: int | None

    def receipt(self, topic: str, queue: Queue, index: int, timestamp_ms: int) -> Receipt:
        """The receipt of the run's `index`th record."""
        offset = None if self.base_offset is None else self.base_offset + index
        return Receipt(topic, queue.id, offset, timestamp_ms)
