"""The embedded store as a target. appending.py has the part that stores batches."""

import logging
import os
from contextlib import suppress

from storage_local import StoreError, open_store
from storage_local.journal.writer import Journal
from storage_local.messaging.delay_topics import ensure_delay_topic
from storage_local.messaging.scheduler import Scheduler
from storage_local.records.codecs import get_codec
from storage_local.topics import DELAY_PREFIX, RETRY_PREFIX, SETTINGS, check_topic_name

from ..accumulator.events import Limits, Routed, RouteFailed
from ..config.producer import Config
from ..errors import InvalidValueError, TargetError
from ..record import Delay, Half, Message, Queue, Receipt
from ..runtime.aside import log_aside
from .appending import AppendingTransport
from .base import Probe
from .deferred import HalfMessages, delayed_message

_BROKER = "local"


def _journal_error(error: StoreError) -> TargetError:
    return TargetError(f"the journal cannot take the record: {error}")


def local_limits(config: Config) -> Limits:
    # With no codec and no sync to share, small batches are faster: they stay in the cache.
    grows = config.store.fsync or config.compression_type not in (None, "none")
    return Limits(
        in_flight_per_queue=1 << 30,
        routes_are_local=True,
        prepares_halves=True,
        gains_from_large_batches=grows,
    )


class LocalTransport(AppendingTransport):
    def __init__(self, path: str, config: Config, layout: str | None = None) -> None:
        self.limits = local_limits(config)
        self._options = options = config.store
        try:
            self.store = open_store(path, fsync=options.fsync, layout=layout)
            self.store.log.check_writable()
        except StoreError as error:
            raise TargetError(str(error)) from error
        given = {name: getattr(options, name) for name in ("num_partitions", *SETTINGS)}
        settings = {name: value for name, value in given.items() if value is not None}
        log = self.store.log
        log.revive_topics(settings)
        if options.journal:
            codec = get_codec(config.compression_type or "none")
            self.journal = Journal(
                log.site.root, config.buffer_memory, codec.id, settings, _journal_error, log.site.fs
            )
        self._partition_counts: dict[str, int] = {}
        self._halves = HalfMessages(log, config)
        self._has_started_scheduler = False
        super().__init__(log, Scheduler(log, self._halves.checker, log_aside))

    def check_topic(self, topic: str) -> None:
        try:
            check_topic_name(topic)
        except StoreError as error:
            raise InvalidValueError(str(error)) from None
        if topic.startswith((DELAY_PREFIX, RETRY_PREFIX)) and topic not in self._delay_topics:
            raise InvalidValueError(f"the store keeps the topic {topic!r} for its own use")

    def defer(self, message: Message, until: Delay | Half) -> Message:
        assert isinstance(until, Delay)
        delayed = delayed_message(message, until)
        self._delay_topics.add(delayed.topic)
        return delayed

    def prepare(self, message: Message, half: Half) -> None:
        self._halves.prepare(message, half)

    def settle(self, half: Half, receipt: Receipt, commit: bool) -> None:
        self._halves.settle(half, commit)

    def request_route(self, topic: str) -> None:
        settings = {name: getattr(self._options, name) for name in SETTINGS}
        try:
            if topic in self._delay_topics:
                ensure_delay_topic(self._log, topic)
            found = self.store.ensure_topic(topic, self._options.num_partitions, **settings)
        except StoreError as error:
            self._events.append(RouteFailed(topic, str(error), error.retriable, error))
        else:
            self._announce_route(topic, found.num_partitions)

    def probe(self, probe: Probe) -> None:
        try:
            os.stat(self.store.path)
            self._log.check_writable()
        except (OSError, StoreError) as error:
            probe.fail(f"the store cannot be written: {error}", True, error)
        else:
            probe.succeed()

    def close(self) -> None:
        try:
            self._scheduler.stop_recovery()
            if self.journal is not None:
                self.journal.close()
            self._scheduler.close()
        finally:
            self.store.close()
            self._halves.close()

    def abandon(self) -> None:
        if self.journal is not None:  # the store handles a fork by itself
            self.journal.abandon()

    def _announce_route(self, topic: str, count: int) -> None:
        self._partition_counts[topic] = count
        self._events.append(Routed(topic, [Queue(number, _BROKER) for number in range(count)]))

    def _keep_house(self) -> None:
        if self._has_started_scheduler:
            self._check_topics()
        self._scheduler.start()  # only now, so that a short-lived producer needs no thread
        self._has_started_scheduler = True

    def _check_topics(self) -> None:
        """Notice partitions that others have added, and apply retention to idle topics too."""
        for topic, count in list(self._partition_counts.items()):
            with suppress(StoreError):  # if it is gone, the next append makes it again
                found = self._log.remember(self.store.topic(topic))
                if found.num_partitions != count:
                    self._announce_route(topic, found.num_partitions)
        self._log.save_ends()
        try:
            self.store.apply_retention()
        except StoreError as error:
            log_aside(logging.WARNING, "cannot apply retention: %s", error)
