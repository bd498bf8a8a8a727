"""Forward every partition of a store, one step at a time. The caller holds the forwarder's lock."""

import math
import random
import time
from collections import deque
from collections.abc import Callable

from attrs import evolve

from storage_local import Topic

from ...config.producer import Config
from ...routing.backoff import Backoff
from ..kafka.client import Client
from ..kafka.cluster import NoProducerId, TopicNews
from ..kafka.failure import Failure
from ..kafka.settings import Settings
from .directory import SpoolDirectory
from .lane import SpoolLane, Surroundings

_DISCOVER_EVERY = 0.2
_SYNC_EVERY = 1.0  # what power loss can make us send twice
_TRIM_EVERY = 2.0
#: A spool's cap is about this many segments, and is trimmed whenever one's worth is forwarded.
SLICES = 16


class Forwarder:
    def __init__(
        self,
        directory: SpoolDirectory,
        settings: Settings,
        config: Config,
        report: Callable[[str], None],
    ) -> None:
        self._directory = directory
        self._config = config
        self._max_bytes = directory.max_bytes()
        self.client = Client(settings)
        first, longest = max(config.retry_backoff_ms, 1), max(config.retry_backoff_max_ms, 1)
        backoff = Backoff(first / 1000, longest / 1000, random.Random())
        self._surroundings = Surroundings(directory, self.client.cluster, report, backoff)
        self._topics: dict[str, Topic] = {}
        self._lanes: deque[SpoolLane] = deque()
        self._unsynced: set[SpoolLane] = set()
        self._discover_at = self._trim_at = self._sync_at = 0.0

    @property
    def troubles(self) -> list[Failure]:
        return [lane.trouble for lane in self._lanes if lane.trouble]

    @property
    def stored_records(self) -> int:
        return sum(lane.stored_records for lane in self._lanes)

    def step(self) -> None:
        """Raises StoreError. Then close this forwarder, and start another from what was saved."""
        now = time.monotonic()
        if now >= self._discover_at:
            self._discover()
            self._discover_at = now + _DISCOVER_EVERY
        due = self._prepare(now)
        self._save()
        for news in self.client.poll(min(due, self._discover_at) - time.monotonic()):
            self._take(news)
        self._save()
        self._trim(now)

    def finish(self) -> None:
        """Give up the producer id where nothing is in doubt.

        If the directory were then copied, two forwarders would number different records alike.
        """
        self._discover()
        for lane in self._lanes:
            if lane.position.offset >= self._directory.store.end_offset(lane.topic, lane.partition):
                lane.position = evolve(lane.position, producer=None, sequence=0)
        self._sync_at = 0.0
        self._save()
        self._trim(math.inf)

    def _discover(self) -> None:
        topics = {topic.name: topic for topic in self._directory.topics()}
        if topics == self._topics:
            return
        lanes = {(lane.topic, lane.topic_id, lane.partition): lane for lane in self._lanes}
        self._lanes.clear()
        for topic in topics.values():
            self._directory.reserve_positions(topic)
            for number in range(topic.num_partitions):
                lane = lanes.pop((topic.name, topic.id, number), None)
                self._lanes.append(lane or SpoolLane(topic, number, self._surroundings))
        for deleted in lanes.values():
            deleted.waiting.clear()
            self._unsynced.discard(deleted)
            # A new topic of that name must not repeat this one's sequences.
            self.client.cluster.newest_producer = None
        self._topics = topics

    def _prepare(self, now: float) -> float:
        due = math.inf
        room = self._config.buffer_memory - sum(lane.held_bytes for lane in self._lanes)
        self._lanes.rotate()  # so that each gets its turn at the room
        for lane in self._lanes:
            room += lane.held_bytes
            due = min(due, lane.prepare(now, may_read=room > lane.held_bytes))
            room -= lane.held_bytes
            if lane.waiting:
                self.client.add(lane)
        return due

    def _save(self) -> None:
        moved = [lane for lane in self._lanes if lane.position is not lane.saved]
        changed = [lane for lane in moved if lane.position != lane.saved]
        if changed:
            is_due = self._config.store.fsync or time.monotonic() >= self._sync_at
            self._unsynced.update(changed)
            if is_due or any(lane.position.producer != lane.saved.producer for lane in changed):
                changed, self._unsynced = list(self._unsynced), set()
                self._sync_at = time.monotonic() + _SYNC_EVERY
            positions = ((lane.path, lane.position) for lane in changed)
            self._directory.save(positions, sync=not self._unsynced)
        for lane in moved:
            lane.saved = lane.position

    def _take(self, news: TopicNews | NoProducerId) -> None:
        if isinstance(news, NoProducerId):
            failure, topic = news.failure, None
        elif isinstance(news.result, Failure):
            failure, topic = news.result, news.topic
        else:
            self._follow_growth(news.topic, len(news.result))
            return
        for lane in self._lanes:
            is_waiting = not (lane.caught_up or lane.waiting or lane.flying)
            if is_waiting and topic in (None, lane.topic):
                lane.set_back(evolve(failure, code=None))

    def _follow_growth(self, name: str, count: int) -> None:
        """A spool's topics keep the cluster's partition counts, for starting offline."""
        if self._max_bytes is not None and name in self._topics:
            self._directory.note_partitions(name, count)

    def _trim(self, now: float) -> None:
        if self._max_bytes is None:
            return
        forwarded = [lane for lane in self._lanes if lane.untrimmed_bytes]
        size = sum(lane.untrimmed_bytes for lane in forwarded)
        if now < self._trim_at and size < self._max_bytes / SLICES:
            return
        # The first trim takes in what an earlier forwarder left.
        names = {lane.topic for lane in forwarded} if self._trim_at else self._topics
        self._trim_at = now + _TRIM_EVERY
        if names:
            self._directory.trim([self._topics[name] for name in names])
        for lane in forwarded:
            lane.untrimmed_bytes = 0
