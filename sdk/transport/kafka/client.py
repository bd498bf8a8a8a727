"""Turns the batches that wait in lanes into Produce requests, and hands each lane its answers."""

import math
import time
from collections.abc import Sequence
from typing import Any

from storage_local.records.header import Bytes

from . import protocol
from .brokers import Brokers
from .cluster import Cluster, NoProducerId, TopicNews
from .connection import Connection
from .failure import Failure, refusal
from .lane import Lane
from .protocol import PartitionResult
from .settings import Settings
from .wire import Reader, malformed


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.longest_throttle_ms = 0
        self._brokers = Brokers(settings, self._connection_failed)
        self.cluster = Cluster(self._brokers, settings)
        self.wake = self._brokers.poller.wake
        self.close = self._brokers.close
        self._busy: dict[Lane[Any], None] = {}  # in the order of their turns

    def add(self, lane: Lane[Any]) -> None:
        """Say that a lane has batches waiting. Lanes hear of them only during `poll`."""
        self._busy[lane] = None

    def poll(self, timeout: float | None) -> list[TopicNews | NoProducerId]:
        """Send what can be sent, wait for at most `timeout` seconds, and take in the answers."""
        now = time.monotonic()
        has_returns = self._dispatch(now)
        due = min(self.cluster.advance(now), math.inf if timeout is None else now + timeout)
        # Compressing may have taken long, and a request's time starts when it is sent.
        now = time.monotonic()
        due = min(due, self._brokers.flush(now))
        self._brokers.wait_and_read(0 if has_returns or self.cluster.news else due - now)
        news, self.cluster.news = self.cluster.news, []
        return news

    def _dispatch(self, now: float) -> bool:
        """Returns whether a lane has returned batches, which its owner should hear at once."""
        held = {lane: len(lane.waiting) + lane.flying for lane in self._busy}
        ready: dict[Connection, list[Lane[Any]]] = {}
        for lane in held:
            if connection := self._way_out(lane):
                ready.setdefault(connection, []).append(lane)
        for connection, lanes in ready.items():
            while connection.has_room(now) and (lanes := self._send(connection, lanes)):
                pass
        return any(len(lane.waiting) + lane.flying < count for lane, count in held.items())

    def _way_out(self, lane: Lane[Any]) -> Connection | None:
        leader = self.cluster.leader(lane.topic, lane.partition)
        if leader is None:
            lane.return_waiting(Failure(f"{lane} has no leader"))
        may_send = lane.may_send()
        if not lane.waiting:
            del self._busy[lane]
        if leader is None or not may_send:
            return None
        if not lane.flying:
            lane.connection = self._brokers.connection(leader)
        return lane.connection if lane.connection and lane.connection.address == leader else None

    def _send(self, connection: Connection, lanes: list[Lane[Any]]) -> list[Lane[Any]]:
        """Send one request, which holds one batch of a partition at most. Returns who has more."""
        request = _Produce(self, connection)
        room = self.settings.max_request_size
        passed_over, served = [], []
        for lane in lanes:
            if not lane.may_send():
                continue
            if request.batches and lane.waiting[0].size > room:
                passed_over.append(lane)
                continue
            room -= request.take_from(lane)
            served.append(lane)
            self._busy[lane] = self._busy.pop(lane)  # to the back, so that none starves
        if request.batches:
            connection.send(request, time.monotonic())
        return passed_over + served

    def _connection_failed(
        self, connection: Connection, failure: Failure | None, now: float
    ) -> None:
        """`failure` is None if the connection was idle."""
        if self.settings.acks == 0:  # hanging up is how a broker says that it no longer leads
            self.cluster.doubt_leaders()
        for lane in self._busy:
            if failure and lane.waiting and lane.connection is connection:
                lane.return_waiting(failure)
                self.cluster.doubt_leaders()


class _Produce:
    api = protocol.PRODUCE

    def __init__(self, client: Client, connection: Connection) -> None:
        self.expects_reply = client.settings.acks != 0
        self.batches: list[tuple[Lane[Any], Any]] = []
        self._client = client
        self._connection = connection
        self._topics: dict[str, list[tuple[int, Bytes]]] = {}

    def take_from(self, lane: Lane[Any]) -> int:
        """Returns the size of the batch taken."""
        batch = lane.waiting.popleft()
        data = lane.pack(batch)
        lane.flying += 1
        self.batches.append((lane, batch))
        self._topics.setdefault(lane.topic, []).append((lane.partition, data))
        return len(data)

    def body(self, version: int) -> Sequence[Bytes]:
        settings = self._client.settings
        topics, self._topics = self._topics, {}
        return protocol.produce_request(settings.acks, settings.request_timeout_ms, topics)

    def answered(self, reply: Reader | None, version: int, now: float) -> None:
        results = self._read(reply, version, now)
        for (lane, batch), result in zip(self.batches, results, strict=True):
            lane.flying -= 1
            if not result.code:
                lane.stored(batch, result)
            else:
                what = f"Kafka broker {self._connection.address} refused a batch for {lane}"
                self._fail(lane, batch, refusal(what, result.code, result.detail))

    def failed(self, failure: Failure, now: float) -> None:
        for lane, batch in self.batches:
            lane.flying -= 1
            self._fail(lane, batch, failure)

    def _fail(self, lane: Lane[Any], batch: Any, failure: Failure) -> None:
        lane.failed(batch, failure)
        if failure.retriable:
            self._client.cluster.doubt_leaders()

    def _read(self, reply: Reader | None, version: int, now: float) -> list[PartitionResult]:
        if reply is None:
            return [protocol.UNKNOWN_OFFSET] * len(self.batches)
        results, throttle_ms = protocol.read_produce(reply, version)
        self._client.longest_throttle_ms = max(self._client.longest_throttle_ms, throttle_ms)
        if throttle_ms > 0 and version >= protocol.CLIENT_THROTTLES_FROM:
            self._connection.throttle(throttle_ms / 1000, now)
        try:
            return [results[lane.topic, lane.partition] for lane, _ in self.batches]
        except KeyError:
            raise malformed("it leaves out a partition") from None
