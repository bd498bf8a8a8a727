"""`avoid_slow_brokers`: keeps unpinned records away from a broker for a while."""

from collections.abc import Container
from math import inf

from ..routing.avoidance import BrokerAvoidance
from .accumulator import Accumulator


class Penalties:
    def __init__(self, accumulator: Accumulator, stuck_topics: Container[str]) -> None:
        self._accumulator = accumulator
        self._stuck_topics = stuck_topics
        self._avoidance = BrokerAvoidance()
        #: The brokers to stay away from, and until when.
        self.avoided: dict[str, float] = {}

    def note_answer(self, broker: str, latency: float, now: float) -> None:
        self._avoidance.observe(broker, latency, now)
        self._note_penalty(broker, now)

    def note_failure(self, broker: str, now: float) -> None:
        self._avoidance.observe_failure(broker, now)
        self._note_penalty(broker, now)

    def end_due(self, now: float) -> float:
        """Stop avoiding brokers whose penalty is over. Returns when the next penalty ends."""
        if not self.avoided:
            return inf
        if ended := [broker for broker, end in self.avoided.items() if end <= now]:
            for broker in ended:
                del self.avoided[broker]
            self._apply()
        return min(self.avoided.values(), default=inf)

    def _note_penalty(self, broker: str, now: float) -> None:
        until = self._avoidance.avoided_until(broker)
        if until > now:
            is_new = broker not in self.avoided
            self.avoided[broker] = until
            if is_new:
                self._apply()

    def _apply(self) -> None:
        for topic in self._accumulator.topics.values():
            topic.avoid(self.avoided)
            if topic.name in self._stuck_topics:  # its batches may have somewhere to go
                self._accumulator.note_topic_change(topic)
