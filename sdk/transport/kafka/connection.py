"""Requests to one broker, over a channel that is opened when needed and reopened after a failure.

A broker answers a connection's requests in order. Each request ends in exactly one call of its
`answered` or its `failed`, within the setup timeout plus the request timeout plus any throttling.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from attrs import evolve

from storage_local.records.header import Bytes

from ..network.address import Address
from ..network.channel import Broken, Channel
from ..network.poller import Poller
from .failure import Failure, broker_failure
from .handshake import Handshake, Step, handshake
from .protocol import Api, Versions, request_header
from .settings import Settings
from .wire import Reader, malformed

_LARGEST_GREETING = 1 << 19
_LARGEST_REPLY = 32 << 20  # the metadata of several hundred thousand partitions
_LONGEST_THROTTLE = 300.0
_SESSION_SHARE = 0.8  # of a SASL session's life, after which we log in again


class Request(Protocol):
    api: Api
    #: False for acks=0. `answered` then gets None, once the kernel has the request.
    expects_reply: bool

    def body(self, version: int) -> Sequence[Bytes]: ...
    def answered(self, reply: Reader | None, version: int, now: float) -> None:
        """May raise Broken, but only before it has acted on the reply."""

    def failed(self, failure: Failure, now: float) -> None: ...


class Connection:
    def __init__(
        self,
        address: Address,
        settings: Settings,
        poller: Poller,
        confirm_cluster: Callable[["Connection", str], None],
        on_failure: Callable[["Connection", Failure | None, float], None],
    ) -> None:
        """`confirm_cluster` is given the cluster's id before any request, and may raise Broken."""
        self.address = address
        #: Failures since the last answer.
        self.failures = 0
        self._settings = settings
        self._poller = poller
        self._confirm_cluster = confirm_cluster
        self._on_failure = on_failure
        self._channel: Channel | None = None
        self._handshake: Handshake | None = None
        self._versions: Versions | None = None
        self._wanted = False
        self._ever_answered = False
        self._number = 0
        self._unsent: deque[Request] = deque()
        self._awaited: deque[tuple[int, int, Request]] = deque()  # number, version, request
        self._unacknowledged: list[Request] = []
        self._active_at = 0.0  # when the present wait, for an answer or for work, began
        self._reconnect_at = self._throttled_until = 0.0
        self._session_ends = math.inf

    @property
    def is_open(self) -> bool:
        return self._versions is not None

    @property
    def load(self) -> int:
        return len(self._unsent) + self._in_flight

    @property
    def _in_flight(self) -> int:
        return len(self._awaited) + len(self._unacknowledged)

    @property
    def silent_since(self) -> float:
        """When the present wait for the broker began. Infinite if nothing is awaited."""
        if self._channel is None or (self.is_open and not self._in_flight):
            return math.inf
        return max(self._active_at, self._throttled_until)

    def has_room(self, now: float) -> bool:
        """Whether a request would leave at once. If there is no channel, one will be opened."""
        if not self.is_open:
            self._wanted = True
            return False
        in_window = self._in_flight < self._settings.max_in_flight
        return in_window and self._throttled_until <= now < self._session_ends

    def send(self, request: Request, now: float) -> None:
        self._unsent.append(request)
        self._write_unsent(now)

    def throttle(self, seconds: float, now: float) -> None:
        self._throttled_until = now + min(seconds, _LONGEST_THROTTLE)

    def flush(self, now: float) -> float:
        """Connect and send. Returns when to call again."""
        try:
            return self._flush(now)
        except Broken as error:
            self.fail(error, now)
            return now

    def read(self, looked_at: float, now: float) -> None:
        """Take the replies, and time out if there were none when the wait began, at `looked_at`.

        So a process that was paused finds the replies that came meanwhile.
        """
        if self._channel is None:
            return
        try:
            for frame in self._channel.read():
                self._take_reply(Reader(frame), now)
            if looked_at >= self._deadline():
                self._time_out()
        except Broken as error:
            self.fail(error, now)

    def fail(self, error: Broken, now: float) -> None:
        """Close the channel, and fail every request."""
        was_idle = self.is_open and not self.load
        failure = self._explain(error)
        sent = [request for *_, request in self._awaited] + self._unacknowledged
        unsent = list(self._unsent)
        self._awaited, self._unacknowledged, self._unsent = deque(), [], deque()
        self._wanted = False
        self.close()
        self._reconnect_at = now + self._settings.reconnect_backoff.after(self.failures + 1)
        if was_idle:  # brokers close idle connections, and no request has failed
            self._on_failure(self, None, now)
            return
        self.failures += 1
        for request in sent:
            request.failed(evolve(failure, may_be_written=True), now)
        for request in unsent:
            request.failed(failure, now)
        self._on_failure(self, failure, now)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self._handshake = self._versions = None

    def _flush(self, now: float) -> float:
        if self._channel is None:
            if not (self._wanted or self._unsent):
                return math.inf
            if now < self._reconnect_at:
                return self._reconnect_at
            self._open(now)
        assert self._channel
        self._write_unsent(now)
        if self._channel.flush() and self.is_open:
            self._active_at = now  # on a slow link, a large request may outlast the timeout
        if self._unacknowledged and self._channel.drained:
            sent, self._unacknowledged = self._unacknowledged, []
            self._note_answer(now)
            for request in sent:
                request.answered(None, 0, now)
            return now
        deadline = self._deadline()
        return self._throttled_until if now < self._throttled_until < deadline else deadline

    def _time_out(self) -> None:
        if not self.is_open or self._in_flight:
            option = "request" if self.is_open else "socket_connection_setup"
            raise Broken(f"did not answer within {option}_timeout_ms")
        self.close()

    def _deadline(self) -> float:
        if not self.is_open:
            return self._active_at + self._settings.setup_timeout
        since = max(self._active_at, self._throttled_until)  # a throttling broker does not read
        if self._in_flight:
            return since + self._settings.request_timeout
        return min(since + self._settings.max_idle, self._session_ends)

    def _open(self, now: float) -> None:
        cipher = None
        if self._settings.tls:
            from .tls import Session

            cipher = Session(self._settings.tls, self.address.host)
        self._channel = Channel(self._poller, self.address, _LARGEST_GREETING, cipher)
        self._active_at = now
        self._handshake = handshake(self._settings.credentials)
        self._write_step(next(self._handshake))

    def _write_step(self, step: Step) -> None:
        api, version, body = step
        self._write(api, version, [body])

    def _write(self, api: Api, version: int, body: Sequence[Bytes]) -> None:
        assert self._channel
        self._number = (self._number + 1) % 2**31
        size = sum(map(len, body))
        header = request_header(api, version, self._number, self._settings.client_id, size)
        self._channel.write((header, *body))

    def _write_unsent(self, now: float) -> None:
        while self._unsent and self.has_room(now):
            assert self._versions
            request = self._unsent.popleft()
            try:
                version = self._versions.best(request.api)
            except Broken as error:
                request.failed(broker_failure(self.address, error), now)
                continue
            if not self._in_flight:
                self._active_at = now
            self._write(request.api, version, request.body(version))
            if request.expects_reply:
                self._awaited.append((self._number, version, request))
            else:
                self._unacknowledged.append(request)

    def _take_reply(self, reply: Reader, now: float) -> None:
        number = reply.int32()
        if self._handshake and number == self._number:
            self._go_on_greeting(self._handshake, reply, now)
        elif self._awaited and number == self._awaited[0][0]:
            _, version, request = self._awaited[0]
            request.answered(reply, version, now)
            self._awaited.popleft()
            self._note_answer(now)
        elif self._handshake or self._settings.acks:  # some brokers answer even acks=0
            raise malformed("it answers no request of ours")

    def _go_on_greeting(self, greeting: Handshake, reply: Reader, now: float) -> None:
        assert self._channel
        try:
            self._write_step(greeting.send(reply))
        except StopIteration as done:
            versions, cluster_id, lifetime_ms = done.value
            self._confirm_cluster(self, cluster_id)
            self._versions = versions
            life = max(lifetime_ms, 500) / 1000 * _SESSION_SHARE if lifetime_ms > 0 else math.inf
            self._session_ends, self._active_at = now + life, now
            self._handshake, self._wanted = None, False
            self._channel.largest_frame = _LARGEST_REPLY

    def _note_answer(self, now: float) -> None:
        self.failures, self._active_at, self._ever_answered = 0, now, True

    def _explain(self, error: Broken) -> Failure:
        failure = broker_failure(self.address, error)
        if self._ever_answered:
            return failure
        if error.foreign and not self.is_open:
            hint = "is this a Kafka port, and is security_protocol right?"
            return evolve(failure, reason=f"{failure.reason}; {hint}", retriable=False)
        # A broker hangs up, without a word, on a client that lacks its SASL or uses TLS in vain.
        if error.retriable and str(error).startswith(("closed", "dropped")):
            return evolve(failure, reason=f"{failure.reason}; is security_protocol right?")
        return failure
