"""Kafka as the engine's target."""

import re
from collections.abc import Iterable, Sequence

from ...config.producer import Config
from ...errors import InvalidValueError
from ...routing.queue import Queue
from ..base import Event, Limits, Routed, RouteFailed, Shipment, Transport
from .batch_lanes import IdempotentLane, PlainLane
from .client import Client
from .cluster import NoProducerId, TopicNews
from .failure import Failure
from .settings import make_settings


class KafkaTransport(Transport):
    def __init__(self, addresses: Iterable[tuple[str, int]], config: Config) -> None:
        self._settings = settings = make_settings(addresses, config)
        # Without sequence numbers, a retry could land behind a later batch. With acks=0 only a
        # connection can fail, and it takes all later batches with it.
        keeps_order = settings.idempotent or settings.acks == 0 or config.retries == 0
        self.limits = Limits(in_flight_per_queue=settings.max_in_flight if keeps_order else 1)
        self._client = Client(settings)
        self._lanes: dict[tuple[str, int], PlainLane] = {}
        self._events: list[Event] = []

    def request_route(self, topic: str) -> None:
        self._client.cluster.find(topic)

    def submit(self, shipments: Sequence[Shipment]) -> None:
        for topic, queue, batches in shipments:
            lane = self._lanes.get((topic, queue.id)) or self._new_lane(topic, queue.id)
            lane.waiting.extend(batches)
            self._client.add(lane)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        for news in self._client.poll(0 if self._events else timeout):
            if isinstance(news, NoProducerId):
                self._return_unnumbered(news.failure)
            else:
                self._events.append(_route_event(news))
        events = self._events.copy()
        self._events.clear()
        return events

    def wake(self) -> None:
        self._client.wake()

    def close(self) -> None:
        self._client.close()

    def abandon(self) -> None:
        self._client.close()

    def metrics(self) -> dict[str, float]:
        return {"produce-throttle-time-max": self._client.longest_throttle_ms}

    def check_topic(self, topic: str) -> None:
        check_topic_name(topic)

    def _new_lane(self, topic: str, partition: int) -> PlainLane:
        lane = self._lanes[topic, partition] = (
            IdempotentLane(topic, partition, self._events, self._client.cluster)
            if self._settings.idempotent
            else PlainLane(topic, partition, self._events)
        )
        return lane

    def _return_unnumbered(self, failure: Failure) -> None:
        for lane in self._lanes.values():
            if isinstance(lane, IdempotentLane) and lane.sequencer.producer is None:
                lane.return_waiting(failure)


def check_topic_name(topic: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic) or topic in (".", ".."):
        raise InvalidValueError(
            f"topic {topic!r:.80} is not a valid name for Kafka: use 1 to 249 of the characters "
            "A-Z a-z 0-9 . _ - (but not '.' or '..')"
        )


def _route_event(news: TopicNews) -> Event:
    topic, result = news
    if isinstance(result, Failure):
        return RouteFailed(topic, result.reason, result.retriable, result.cause)
    queues = [Queue(n, str(leader or ""), leader is not None) for n, leader in enumerate(result)]
    return Routed(topic, queues)
