"""The embedded store as a target. A drain is one append, on the sender's thread."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from storage_local import StoreError, open_store
from storage_local.journal.writer import Journal
from storage_local.records.codecs import get_codec
from storage_local.topics import SETTINGS, check_topic_name

from ..accumulator.batch import ProducerBatch
from ..config.producer import Config
from ..errors import InvalidValueError, TargetError
from ..receipt import Ack
from ..routing.queue import Queue
from .base import Delivered, Event, Failed, Limits, Routed, RouteFailed, Shipment, Transport

_log = logging.getLogger("forebay")

_BROKER = "local"
_SECONDS_BETWEEN_ORPHAN_CHECKS = 2.0
_SECONDS_BETWEEN_HOUSEKEEPING = 30.0


class LocalTransport(Transport):
    limits = Limits(in_flight_per_queue=1 << 30, routes_are_local=True)

    def __init__(self, path: str, config: Config, layout: str | None = None) -> None:
        self._options = options = config.store
        try:
            self.store = open_store(path, fsync=options.fsync, layout=layout)
            self.store.check_writable()
        except StoreError as error:
            raise TargetError(str(error)) from error
        if options.journal:
            codec = get_codec(config.compression_type or "none")
            self.journal = Journal(str(self.store.path), config.buffer_memory, codec.id)
        self._events: list[Event] = []
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._partition_counts: dict[str, int] = {}
        self._orphan_trouble: StoreError | None = None
        self._finish_orphans()
        self._next_housekeeping = monotonic() + _SECONDS_BETWEEN_HOUSEKEEPING

    def check_topic(self, topic: str) -> None:
        try:
            check_topic_name(topic)
        except StoreError as error:
            raise InvalidValueError(str(error)) from None

    def request_route(self, topic: str) -> None:
        settings = {name: getattr(self._options, name) for name in SETTINGS}
        try:
            found = self.store.ensure_topic(topic, self._options.num_partitions, **settings)
        except StoreError as error:
            self._events.append(RouteFailed(topic, str(error), error.retriable, error))
        else:
            self._announce_route(topic, found.num_partitions)

    def submit(self, shipments: Sequence[Shipment]) -> None:
        if self._orphan_trouble is not None and self._orphan_trouble.retriable:
            self._finish_orphans()
        results: Sequence[int | StoreError]
        if self._orphan_trouble is not None and self._orphan_trouble.retriable:
            results = [self._orphan_trouble] * len(shipments)  # older records must go first
        else:
            entries = [
                (topic, queue.id, self._seal(batches)) for topic, queue, batches in shipments
            ]
            if self.journal is not None:
                self.journal.sync_disowned()
            results = self.store.append_many(entries)
        for shipment, result in zip(shipments, results, strict=True):
            if isinstance(result, int):
                self._events.append(Delivered(shipment.batches, Ack(result)))
            else:
                doubt = result.may_be_written
                self._events.append(
                    Failed(shipment.batches, str(result), result.retriable, doubt, result)
                )

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if monotonic() >= self._next_orphan_check:
            self._finish_orphans()
            if monotonic() >= self._next_housekeeping:
                self._keep_house()
        if not self._events:
            longest = max(0.0, self._next_orphan_check - monotonic())
            try:  # noqa: SIM105 (`suppress` would cost a microsecond on every turn)
                self._wakes.get(True, longest if timeout is None else min(timeout, longest))
            except Empty:
                pass
        while not self._wakes.empty():
            self._wakes.get()
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        self._wakes.put(None)

    def close(self) -> None:
        try:
            if self.journal is not None:
                self.journal.close()
        finally:
            self.store.close()

    def abandon(self) -> None:
        if self.journal is not None:  # the store sees to itself
            self.journal.abandon()

    def _seal(self, batches: Sequence[ProducerBatch]) -> list[bytearray | memoryview]:
        if self.journal is None:
            return [batch.seal() for batch in batches]
        return [batch.seal(*batch.slot.stamp()) for batch in batches]  # type: ignore[attr-defined]

    def _announce_route(self, topic: str, count: int) -> None:
        self._partition_counts[topic] = count
        self._events.append(Routed(topic, [Queue(number, _BROKER) for number in range(count)]))

    def _finish_orphans(self) -> None:
        self._next_orphan_check = monotonic() + _SECONDS_BETWEEN_ORPHAN_CHECKS
        try:
            if count := self.store.finish_journals():
                _log.info("stored %d records from a dead writer's journal", count)
            self._orphan_trouble = None
        except StoreError as error:
            if str(error) != str(self._orphan_trouble):
                _log.warning("cannot finish a dead writer's journal yet: %s", error)
            self._orphan_trouble = error

    def _keep_house(self) -> None:
        """Notice partitions that others have added, and apply retention to idle topics too."""
        self._next_housekeeping = monotonic() + _SECONDS_BETWEEN_HOUSEKEEPING
        for topic, count in list(self._partition_counts.items()):
            with suppress(StoreError):  # if it is gone, the next append makes it again
                if (found := self.store.topic(topic).num_partitions) != count:
                    self._announce_route(topic, found)
        try:
            self.store.apply_retention()
        except StoreError as error:
            _log.warning("cannot apply retention: %s", error)
