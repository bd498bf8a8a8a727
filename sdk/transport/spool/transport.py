"""A spool as the engine's target: a local store with a cap, and a forwarder behind it.

A topic's partition count decides where keys go. In order of trust it is what the spool has kept,
what the cluster says, or `num_partitions`. Failing those it is a guess, for keyless records only.
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from attrs import evolve

from storage_local import StoreError, UnknownTopicError, open_store

from ...config.producer import Config
from ...errors import InvalidValueError, TargetError, UndeliveredError, WaitTimeoutError
from ...receipt import Ack
from ...routing.queue import Queue
from ...runtime.waiting import Wait
from ..base import Delivered, Event, Failed, Routed, RouteFailed, Shipment, Transport
from ..kafka.failure import Failure
from ..kafka.settings import make_settings
from ..kafka.transport import check_topic_name
from ..local import LocalTransport
from .backlog import Backlog
from .cap import Cap
from .census import Census
from .directory import SpoolDirectory
from .forwarder import SLICES
from .service import ForwardingService, check_forwardable

if TYPE_CHECKING:
    from ...engine.engine import Engine

_log = logging.getLogger("forebay.spool")

_LARGEST_SEGMENT = 64 << 20
_REVIEW_EVERY = 1.0
_LOOK_EVERY = 0.02
# How long close() lets forwarding go on: in all, without progress, and with a reason for that.
_LINGER = 10.0
_LINGER_STALLED = 2.0
_LINGER_TROUBLED = 0.5


class SpoolTransport(Transport):
    limits = LocalTransport.limits

    def __init__(self, addresses: Iterable[tuple[str, int]], path: str, config: Config) -> None:
        settings = make_settings(addresses, config)
        check_forwardable(settings)
        if config.store.retention_bytes is not None or config.store.retention_ms is not None:
            raise InvalidValueError("a spool has no retention options: set spool_max_bytes instead")
        self._options = config.store
        self._max_bytes = config.kafka.spool_max_bytes
        self._local = LocalTransport(path, config, "partitioned")
        self.journal = self._local.journal
        with ExitStack() as undo:
            undo.callback(self._local.close)
            try:
                self._directory = SpoolDirectory(self._local.store)
                self._directory.create(self._max_bytes)
                self._backlog = Backlog(SpoolDirectory(open_store(path)))  # it outlives close()
                self._refusals_told = self._directory.refused_count()
                self._service = ForwardingService(path, settings, config, _warn)
            except StoreError as error:
                raise TargetError(str(error)) from error
            undo.pop_all()
        self._cap = Cap(self._max_bytes, self._backlog.disk_bytes)
        # send() waits for a route for max_block_ms, but at least a second.
        self._census = Census(settings, min(max(config.max_block_ms / 2000, 0.5), 3), self.wake)
        self._events: list[Event] = []
        self._routes: dict[str, Routed] = {}
        self._review_at = 0.0

    def attach(self, engine: "Engine") -> None:
        self._local.attach(engine)

    def check_topic(self, topic: str) -> None:
        check_topic_name(topic)

    def request_route(self, topic: str) -> None:
        try:
            self._local.store.topic(topic)
            if not self._directory.is_guessed(topic):
                self._announce(self._open_topic(topic, None))
                return
        except UnknownTopicError:
            pass
        except StoreError as error:
            self._events.append(RouteFailed(topic, str(error), error.retriable, error))
            return
        self._census.ask(topic)

    def submit(self, shipments: Sequence[Shipment]) -> None:
        admitted = []
        self._cap.start_drain()
        for shipment in shipments:
            count = self._cap.admit(shipment.batches)
            if count:
                admitted.append(shipment._replace(batches=shipment.batches[:count]))
            if rest := shipment.batches[count:]:
                why = "".join(f": {trouble.reason}" for trouble in self._service.troubles[:1])
                reason = f"the spool has reached spool_max_bytes ({self._max_bytes}){why}"
                self._events.append(Failed(rest, reason, retriable=True, may_be_written=False))
        if admitted:
            self._local.submit(admitted)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        if time.monotonic() >= self._review_at:
            self._review_routes()
        for topic, answer in self._census.answers():
            try:
                self._announce(self._open_topic(topic, answer))
            except StoreError as error:
                self._events.append(RouteFailed(topic, str(error), error.retriable, error))
        longest = (
            0 if self._events else min(_REVIEW_EVERY, math.inf if timeout is None else timeout)
        )
        stored = self._local.poll(longest)
        # A spool's offsets must not pass for Kafka's.
        events = [Delivered(e.batches, Ack(None)) if type(e) is Delivered else e for e in stored]
        events += self._events
        self._events.clear()
        return events

    def wake(self) -> None:
        self._local.wake()

    def metrics(self) -> dict[str, float]:
        try:
            return self._backlog.metrics()
        except StoreError as error:
            raise TargetError(str(error)) from error

    def await_forwarding(self, deadline: float) -> Wait[None]:
        try:
            goal = self._backlog.goal()
            while left := self._backlog.records_before(goal):
                if time.monotonic() >= deadline or self._service.has_stopped:
                    why = "".join(f": {trouble.reason}" for trouble in self._service.troubles[:1])
                    raise WaitTimeoutError(f"{left} record(s) are still in the spool{why}")
                yield _LOOK_EVERY
            told, self._refusals_told = self._refusals_told, self._directory.refused_count()
        except StoreError as error:
            raise TargetError(str(error)) from error
        if self._refusals_told > told:
            cause = f"refused by Kafka, and set aside in {self._directory.refused_path}"
            raise UndeliveredError({cause: self._refusals_told - told})

    def close(self) -> None:
        try:
            self._local.close()
            with suppress(StoreError):
                if left := self._linger():
                    where = self._local.store.path
                    _warn(f"{left} record(s) wait in {where} for the next producer or forwarder")
        finally:
            self._service.stop()

    def abandon(self) -> None:
        self._local.abandon()
        self._service.abandon()

    def _linger(self) -> int:
        """Let a cluster that is answering catch up. Returns the records that are left."""
        goal = self._backlog.goal()
        started = progressed = time.monotonic()
        least = self._backlog.records_before(goal)
        while least:
            time.sleep(_LOOK_EVERY)
            now, left = time.monotonic(), self._backlog.records_before(goal)
            if left < least:
                least, progressed = left, now
            is_troubled = any(map(_is_lasting, self._service.troubles))  # perhaps one partition
            patience = _LINGER_TROUBLED if is_troubled else _LINGER_STALLED
            if now - started > _LINGER or now - progressed > patience:
                break
        return least

    def _open_topic(self, name: str, answer: int | Failure | None) -> Routed:
        """`answer` is the cluster's, if it was asked."""
        store, options = self._local.store, self._options
        count = options.num_partitions if isinstance(answer, Failure) else answer
        segment_bytes = options.segment_bytes or min(self._max_bytes // SLICES, _LARGEST_SEGMENT)
        with store._locked():
            if not count and name not in (topic.name for topic in store.topics()):
                self._directory.note_guess(name)
            topic = store.ensure_topic(name, count, segment_bytes=segment_bytes)
            if count and self._directory.is_guessed(name):
                topic = self._directory.note_partitions(name, count)
            self._directory.reserve_positions(topic)
        route = Routed(name, [Queue(number, "spool") for number in range(topic.num_partitions)])
        if not self._directory.is_guessed(name):
            return route
        why = f" ({answer.reason})" if isinstance(answer, Failure) else ""
        return evolve(
            route,
            guessed=f"the spool has not yet learnt how many partitions topic {name!r} has{why}, "
            "so it cannot place a record by key, selector or partition; "
            "set num_partitions to start offline",
        )

    def _announce(self, route: Routed) -> None:
        self._routes[route.topic] = route
        self._events.append(route)

    def _review_routes(self) -> None:
        """A forwarder, here or in another process, may have learnt of more partitions."""
        self._review_at = time.monotonic() + _REVIEW_EVERY
        for name, route in list(self._routes.items()):
            with suppress(StoreError):
                count = self._local.store.topic(name).num_partitions
                if route.guessed or count != len(route.queues):
                    self.request_route(name)


def _is_lasting(trouble: Failure) -> bool:
    """False for an answer such as "no leader yet", which a new topic gives for a moment."""
    return trouble.code is None or not trouble.retriable


def _warn(message: str) -> None:
    _log.warning("%s", message)
