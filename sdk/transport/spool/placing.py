"""Send a stretch of one log to the partitions that its records belong in.

The log's position names the stretch and the partition count, so after a kill the same records go to
the same partitions. Each of those has a position of its own until the stretch is done.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence

from storage_local.forwarding import fingerprint
from storage_local.records.record import Record

from ...routing import hints
from ...routing.murmur2 import partition_for_key
from ..kafka.batches import Sendable
from .position import Position
from .progress import Progress, Shared
from .source import Unsent, from_records

_BATCH_BYTES = 256 << 10


class Placing:
    def __init__(
        self,
        batches: Sequence[Unsent],
        stored_in: int,
        stored_count: int,
        count: int,
        is_spool: bool,
    ) -> None:
        """The batches are from partition `stored_in` of `stored_count`, and Kafka has `count`."""
        self.count = count
        #: Records that were sent to a partition that does not exist. Each has its hint.
        self.homeless: list[Record] = []
        self.progresses: list[Progress] = []
        self._stored_in, self._stored_count, self._is_spool = stored_in, stored_count, is_spool
        #: By partition: stored batches that are right as they are, and records with their codec.
        self._parts: dict[int, list[Unsent | tuple[list[Record], int]]] = defaultdict(list)
        self._sizes: dict[int, int] = defaultdict(int)
        for batch in batches:
            self._add(batch)

    @property
    def is_busy(self) -> bool:
        return any(progress.is_busy for progress in self.progresses)

    def send(self, shared: Shared, topic: str, kafka_topic: bytes, name: str) -> None:
        """Hand the sender what it has not stored yet. `name` tells this stretch from any other."""
        directory, start = shared.directory, Position(fingerprint(name))
        slots = {partition: directory.placing_slot(topic, partition) for partition in self._parts}
        directory.reserve([directory.placing_slot(topic, self.count - 1)], may_use_spare=True)
        unsent = {}
        for partition, parts in self._parts.items():  # all of it first, since any may raise
            position = directory.read(slots[partition], start) or start
            progress = Progress(shared, topic, slots[partition], position, is_for_a_log=False)
            progress.check_stamps(kafka_topic, has_partition=True)
            unsent[partition] = progress, [_unsent(part, progress) for part in parts]
        for partition, (progress, batches) in unsent.items():
            self.progresses.append(progress)
            progress.send(partition, filter(None, batches))
        self._parts.clear()

    def _add(self, batch: Unsent) -> None:
        records = batch.records()
        by_partition: dict[int, list[Record]] = defaultdict(list)
        if batch.mark == hints.HINTED:
            for record in records:
                self._follow_hint(record, by_partition)
        elif batch.mark == hints.BY_CRC32:
            for record in records:
                by_partition[zlib.crc32(record.key or b"") % self.count].append(record)
        elif batch.mark == hints.BY_KEY:
            for record in records:
                by_partition[self._partition_for(record.key)].append(record)
        elif self._stored_in < self.count:
            by_partition[self._stored_in] = records
        else:
            hint = hints.as_header(hints.for_partition(self._stored_in))
            self.homeless += [_with_headers(each, [*each.headers, hint]) for each in records]
        if len(by_partition) == 1 and batch.mark != hints.HINTED:
            self._parts[next(iter(by_partition))].append(batch)
            return
        record_size = len(batch.batch.data) // max(len(records), 1)
        for partition, placed in by_partition.items():
            self._join(partition, placed, batch.codec_id, record_size * len(placed))

    def _partition_for(self, key: bytes | None) -> int:
        # In a spool, a key that is not where its hash puts it was placed in some other way.
        if key is None or (
            self._is_spool and partition_for_key(key, self._stored_count) != self._stored_in
        ):
            return self._stored_in % self.count
        return partition_for_key(key, self.count)

    def _follow_hint(self, record: Record, by_partition: dict[int, list[Record]]) -> None:
        *headers, (_, hint) = record.headers
        partition = hints.follow(hint or b"", self.count, self._stored_in, self._stored_count)
        if partition is None:
            self.homeless.append(record)
        else:
            by_partition[partition].append(_with_headers(record, headers))

    def _join(self, partition: int, records: list[Record], codec_id: int, size: int) -> None:
        parts = self._parts[partition]
        last = parts[-1] if parts else None
        self._sizes[partition] += size
        if (
            last is None
            or isinstance(last, Unsent)
            or last[1] != codec_id
            or self._sizes[partition] > _BATCH_BYTES
        ):
            parts.append((records, codec_id))
            self._sizes[partition] = size
        else:
            last[0].extend(records)


def _unsent(part: Unsent | tuple[list[Record], int], progress: Progress) -> Sendable | None:
    if isinstance(part, Unsent):
        return Unsent(part.batch, max(part.start, progress.offset)).sendable(progress)
    records = [record for record in part[0] if record.offset >= progress.offset]
    return from_records(progress, records, part[1]) if records else None


def _with_headers(record: Record, headers: list[tuple[str, bytes | None]]) -> Record:
    return Record(record.offset, record.timestamp_ms, record.key, record.value, headers)
