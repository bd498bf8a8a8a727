"""What a store has yet to forward. It is read from disk, so any process or thread may ask."""

import time
from collections.abc import Iterator
from contextlib import suppress

from storage_local import StoreError, Topic, UnknownTopicError

from .directory import SpoolDirectory

#: The end offset of each partition at some moment.
Goal = dict[tuple[Topic, int], int]


class Backlog:
    def __init__(self, directory: SpoolDirectory) -> None:
        self._directory = directory
        self._store = directory.store

    def goal(self) -> Goal:
        return {(t, n): self._store.end_offset(t.name, n) for t, n in self._partitions()}

    def records_before(self, goal: Goal) -> int:
        return sum(end - offset for _, offset, end in self._unfinished(goal))

    def has_gap(self, goal: Goal) -> bool:
        """Whether the forwarder has yet to report records that were deleted before it came."""
        for (topic, number), end in goal.items():
            with suppress(UnknownTopicError):
                start = min(self._store.start_offset(topic.name, number), end)
                position = self._directory.position(topic, number)
                if (position.offset if position else 0) < start:
                    return True
        return False

    def disk_bytes(self) -> int:
        return sum(self._store.size(topic.name, number) for topic, number in self._partitions())

    def metrics(self) -> dict[str, float]:
        unfinished = list(self._unfinished(self.goal()))
        now_ms = time.time_ns() // 1_000_000
        times = [self._timestamp(*partition, offset) for partition, offset, _ in unfinished]
        return {
            "spool-backlog-records": sum(end - offset for _, offset, end in unfinished),
            "spool-backlog-age-ms": now_ms - min([now_ms, *(t for t in times if t >= 0)]),
            "spool-bytes": self.disk_bytes(),
            "spool-refused-total": self._directory.refused_count(),
        }

    def _partitions(self) -> Iterator[tuple[Topic, int]]:
        return ((t, n) for t in self._directory.topics() for n in range(t.num_partitions))

    def _unfinished(self, goal: Goal) -> Iterator[tuple[tuple[Topic, int], int, int]]:
        for (topic, number), end in goal.items():
            with suppress(UnknownTopicError):  # it has been deleted, and so has its backlog
                position = self._directory.position(topic, number)
                offset = position.offset if position else 0
                if offset > end and offset > self._store.end_offset(topic.name, number):
                    offset = 0  # the forwarder will not believe it either
                if offset < end:
                    offset = max(offset, self._store.start_offset(topic.name, number))
                if offset < end:
                    yield (topic, number), offset, end

    def _timestamp(self, topic: Topic, partition: int, offset: int) -> int:
        with suppress(StoreError):  # it has just been forwarded and deleted, or it is damaged
            for batch in self._store.cursor(topic.name, partition, offset).poll():
                return batch.header.base_timestamp
        return -1
