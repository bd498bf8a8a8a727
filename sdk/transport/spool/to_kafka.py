"""Kafka as the cluster behind a spool."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing

from storage_local.log.marker import SPOOL_FORMAT

from ...config.producer import Config
from ...errors import InvalidValueError
from ..kafka.failure import Failure
from ..kafka.sender import KafkaSender
from ..kafka.settings import make_settings
from ..kafka.transport import check_topic_name
from .directory import SpoolDirectory
from .upstream import Identity, OnRoute, Sender, Upstream


class KafkaUpstream(Upstream):
    name = "Kafka"
    spool_format = SPOOL_FORMAT

    def __init__(self, addresses: Iterable[tuple[str, int]], config: Config) -> None:
        self._settings = make_settings(addresses, config)
        self.addresses = self._settings.bootstrap
        if not self._settings.idempotent:
            raise InvalidValueError(
                "forwarding needs idempotence: leave acks, retries and enable_idempotence as they "
                "are"
            )

    def new_sender(
        self,
        directory: SpoolDirectory,
        on_route: OnRoute,
        before_sending: Callable[[], None] | None = None,
    ) -> Sender:
        return KafkaSender(self._settings, on_route, before_sending)

    def identify(self, timeout: float, retry: bool) -> Identity | Failure:
        deadline = time.monotonic() + timeout
        with closing(KafkaSender(self._settings, lambda *_: None)) as sender:
            while sender.cluster_id is None or not sender.brokers:
                failure, left = sender.metadata_failure, deadline - time.monotonic()
                if left <= 0 or (failure and not (retry and failure.retriable)):
                    return failure or Failure(f"Kafka did not answer within {timeout:g} s")
                sender.refresh()
                sender.poll(left, lambda: sender.metadata_failure is not failure)  # noqa: B023
            return sender.cluster_id, sender.brokers

    def check_topic(self, topic: str) -> None:
        check_topic_name(topic)
        if topic == "__cluster_metadata":  # a broker calls it unknown, so it would wait for ever
            raise InvalidValueError(f"Kafka keeps the name {topic!r} for its own log")
