"""What the cluster says of itself: who leads each partition, and which producer we are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from storage_local.records.header import Bytes

from ..network.address import Address
from . import protocol
from .brokers import Brokers
from .errand import Errand
from .failure import Code, Failure, refusal
from .protocol import Metadata, ProducerId
from .settings import Settings
from .wire import Reader

Leaders = Sequence[Address | None]


class TopicNews(NamedTuple):
    """The answer to `find`, or a change that nobody asked about."""

    topic: str
    result: Leaders | Failure


class NoProducerId(NamedTuple):
    failure: Failure


class Cluster:
    def __init__(self, brokers: Brokers, settings: Settings) -> None:
        self.news: list[TopicNews | NoProducerId] = []
        self.id = ""
        self.newest_producer: ProducerId | None = None
        self._brokers = brokers
        self._settings = settings
        self._leaders: dict[str, Leaders] = {}
        self._sought: set[str] = set()
        self._stale = False
        self._survey: _Survey | None = None
        self._surveyed_at = self._known_as_of = -math.inf
        self._enrolment: _Enrolment | None = None

    def leaders(self, topic: str) -> Leaders:
        """By partition. Empty until the topic has been found."""
        return self._leaders.get(topic, ())

    def leader(self, topic: str, partition: int) -> Address | None:
        leaders = self.leaders(topic)
        return leaders[partition] if partition < len(leaders) else None

    def find(self, topic: str) -> None:
        """Ask for a topic's leaders. A cluster that allows it creates the topic."""
        self._sought.add(topic)

    def doubt_leaders(self) -> None:
        self._stale = True

    def producer(self, other_than: int | None = None) -> ProducerId | None:
        """Our producer id. If there is none to use, one is asked for; ask again after a poll."""
        if self.newest_producer and self.newest_producer.id != other_than:
            return self.newest_producer
        if self._enrolment is None or self._enrolment.done:
            self._enrolment = _Enrolment(self._brokers, self)
        return None

    def advance(self, now: float) -> float:
        """Returns when to call again."""
        due = self._enrolment.advance(now) if self._enrolment else math.inf
        if self._survey and not self._survey.done:
            survey_due = self._survey.advance(now)
            if not self._survey.done:
                return min(due, survey_due)
        if now < (survey_due := self._next_survey()):
            return min(due, survey_due)
        # Only a topic that is sought may be created: a refresh must not revive a deleted one.
        topics = self._sought or self._leaders
        self._survey = _Survey(self._brokers, self, list(topics), bool(self._sought), now)
        if not self._sought:
            self._stale, self._surveyed_at = False, now
        elif not self._leaders:
            self._surveyed_at = now
        return min(due, self._survey.advance(now))

    def _next_survey(self) -> float:
        if self._sought:  # the caller keeps the backoff
            return -math.inf
        if not self._leaders:
            return math.inf
        age = 0 if self._stale else self._settings.metadata_max_age
        return self._surveyed_at + max(age, self._settings.refresh_backoff, 0.01)

    def learn(self, metadata: Metadata, topics: Sequence[str], as_of: float) -> None:
        if as_of < self._known_as_of:  # a slow broker's answer to an older question
            return
        self._known_as_of = as_of
        if metadata.cluster_id != self.id:  # a producer id means nothing to another cluster
            self.id, self.newest_producer = metadata.cluster_id, None
        self._brokers.learn(metadata.brokers)
        for topic in topics:
            code, leaders = metadata.topics.get(topic, (0, []))
            if code or not leaders:
                code = code or Code.UNKNOWN_TOPIC_OR_PARTITION
                self.fail_search([topic], refusal(f"Kafka has no route to topic {topic!r}", code))
            elif topic in self._sought or leaders != self._leaders.get(topic):
                self._sought.discard(topic)
                self._leaders[topic] = leaders
                self.news.append(TopicNews(topic, leaders))

    def fail_search(self, topics: Sequence[str], failure: Failure) -> None:
        self.news += [TopicNews(topic, failure) for topic in topics if topic in self._sought]
        self._sought.difference_update(topics)


class _Survey(Errand):
    api = protocol.METADATA

    def __init__(
        self, brokers: Brokers, cluster: Cluster, topics: list[str], create: bool, now: float
    ) -> None:
        super().__init__(brokers)
        self._cluster = cluster
        self._topics = topics
        self._create = create
        self._started_at = now

    def body(self, version: int) -> Sequence[Bytes]:
        return [protocol.metadata_request(version, self._topics, self._create)]

    def take(self, reply: Reader, version: int) -> None:
        metadata = protocol.read_metadata(reply, version)
        self._cluster.learn(metadata, self._topics, self._started_at)

    def give_up(self, failure: Failure) -> None:
        self._cluster.fail_search(self._topics, failure)


class _Enrolment(Errand):
    api = protocol.INIT_PRODUCER_ID

    def __init__(self, brokers: Brokers, cluster: Cluster) -> None:
        super().__init__(brokers)
        self._cluster = cluster

    def body(self, version: int) -> Sequence[Bytes]:
        return [protocol.init_producer_id_request()]

    def take(self, reply: Reader, version: int) -> None:
        code, producer = protocol.read_producer_id(reply)
        if code:
            self.give_up(refusal("Kafka gave no producer id", code))
        else:
            self._cluster.newest_producer = producer

    def give_up(self, failure: Failure) -> None:
        self._cluster.news.append(NoProducerId(failure))
