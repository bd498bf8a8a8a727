"""A spool as a producer's target: a local store with a size limit, and a forwarder behind it.

Records are placed by the cluster's partition count. If that does not come soon, they are placed by
a guess, and the forwarder repartitions them if the guess was wrong.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from storage_local import StoreError, Topic, open_store
from storage_local.io import threads

from ...accumulator.batch import ProducerBatch
from ...accumulator.events import Delivered, Event, Failed, Routed, RouteFailed, Shipment
from ...config.producer import Config
from ...errors import TargetError, UndeliveredError, WaitTimeoutError
from ...record import Delay, Half, Message, Queue
from ...routing import hints
from ...runtime.waiting import Wait
from ..base import Probe, Transport
from ..kafka.failure import Failure
from ..local import LocalTransport
from .backlog import NO_BACKLOG, Backlog
from .binding import Binding
from .directory import UNKNOWN_COUNT, Generation, SpoolDirectory, prepare_spool
from .lookup import PartitionCountLookup
from .refusals import Refusals
from .service import SEGMENTS_PER_SPOOL, ForwardingService, add_up
from .unforwarded import Unforwarded
from .upstream import SPOOL_BROKER
from .upstreams import make_upstream

_log = logging.getLogger("forebay.spool")

_LARGEST_SEGMENT = 64 << 20
_CHECK_COUNTS_EVERY = 1.0
_POLL_EVERY = 0.02
# How long a topic's first send waits for the cluster's count, with and without a saved count.
_COUNT_TIMEOUT_IF_SAVED = 0.5
_COUNT_TIMEOUT = 3.0
# How long close() waits for forwarding: in all, without progress, and without progress while there
# is a lasting error.
_CLOSE_TIMEOUT = 10.0
_CLOSE_TIMEOUT_IF_STALLED = 2.0
_CLOSE_TIMEOUT_IF_FAILING = 0.5
#: A process measures the spool again once it has written this share of the size limit.
_MEASURE_SHARE = 1 / 64


class SpoolTransport(Transport):
    def __init__(
        self, addresses: Iterable[tuple[str, int]], path: str, config: Config, scheme: str = "kafka"
    ) -> None:
        self._upstream = upstream = make_upstream(scheme, addresses, config)
        self.limits = upstream.limits
        self._options = config.store
        self._max_bytes = config.kafka.spool_max_bytes
        with ExitStack() as undo:
            try:
                prepare_spool(path)
                # This store outlives close(), for metrics() and refusals.
                directory = SpoolDirectory(open_store(path, layout="partitioned"))
                directory.create(directory.max_bytes() or self._max_bytes)
                self._fence = fence = directory.open_fence()
                undo.callback(fence.release)
                self._binding = Binding(directory, upstream)
                self._binding.join()
                undo.callback(self._binding.leave)
                directory.create(self._max_bytes)
                directory.store.log.lock.close()
                self._local = LocalTransport(path, config, "partitioned")
                undo.callback(self._local.close)
                fence.guard(self._local.store)
                self._unforwarded = Unforwarded(directory, fence, _warn)
                self._service = ForwardingService(
                    directory,
                    fence,
                    upstream,
                    config,
                    _warn,
                    on_turn=self._unforwarded.check_if_due,
                )
                undo.callback(self._service.stop)
            except StoreError as error:
                raise TargetError(str(error)) from error
            self._lookup = PartitionCountLookup(upstream, directory, self.wake)
            undo.pop_all()
        self.journal = self._local.journal
        self._directory = SpoolDirectory(self._local.store)
        self._watch = self._local.store.log.watch()
        self._backlog = Backlog(directory)
        self._refusals = Refusals(directory.store.path)
        self._size_limit = SizeLimit(self._max_bytes, self._backlog.disk_bytes)
        # send() waits for a route for max_block_ms, but at least a second.
        self._count_timeout = min(max(config.max_block_ms / 2000, 0.5), _COUNT_TIMEOUT)
        self._events: list[Event] = []
        self._routes: dict[str, Routed] = {}
        #: The topics that a send waits for, and when they get a guess.
        self._awaited: dict[str, float] = {}
        #: The cluster's answers that have yet to be acted on.
        self._counts: dict[str, Sequence[str]] = {}
        self._topics: dict[str, Topic] = {}
        #: The first log of each generation with UNKNOWN_COUNT.
        self._logs_without_count: set[tuple[str, int]] = set()
        self._is_cluster_down = False
        self._check_counts_at = 0.0

    def check_topic(self, topic: str) -> None:
        self._upstream.check_topic(topic)

    def check_message(self, message: Message) -> None:
        self._upstream.check_message(message)

    def defer(self, message: Message, until: Delay | Half) -> Message:
        return self._upstream.defer(message, until)

    def probe(self, probe: Probe) -> None:
        self._lookup.ask(probe)

    def request_route(self, topic: str) -> None:
        self._lookup.ask(topic)
        timeout = 0 if self._is_cluster_down else self._count_timeout
        with suppress(StoreError):  # opening the topic will raise it again
            if timeout and self._newest(topic).partitions != UNKNOWN_COUNT:
                timeout = _COUNT_TIMEOUT_IF_SAVED
        self._awaited.setdefault(topic, time.monotonic() + timeout)

    def submit(self, shipments: Sequence[Shipment]) -> None:
        if not self._fence.was_intact:  # the writers' lock notices only that its own file is gone
            reason = self._fence.reason
            for _, _, batches in shipments:
                self._events.append(Failed(batches, reason, retriable=False, may_be_written=False))
            return
        admitted = []
        self._size_limit.measure_if_due()
        for topic, _, batches in shipments:
            count = self._size_limit.admit(batches)
            if count:
                admitted.append(Shipment(topic, Queue(batches[0].log, ""), batches[:count]))
            if rest := batches[count:]:
                reason = f"the spool has reached spool_max_bytes ({self._max_bytes})"
                reason += self._error_suffix()
                self._events.append(Failed(rest, reason, retriable=True, may_be_written=False))
        if admitted:
            self._local.submit(admitted)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        now = time.monotonic()
        if now >= self._check_counts_at:
            self._check_counts_at = now + _CHECK_COUNTS_EVERY
            self._follow_other_processes()
        due = min(self._take_counts(now), self._check_counts_at)
        longest = 0 if self._events else max(due - now, 0)
        if timeout is not None:
            longest = min(longest, timeout)
        events: list[Event] = []
        for event in self._local.poll(longest):
            events += self._as_spooled(event) if isinstance(event, Delivered) else [event]
        events += self._events
        self._events.clear()
        return events

    def wake(self) -> None:
        self._local.wake()

    def metrics(self) -> dict[str, float]:
        try:
            metrics = self._backlog.metrics() if self._fence.is_intact() else NO_BACKLOG.copy()
        except StoreError as error:
            raise TargetError(str(error)) from error
        metrics["spool-backlog-records"] += self._unforwarded.lost
        metrics["record-possible-duplicate-total"] = self._service.possible_duplicates
        return metrics | add_up(
            self._lookup.connection_metrics(), self._service.connection_metrics()
        )

    def await_forwarding(self, deadline: float) -> Wait[None]:
        try:
            goal = self._backlog.goal()
            while not (self._backlog.is_reached(goal) or self._is_over(deadline)):
                yield _POLL_EVERY
            left = self._backlog.records_before(goal)
            self._raise_losses()  # last, because records that are gone look forwarded
            if left:
                raise WaitTimeoutError(
                    f"{left} record(s) are still in the spool{self._error_suffix()}"
                )
            refused = self._refusals.take_causes(self._upstream.name)
        except StoreError as error:
            self._raise_losses()
            raise TargetError(str(error)) from error
        if refused:
            raise UndeliveredError(refused)

    def take_refusals(self) -> dict[str, int]:
        causes = self._unforwarded.take_losses()
        with suppress(StoreError):  # they stay unreported, for the next to ask
            self._fence.check()
            causes |= self._refusals.take_causes(self._upstream.name)
        return causes

    def close(self) -> None:
        try:
            self._lookup.stop()
            self._local.close()
            with suppress(StoreError):
                if (left := self._wait_for_forwarder()) and self._fence.is_intact():
                    where = self._local.store.path
                    _warn(f"{left} record(s) wait in {where} for the next producer or forwarder")
            self._unforwarded.check()
        finally:
            self._service.stop()
            self._binding.leave()
            self._fence.release()

    def abandon(self) -> None:
        self._local.abandon()
        self._lookup.abandon()
        self._service.abandon()
        self._binding.leave()
        self._fence.release()

    def _is_over(self, deadline: float) -> bool:
        """Whether there is no point in waiting longer for the forwarder."""
        return (
            time.monotonic() >= deadline or self._service.has_stopped or self._unforwarded.lost > 0
        )

    def _raise_losses(self) -> None:
        """Raise if records of ours are gone, or if the whole spool is, with anybody's records."""
        self._unforwarded.check()
        if losses := self._unforwarded.take_losses():
            raise UndeliveredError(losses)
        if not self._fence.was_intact:
            raise TargetError(self._fence.reason)

    def _error_suffix(self) -> str:
        return "".join(f": {error.reason}" for error in self._service.troubles[:1])

    def _wait_for_forwarder(self) -> int:
        """Wait while forwarding makes progress, and return how many records are left."""
        goal = self._backlog.goal()
        started = progressed = time.monotonic()
        least = self._backlog.records_before(goal)
        while least and self._fence.is_intact():
            threads.sleep(_POLL_EVERY)
            now, left = time.monotonic(), self._backlog.records_before(goal)
            if left < least:
                least, progressed = left, now
            # An error may hold up only one partition, so the others still get some time.
            is_failing = any(map(_is_lasting, self._service.troubles))
            timeout = _CLOSE_TIMEOUT_IF_FAILING if is_failing else _CLOSE_TIMEOUT_IF_STALLED
            if now - started > _CLOSE_TIMEOUT or now - progressed > timeout:
                break
        return least

    def _as_spooled(self, event: Delivered) -> list[Event]:
        """Hide the local offsets, and partitions that are not final, from the receipts."""
        assert isinstance(event.ack, int)
        first, offset = event.batches[0], event.ack
        topic, log = self._topics[first.topic], first.log
        count = sum(batch.record_count for batch in event.batches)
        self._unforwarded.add(topic.name, log, offset, count)
        if not self._logs_without_count and all(
            batch.mark != hints.HINTED for batch in event.batches
        ):
            return [Delivered(event.batches, self._upstream.ack(topic, log, offset, True))]
        events: list[Event] = []
        lacks_count = (topic.name, log) in self._logs_without_count
        for batch in event.batches:
            is_unplaced = batch.mark == hints.HINTED or (lacks_count and batch.mark != hints.PINNED)
            ack = self._upstream.ack(topic, log, offset, not is_unplaced)
            events.append(Delivered([batch], ack))
            offset += batch.record_count
        return events

    def _take_counts(self, now: float) -> float:
        """Open the topics whose count has come or is overdue. Return when to call again."""
        for topic, answer in self._lookup.answers():
            if not isinstance(answer, Failure):
                self._is_cluster_down = False
                self._counts[topic] = answer
            elif _is_lasting(answer):
                self._is_cluster_down = answer.code is None
                if topic in self._awaited:
                    self._open_topic(topic, None)
        for topic, due in list(self._awaited.items()):
            if topic in self._counts:
                self._open_topic(topic, self._counts.pop(topic))
            elif due <= now:
                self._is_cluster_down = True
                self._open_topic(topic, None)
        if self._counts:  # one at a time: each costs syncs, and records are waiting for the disk
            self._open_topic(*self._counts.popitem())
        return now if self._counts else min(self._awaited.values(), default=math.inf)

    def _open_topic(self, name: str, brokers: Sequence[str] | None) -> None:
        """Create or update a topic's logs. `brokers` is None if the cluster has not answered."""
        self._awaited.pop(name, None)
        if not self._fence.is_intact():
            self._events.append(RouteFailed(name, self._fence.reason, False))
            return
        options, is_guess = self._options, brokers is None
        try:
            generation = self._directory.set_count(
                name,
                len(brokers or ()) or options.num_partitions or UNKNOWN_COUNT,
                is_guess,
                segment_bytes=options.segment_bytes
                or min(self._max_bytes // SEGMENTS_PER_SPOOL, _LARGEST_SEGMENT),
            )
            self._topics[name] = self._local.store.topic(name)
        except StoreError as error:
            try:  # a full disk takes no new logs, but the old ones may soon have room
                generation, is_guess = self._newest(name), True
            except StoreError:
                self._events.append(RouteFailed(name, str(error), error.retriable, error))
                return
        self._announce(name, generation, is_guess, brokers or ())

    def _newest(self, name: str) -> Generation:
        self._topics[name] = self._local.store.topic(name)
        return self._directory.generations(self._topics[name])[-1]

    def _announce(
        self, name: str, generation: Generation, is_guess: bool, brokers: Sequence[str] = ()
    ) -> None:
        first = generation.first_log
        if len(brokers) != len(generation.logs):
            brokers = [SPOOL_BROKER] * len(generation.logs)
        queues = [Queue(number, broker) for number, broker in enumerate(brokers)]
        if generation.partitions == UNKNOWN_COUNT:
            self._logs_without_count.add((name, first))
        self._routes[name] = Routed(name, queues, first, first, is_guess)
        self._events.append(self._routes[name])

    def _follow_other_processes(self) -> None:
        """Use a newer generation, if a forwarder or another producer has started one."""
        with suppress(StoreError):
            for name in self._routes.keys() & self._watch.poll():
                route = self._routes[name]
                with suppress(StoreError):
                    if (newest := self._newest(name)).first_log > route.first_log:
                        self._announce(name, newest, route.is_guess)


class SizeLimit:
    """Keeps a spool within its size, though other processes write and trim it too."""

    def __init__(self, max_bytes: int, measure: Callable[[], int]) -> None:
        self._max_bytes = max_bytes
        self._measure = measure
        self._used = 0
        self._unmeasured = max_bytes

    def measure_if_due(self) -> None:
        """Measure the spool again if needed. All admitted batches must have been written."""
        if self._unmeasured >= self._max_bytes * _MEASURE_SHARE:
            with suppress(StoreError):  # the append will raise it too, and report it
                self._used, self._unmeasured = self._measure(), 0

    def admit(self, batches: Sequence[ProducerBatch]) -> int:
        """Return how many of these batches fit. An empty spool takes one batch of any size."""
        for count, batch in enumerate(batches):
            batch.compress()
            size = batch.size if batch.compressed is None else len(batch.compressed)
            if self._used and self._used + size > self._max_bytes:
                self._unmeasured = self._max_bytes
                return count
            self._used += size
            self._unmeasured += size
        return len(batches)


def _is_lasting(error: Failure) -> bool:
    """Whether an error will persist, unlike a new topic's brief "no leader yet"."""
    return error.code is None or not error.retriable


def _warn(message: str) -> None:
    _log.warning("%s", message)
