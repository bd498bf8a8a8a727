"""Append exactly once, whenever the process dies.

A parcel's batches carry a random producer id. Before the append, a note saves them with the
partition's end offset. Whoever finds that note looks for the id from that offset on.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from attrs import define

from ..errors import StoreError, UnknownTopicError
from ..records.builder import BatchBuilder, lone_batch_size
from ..records.codecs import codec_for_id
from ..records.header import HEADER_SIZE, read_header, write_header

if TYPE_CHECKING:
    from ..store import Store

#: A timestamp, a key, a value and encoded headers.
Row = tuple[int, bytes | None, bytes | None, bytes]

_BATCH_BYTES = 64 << 10


@define
class Parcel:
    topic: str
    partition: int
    batches: list[bytearray]
    #: If the batches are in the log, they are at this offset or after it.
    search_from: int = 0

    @property
    def record_count(self) -> int:
        return sum(read_header(batch).record_count for batch in self.batches)

    def aim(self, store: "Store") -> None:
        with store._locked():  # so that the end is not one that a failing append takes back
            self.search_from = 0
            with suppress(UnknownTopicError):
                if self.partition < (topic := store.topic(self.topic)).num_partitions:
                    self.search_from = store._live_layout.next_offset(topic, self.partition)

    def drop_stored(self, store: "Store") -> None:
        """Keep only the batches that an earlier try did not store, and sync those that it did."""
        missing = {_stamp(batch): batch for batch in self.batches}
        with suppress(UnknownTopicError):
            start = max(self.search_from, store.start_offset(self.topic, self.partition))
            store.sync(self.topic, self.partition, start)
            for found in store.read_batches(self.topic, self.partition, start):
                missing.pop((found.header.producer_id, found.header.base_sequence), None)
                if not missing:
                    break
        self.batches = list(missing.values())


def append(store: "Store", parcels: Sequence[Parcel], sync: bool) -> None:
    results = store._append_many([(each.topic, each.partition, each.batches) for each in parcels])
    for parcel, result in zip(parcels, results, strict=True):
        if isinstance(result, StoreError):
            raise result
        if sync:
            store.sync(parcel.topic, parcel.partition, result)


def pack(rows: Iterable[Row], codec_id: int = 0) -> list[bytearray]:
    """Batches that no others are stamped like."""
    codec = codec_for_id(codec_id)
    producer_id = int.from_bytes(os.urandom(8)) >> 1
    batches = []
    sequence = 0
    for builder in _filled(rows):
        batch = bytearray(HEADER_SIZE) + codec.compress(builder.buffer[HEADER_SIZE : builder.size])
        times = builder.base_timestamp, builder.max_timestamp
        write_header(batch, codec_id, builder.record_count, *times, producer_id, 0, sequence)
        sequence += builder.record_count
        batches.append(batch)
    return batches


def _filled(rows: Iterable[Row]) -> Iterator[BatchBuilder]:
    builder = None
    for row in rows:
        if builder is None or not builder.append(*row):
            if builder is not None:
                yield builder
            size = max(_BATCH_BYTES, lone_batch_size(*row[1:]))
            builder = BatchBuilder(memoryview(bytearray(size)), row[0])
            builder.append(*row)
    if builder is not None:
        yield builder


def _stamp(batch: bytearray) -> tuple[int, int]:
    header = read_header(batch)
    return header.producer_id, header.base_sequence
