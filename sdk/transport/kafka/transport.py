"""Kafka as a producer's target. adapter.py has the part that runs for each batch."""

import re
from collections.abc import Iterable
from time import monotonic

from ...accumulator.events import Limits
from ...config.producer import Config
from ...errors import InvalidValueError
from ..base import Probe
from .adapter import AdaptedTransport, EngineAdapter
from .settings import make_settings
from .transactions import KafkaCoordinator

_LONGEST_ABORT_AT_CLOSE = 3.0


class KafkaTransport(AdaptedTransport):
    coordinator: KafkaCoordinator | None = None

    def __init__(self, addresses: Iterable[tuple[str, int]], config: Config) -> None:
        settings = make_settings(addresses, config)
        self.limits = Limits(
            in_flight_per_queue=settings.batches_in_flight,
            keeps_choices=True,
            gains_from_large_batches=True,
        )
        if config.kafka.transactional_id is not None:
            self.coordinator = KafkaCoordinator(config, settings)
        super().__init__(EngineAdapter(settings, config.retries, self.coordinator))
        if settings.acks and not settings.tls:
            self.loan = self._adapter

    def request_route(self, topic: str) -> None:
        self._sender.want(topic)

    def probe(self, probe: Probe) -> None:
        self._sender.probe(probe)

    def close(self) -> None:
        try:
            if (coordinator := self.coordinator) is not None:
                coordinator.close()
                deadline = monotonic() + _LONGEST_ABORT_AT_CLOSE
                while not coordinator.is_idle and (left := deadline - monotonic()) > 0:
                    self._sender.poll(left, lambda: coordinator.is_idle)
        finally:
            self._sender.close()

    def abandon(self) -> None:
        self._sender.close()

    def serve_event_loop(self) -> None:
        self._sender.poller.sends_keep_gil = False

    def metrics(self) -> dict[str, float]:
        return {
            **self._sender.connection_metrics(),
            "produce-throttle-time-max": self._sender.longest_throttle_ms,
            "record-possible-duplicate-total": self._sender.possible_duplicates,
        }

    def check_topic(self, topic: str) -> None:
        check_topic_name(topic)


def check_topic_name(topic: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic) or topic in (".", ".."):
        raise InvalidValueError(
            f"topic {topic!r:.80} is not a valid name for Kafka: use 1 to 249 of the characters "
            "A-Z a-z 0-9 . _ - (but not '.' or '..')"
        )
