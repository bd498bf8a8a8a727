"""The Kafka sender. A producer owns one, and so does a spool's forwarder.

Its owner adds batches and calls `poll`. The sender finds leaders, makes Produce requests and
retries, until each batch is stored or its listener gives it up. A poll visits only the partitions
whose broker has room for a request, so waiting batches cost nothing.

While the sender sleeps in `poll`, another thread may borrow the poller and call the methods that
end in `_fast`. This fast path is compiled and handles only success. It wakes the sender for
anything else.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from time import monotonic

from attrs import evolve

from storage_local.records.header import Bytes

from ..net.address import Address
from ..net.channel import Broken
from .brokers import Brokers
from .cluster import Cluster, Route
from .connection import Connection
from .failure import BAD_RECORDS, Failure, refusal
from .partition import LearnedTopicConfig, PartitionSender, Sendable, SenderContext
from .protocol import CLIENT_THROTTLES_FROM, PRODUCE, PRODUCE_BY_NAME
from .settings import Settings
from .transactions import KafkaCoordinator
from .wire import (
    NULL_STRING,
    PartitionResult,
    Reader,
    malformed,
    produce_request,
    read_produce,
    string,
    topic_key,
)

# After this long without an answer, ask whether the broker still leads: it may be frozen.
_LONG_SILENCE = 1.0
_NEVER = inf
_UNKNOWN_OFFSET = PartitionResult(0, -1, -1)

#: The unsettled batches of a topic that was deleted and made again, each after its old partition.
#: The batches of one partition are in order.
Returned = list[tuple[int, Sendable]]


class _Topic:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.partitions: dict[int, PartitionSender] = {}
        self.topic_config = LearnedTopicConfig(bool(route.id))
        #: The route of the topic that has replaced this one, until nothing is in flight here.
        self.successor: Route | None = None


class KafkaSender:
    def __init__(
        self,
        settings: Settings,
        on_route: Callable[[str, Route | Failure, Returned | None], None],
        before_sending: Callable[[], None] | None = None,
        coordinator: KafkaCoordinator | None = None,
    ) -> None:
        """Create a sender. It connects when it is first polled.

        `on_route` gets the answer to each `want`, and any change of a route. If the topic has been
        replaced, it also gets the old topic's batches; otherwise that argument is None.
        `before_sending` is the last moment to save the stamps that listeners have been told of.
        """
        self.longest_throttle_ms = 0
        self._settings = settings
        # Every request needs these, and compiled code reads its own fields fastest.
        self._acks, self._timeout_ms = settings.acks, settings.request_timeout_ms
        self._max_request_size = settings.max_request_size
        self._on_route = on_route
        self._before_sending = before_sending
        self._brokers = Brokers(settings, self._connection_failed, self._cluster_changed)
        self._cluster = Cluster(self._brokers, settings, self._routed, self._no_producer_id)
        self._context = SenderContext(settings, self._cluster, self._retry_at, 0, coordinator)
        self._coordinator = coordinator
        self._transactional_id = NULL_STRING
        if coordinator is not None:
            self._transactional_id = string(coordinator.transactional_id)
            coordinator.attach(self._brokers, self._all_partitions)
        self.want: Callable[[str], None] = self._cluster.want
        self.refresh = self._cluster.refresh_all
        self.probe = self._cluster.probe
        self.connection_metrics = self._brokers.metrics
        self.poller = self._brokers.poller
        # Cython would wrap the C method itself, with the wrong signature.
        self.wake = getattr(self.poller, "wake")  # noqa: B009
        self.close = self._brokers.close
        self._connections = self._brokers.connections
        self._shortest_timeout = min(settings.request_timeout, _LONG_SILENCE)
        #: When `poll` will end by itself, and the latest time that a borrower has asked for.
        self._wakes_at = self._asked_to_wake_at = -inf
        self._topics: dict[str, _Topic] = {}
        #: The partitions that have batches, by connection, in the order in which they are served.
        self._assigned: dict[Connection, dict[PartitionSender, None]] = {}
        self._silence_checked_at: dict[Connection, float] = {}
        self._last_backoff = 0, 0.0, 0.0

    @property
    def cluster_id(self) -> str | None:
        """The cluster's id, or None until a broker has answered."""
        return self._brokers.cluster_id

    @property
    def brokers(self) -> Collection[Address]:
        return self._brokers.members

    @property
    def metadata_failure(self) -> Failure | None:
        """Why the latest request for metadata got no answer, if it got none."""
        return self._cluster.failure

    @property
    def possible_duplicates(self) -> int:
        return self._context.possible_duplicates

    def partition(self, topic: str, number: int) -> PartitionSender:
        """Return a partition's sender. `on_route` must have had a route for the topic."""
        state = self._topics[topic]
        found = state.partitions.get(number)
        if found is None:
            found = PartitionSender(topic, number, state.topic_config, self._context)
            state.partitions[number] = found
        return found

    def can_add_fast(self, topic: str, number: int) -> bool:
        """Whether `add` will run no interpreted code."""
        state = self._topics[topic]
        leaders = () if state.successor else state.route.leaders
        return number < len(leaders) and leaders[number] in self._connections

    def add(self, topic: str, number: int, batches: Iterable[Sendable]) -> None:
        partition = self.partition(topic, number)
        partition.batches.extend(batches)
        if partition.connection is None:
            self._assign(partition)

    def poll(self, timeout: float | None, has_events: Callable[[], object] = bool) -> None:
        """Send what can be sent, wait for at most `timeout` seconds, and handle the answers.

        It does not wait if `has_events()` is true after the sending.
        """
        now = monotonic()
        due = _NEVER if timeout is None else now + timeout
        for connection in list(self._assigned):
            due = min(due, self._send_on(connection, now, False))
            due = min(due, self._watch_silence(connection, now))
        due = min(due, self._cluster.due if now < self._cluster.due else self._cluster.advance(now))
        if self._coordinator is not None:
            due = min(due, self._coordinator.advance())
        if self._before_sending is not None:
            self._before_sending()
        now = monotonic()  # compressing may have taken long
        for connection in list(self._connections.values()):
            due = min(due, connection.flush(now))
        if now < self._asked_to_wake_at:
            due = min(due, self._asked_to_wake_at)
        self._wakes_at = due
        self.poller.wait(0 if has_events() else due - now)
        woken_at = monotonic()
        for connection in list(self._connections.values()):
            connection.read(now, woken_at)

    def await_replies(self, seconds: float) -> bool:
        """Wait for replies as a borrower, and return whether a socket has changed."""
        is_awaiting = False
        for connection in self._connections.values():
            if connection.is_connecting():  # the sender must not miss this socket's events
                return False
            is_awaiting |= connection.in_flight() > 0
        return is_awaiting and self.poller.wait_as_borrower(seconds)

    def read_fast(self, is_unwatched: bool) -> None:
        now = monotonic()
        for connection in self._connections.values():
            if not connection.read_fast(now, is_unwatched):
                self.poller.recall()

    def send_fast(self) -> None:
        now = monotonic()
        due = _NEVER
        for connection in self._assigned:
            if connection.is_usable(now):
                due = min(due, self._send_on(connection, now, True), now + self._shortest_timeout)
            elif not connection.is_wanted:
                self.wake()
        for connection in self._connections.values():
            if not connection.flush_fast(now):
                self.poller.recall()
        if due < self._wakes_at:  # rare: the sender's timer stays set even after the replies come
            self._wakes_at = self._asked_to_wake_at = due
            self.wake()

    def _all_partitions(self) -> list[PartitionSender]:
        return [each for topic in self._topics.values() for each in topic.partitions.values()]

    def _assign(self, partition: PartitionSender) -> None:
        """Put a partition on its leader's connection, or on none if it has no leader or batches."""
        topic = self._topics[partition.topic]
        leaders = () if topic.successor else topic.route.leaders
        leader = leaders[partition.partition] if partition.partition < len(leaders) else None
        partition.leader = leader
        if partition.in_flight:
            return
        if leader is None:
            partition.drop_settled(monotonic())
            if partition.batches:
                self.want(partition.topic)
        old = partition.connection
        new = None
        if leader and partition.batches:
            new = self._connections.get(leader) or self._brokers.connection(leader)
        if new is old:
            return
        if old is not None:
            others = self._assigned[old]
            del others[partition]
            if not others:
                del self._assigned[old]
        if new is not None:
            self._assigned.setdefault(new, {})[partition] = None
            if old is not None:  # the backoff was for the old leader
                partition.backoff_ends = 0.0
        partition.connection = new

    def _send_on(self, connection: Connection, now: float, fast_only: bool) -> float:
        """Send requests while the connection has room. Return when the next backoff ends."""
        if connection not in self._assigned or not connection.has_room(now):
            return _NEVER
        assigned = list(self._assigned[connection])
        candidates = [
            partition
            for partition in assigned
            # The fast path leaves idle partitions assigned, and often most of them are idle.
            if (not fast_only or partition.has_unsent()) and partition.leader == connection.address
        ]
        while candidates and connection.has_room(now):
            candidates = self._send_request(connection, candidates, now, fast_only)
        due = _NEVER
        for partition in assigned:
            if not (partition.batches or fast_only):
                self._assign(partition)
            elif now < partition.backoff_ends < due:
                due = partition.backoff_ends
        return due

    def _send_request(
        self, connection: Connection, candidates: list[PartitionSender], now: float, fast_only: bool
    ) -> list[PartitionSender]:
        """Send one request, with at most one batch a partition. Return those that may have more."""
        request = _Produce(self, connection)
        assigned = self._assigned[connection]
        room = self._max_request_size
        skipped: list[PartitionSender] = []
        served: list[PartitionSender] = []
        for partition in candidates:
            # A version of Produce with topic ids would also mean the newer transaction protocol.
            topic = self._topics[partition.topic]
            topic_id = topic.route.id if self._coordinator is None else b""
            api = PRODUCE if topic_id else PRODUCE_BY_NAME
            if fast_only and not (connection.knows_version_of(api) and partition.can_send_fast()):
                self.wake()
                continue
            batch = partition.next_batch(now)
            if batch is None:
                continue
            if served and batch.encoded.size > room:
                skipped.append(partition)
                continue
            room -= request.take(partition, batch, topic_id)
            served.append(partition)
            if len(assigned) > 1:
                assigned[partition] = assigned.pop(partition)  # to the back, so that none starves
        if served:
            connection.send(request, monotonic())
        for partition in served:
            if not fast_only or partition.has_unsent():
                skipped.append(partition)
        return skipped

    def _watch_silence(self, connection: Connection, now: float) -> float:
        """Leave a silent broker that no longer leads, rather than wait for `request_timeout_ms`."""
        due = (
            max(connection.silent_since(), self._silence_checked_at.get(connection, 0))
            + _LONG_SILENCE
        )
        if now < due:
            return due
        self._silence_checked_at[connection] = now
        for partition in self._assigned.get(connection, ()):
            if partition.leader not in (connection.address, None):
                connection.fail(Broken("does not answer, and no longer leads"), now)
                return now
            self.want(partition.topic)
        return now + _LONG_SILENCE

    def _retry_at(self, failures: int, now: float) -> float:
        """Return when to retry. Partitions that fail together get one time, and so one request."""
        if self._last_backoff[:2] != (failures, now):
            self._last_backoff = failures, now, now + self._settings.retry_backoff.after(failures)
        return self._last_backoff[2]

    def _answered(
        self,
        partition: PartitionSender,
        batch: Sendable,
        answer: PartitionResult | Failure,
        now: float,
    ) -> None:
        if isinstance(answer, PartitionResult):
            if 0 <= answer.base_offset < (partition.acknowledged_end or 0):
                # Without topic ids, this is the sign of a replaced topic.
                self.want(partition.topic)
        elif answer.code not in BAD_RECORDS:
            self.want(partition.topic)
        partition.answered(batch, answer, now)
        if not partition.in_flight:
            self._assign(partition)
            topic = self._topics[partition.topic]
            if topic.successor is not None:
                self._replace_topic(partition.topic)

    def _connection_failed(
        self, connection: Connection, failure: Failure | None, now: float
    ) -> None:
        """Count a failure for the connection's partitions. `failure` is None if it was idle."""
        if self._acks == 0:  # hanging up is how a broker says that it no longer leads
            self._cluster.refresh_all()
        if failure is None:
            return
        for partition in list(self._assigned.get(connection, ())):
            if partition.backoff_ends <= now:  # otherwise this failure has just been counted
                partition.cannot_send(failure, now)
            self.want(partition.topic)
            self._assign(partition)

    def _no_producer_id(self, failure: Failure) -> None:
        for partitions in list(self._assigned.values()):
            for partition in list(partitions):
                if partition.needs_producer_id:
                    partition.cannot_send(failure, monotonic())
                    self._assign(partition)

    def _cluster_changed(self) -> None:
        self._cluster.forget_all()

    def _routed(self, name: str, route: Route | Failure) -> None:
        topic = self._topics.get(name)
        if topic is None:
            if isinstance(route, Route):
                self._topics[name] = _Topic(route)
        else:
            if isinstance(route, Route) and route is not topic.route:
                topic.successor = route
            for partition in topic.partitions.values():
                self._assign(partition)
            if topic.successor:
                self._replace_topic(name)
                return
        self._on_route(name, route, None)

    def _replace_topic(self, name: str) -> None:
        """Switch to a topic's successor and return the old batches, once none is in flight."""
        topic = self._topics[name]
        assert topic.successor
        for partition in topic.partitions.values():
            if partition.in_flight:
                return
        self._topics[name] = _Topic(topic.successor)
        if self._coordinator is not None:
            self._coordinator.topic_replaced(name)
        self._cluster.forget_producer()  # the new partitions' sequences start at 0 again
        unsettled = []
        for number, partition in topic.partitions.items():
            for batch in partition.batches:
                batch.stamp = batch.answer = batch.refusal = None
                unsettled.append((number, batch))
        self._on_route(name, topic.successor, unsettled)


class _Produce:
    """One Produce request, and the batches in it."""

    def __init__(self, sender: KafkaSender, connection: Connection) -> None:
        self.api = PRODUCE
        self._sender = sender
        self.expects_reply = self._sender._acks != 0
        self._connection = connection
        self._batches: list[tuple[PartitionSender, Sendable, bytes]] = []
        self._sealed: list[Bytes] = []

    def take(self, partition: PartitionSender, batch: Sendable, topic_id: bytes) -> int:
        """Add a batch, and return its size as sent."""
        data = partition.send(batch)
        self._batches.append((partition, batch, topic_id))
        self._sealed.append(data)
        if not topic_id:
            self.api = PRODUCE_BY_NAME
        return len(data)

    def body(self, version: int) -> Sequence[Bytes]:
        topics: dict[str | bytes, list[tuple[int, Bytes]]] = {}
        for number in range(len(self._batches)):
            partition, _, topic_id = self._batches[number]
            key = topic_key(version, partition.topic, topic_id)
            batches = topics.setdefault(key, [])
            batches.append((partition.partition, self._sealed[number]))
        self._sealed.clear()
        sender = self._sender
        name = sender._transactional_id
        return produce_request(version, sender._acks, sender._timeout_ms, topics, name)

    def answered(self, reply: Reader | None, version: int, now: float) -> None:
        results, throttle_ms = self._read(reply, version)
        if throttle_ms > 0:
            self._sender.longest_throttle_ms = max(self._sender.longest_throttle_ms, throttle_ms)
            if version >= CLIENT_THROTTLES_FROM:
                self._connection.throttle(throttle_ms / 1000, now)
        for number in range(len(results)):
            partition, batch, _ = self._batches[number]
            result = results[number]
            answer = self._refusal(partition, result) if result.code else result
            self._sender._answered(partition, batch, answer, now)

    def answered_fast(self, reply: Reader, version: int, now: float) -> bool:
        results, throttle_ms = self._read(reply, version)
        for number in range(len(results)):
            partition, batch, _ = self._batches[number]
            if throttle_ms > 0 or not partition.can_settle_fast(batch, results[number]):
                return False
        for number in range(len(results)):
            partition, batch, _ = self._batches[number]
            self._sender._answered(partition, batch, results[number], now)
        return True

    def failed(self, failure: Failure, now: float) -> None:
        for partition, batch, _ in self._batches:
            self._sender._answered(partition, batch, failure, now)

    def _refusal(self, partition: PartitionSender, result: PartitionResult) -> Failure:
        errors = result.record_errors or {}
        what = f"Kafka broker {self._connection.address} refused a batch for {partition}"
        detail = next(iter(errors.values()), "") or result.detail  # the summary says less
        return evolve(refusal(what, result.code, detail), record_errors=errors)

    def _read(self, reply: Reader | None, version: int) -> tuple[list[PartitionResult], int]:
        """Return each batch's result, and the throttle time in ms."""
        if reply is None:
            return [_UNKNOWN_OFFSET] * len(self._batches), 0
        by_partition, throttle_ms = read_produce(reply, version)
        results = []
        for partition, _, topic_id in self._batches:
            key = topic_key(version, partition.topic, topic_id), partition.partition
            if (result := by_partition.get(key)) is None:
                raise malformed("it leaves out a partition")
            results.append(result)
        return results, throttle_ms
