"""What a store has yet to forward. It is read from disk, so any process or thread may ask."""

import time
from collections.abc import Iterator
from contextlib import suppress

from storage_local import StoreError, Topic, UnknownTopicError

from .directory import SpoolDirectory
from .refusals import Refusals

#: The end offset of each log that had records left to forward when the goal was taken.
Goal = dict[tuple[Topic, int], int]

#: The metrics of a spool that is gone.
NO_BACKLOG: dict[str, float] = dict.fromkeys(
    ("spool-backlog-records", "spool-backlog-age-ms", "spool-bytes", "spool-refused-total"), 0
)


class Backlog:
    def __init__(self, directory: SpoolDirectory) -> None:
        self._directory = directory
        self._store = directory.store

    def goal(self) -> Goal:
        ends = {(t, n): self._store.end_offset(t.name, n) for t, n in self._partitions()}
        return {log: end for log, end in ends.items() if self._forwarded(*log, end) < end}

    def is_reached(self, goal: Goal) -> bool:
        """Return whether the forwarder has reached a goal, and remove the finished logs from it."""
        while goal:
            log, end = next(reversed(goal.items()))
            if self._forwarded(*log, end) < end:
                return False
            goal.popitem()
        return True

    def records_before(self, goal: Goal) -> int:
        return sum(end - offset for _, offset, end in self._unfinished(goal))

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
            "spool-refused-total": Refusals(self._store.path).count(),
        }

    def _partitions(self) -> Iterator[tuple[Topic, int]]:
        return ((t, n) for t in self._directory.topics() for n in range(t.num_partitions))

    def _forwarded(self, topic: Topic, log: int, end: int) -> int:
        """Return the offset that the forwarder has reached, or `end` if the topic is deleted."""
        position = self._directory.position(topic, log)
        offset = position.offset if position else 0
        if offset < end and (found := self._store.log.find(topic.name)) != topic:
            return offset if found and found.id == topic.id else end
        if topic.imported and offset > end and offset > self._store.end_offset(topic.name, log):
            return 0  # the log was replaced, so the forwarder will start again too
        return offset

    def _unfinished(self, goal: Goal) -> Iterator[tuple[tuple[Topic, int], int, int]]:
        for (topic, log), end in goal.items():
            with suppress(UnknownTopicError):  # it has been deleted, and so has its backlog
                if (offset := self._forwarded(topic, log, end)) < end:
                    offset = max(offset, self._store.start_offset(topic.name, log))
                if offset < end:
                    yield (topic, log), offset, end

    def _timestamp(self, topic: Topic, partition: int, offset: int) -> int:
        with suppress(StoreError):  # it has just been forwarded and deleted, or it is damaged
            for batch in self._store.cursor(topic.name, partition, offset).poll():
                return batch.header.base_timestamp
        return -1
