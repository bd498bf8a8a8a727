"""Requests to one broker, over a channel that is opened when needed and reopened after a failure.

A broker answers a connection's requests in order. Each request ends in exactly one call of its
`answered` or its `failed`, within the setup timeout plus the request timeout plus any throttling.
A wait for an OAuth token may add another setup timeout.
"""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import Protocol

from attrs import evolve

from storage_local.records.header import Bytes

from ..net.address import Address
from ..net.channel import Broken, Channel, HungUp
from ..net.poller import Poller
from .failure import Failure, broker_failure
from .handshake import Handshake, Login, Step, handshake
from .protocol import PRODUCE, Api, Versions
from .settings import Settings
from .wire import Reader, Writer, malformed

_LARGEST_HANDSHAKE_REPLY = 1 << 19
_LARGEST_REPLY = 32 << 20  # the metadata of several hundred thousand partitions
_NEVER = inf
_LONGEST_THROTTLE = 300.0
_SESSION_SHARE = 0.8  # of a SASL session's life, after which we log in again
_HEADER_SIZE = 8  # the API, its version and the request's number


class Request(Protocol):
    api: Api
    #: False for acks=0. `answered` then gets None, once the kernel has the request.
    expects_reply: bool

    def body(self, version: int) -> Sequence[Bytes]: ...
    def answered(self, reply: Reader | None, version: int, now: float) -> None:
        """Handle the reply. It may raise Broken, but only before it has changed anything."""

    def failed(self, failure: Failure, now: float) -> None: ...


class _FastRequest(Protocol):
    """The extra method of a Produce request."""

    def answered_fast(self, reply: Reader, version: int, now: float) -> bool:
        """Do as `answered`, if that needs no interpreted code. Otherwise only return False."""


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
        self.is_open = False
        #: The connection is not open, and a request is waiting for it.
        self.is_wanted = False
        self._settings = settings
        self._client_id = settings.client_id
        self._max_in_flight = settings.max_in_flight
        self._tokens = settings.tokens
        self._poller = poller
        self._confirm_cluster = confirm_cluster
        self._on_failure = on_failure
        self._channel: Channel | None = None
        self._handshake: Handshake | None = None
        self._versions: Versions | None = None
        self._best_versions: dict[Api, int] = {}
        #: A reply or an error that the fast path could not handle, and has left for `read`.
        self._deferred: bytes | Broken | None = None
        self._ever_answered = False
        self._number = 0
        self._unsent: deque[Request] = deque()
        self._awaited: deque[tuple[int, int, Request]] = deque()  # number, version, request
        self._unacknowledged: list[Request] = []
        self._active_at = 0.0  # when the current wait, for an answer or for work, began
        self._reconnect_at = self._throttled_until = 0.0
        self._session_ends = _NEVER

    @property
    def load(self) -> int:
        return len(self._unsent) + self.in_flight()

    def in_flight(self) -> int:
        return len(self._awaited) + len(self._unacknowledged)

    def is_connecting(self) -> bool:
        return self._channel is not None and not self.is_open

    def silent_since(self) -> float:
        """Return when the current wait for the broker began, or infinity if there is none."""
        if not (self.is_connecting() or self.in_flight()):
            return _NEVER
        return max(self._active_at, self._throttled_until)

    def is_usable(self, now: float) -> bool:
        is_healthy = self.is_open and self._deferred is None
        return is_healthy and self._throttled_until <= now < self._session_ends

    def has_room(self, now: float) -> bool:
        """Return whether a request would leave at once. A closed connection will be opened."""
        if not self.is_open:
            self.is_wanted = True
        return self.is_usable(now) and self.in_flight() < self._max_in_flight

    def knows_version_of(self, api: Api) -> bool:
        """Whether this API's version has been chosen, and no request is waiting to be written."""
        return api in self._best_versions and not self._unsent

    def send(self, request: Request, now: float) -> None:
        self._unsent.append(request)
        self._write_unsent(now)

    def throttle(self, seconds: float, now: float) -> None:
        self._throttled_until = now + min(seconds, _LONGEST_THROTTLE)

    def flush(self, now: float) -> float:
        """Connect and send. Returns when to call again."""
        try:
            if self._tokens is None:
                return self._flush(now)
            refresh_at: float = self._tokens.advance(now, self._poller.wake)
            return min(refresh_at, self._flush(now))
        except Broken as error:
            self.fail(error, now)
            return now

    def read(self, waited_from: float, now: float) -> None:
        """Handle the replies, and then time out if the deadline had passed at `waited_from`.

        That is the time before the poller's wait. So a process that was paused first reads the
        replies that came meanwhile.
        """
        if self._channel is None:
            return
        try:
            frame, self._deferred = self._deferred, None
            if isinstance(frame, Broken):
                raise frame
            if frame is not None:
                self._take_reply(Reader(frame), now)
            while (frame := self._channel.next_frame()) is not None:
                self._take_reply(Reader(frame), now)
            if waited_from >= self._deadline():
                self._time_out()
        except Broken as error:
            self.fail(error, now)

    def read_fast(self, now: float, is_unwatched: bool) -> bool:
        """Handle the replies that are plain successes. Return False if any is left for `read`.

        `is_unwatched` means that this thread has not polled the socket, so it is read anyway.
        """
        if self._channel is None or not self.is_open or self._deferred is not None:
            return self._deferred is None
        if is_unwatched and self._awaited:
            self._channel.assume_ready()
        try:
            while (frame := self._channel.next_frame()) is not None:
                self._deferred, reply = frame, Reader(frame)
                if not self._awaited:
                    return False
                number, version, request = self._awaited[0]
                if reply.int32() != number or request.api.key != PRODUCE.key:
                    return False
                produce: _FastRequest = request  # type: ignore[assignment]
                if not produce.answered_fast(reply, version, now):
                    return False
                self._deferred = None
                self._awaited.popleft()
                self._mark_answered(now)
        except Broken as error:
            self._deferred = error
            return False
        return not self._unsent

    def flush_fast(self, now: float) -> bool:
        """Send what the socket will take. Return False if an error is left for `read`."""
        try:
            if self.is_open and self._deferred is None:
                self._push(now)
        except Broken as error:
            self._deferred = error
            return False
        return True

    def fail(self, error: Broken, now: float) -> None:
        """Close the channel, and fail every request."""
        was_idle = self.is_open and not self.load
        failure = self._explain(error)
        sent = [request for _, _, request in self._awaited] + self._unacknowledged
        unsent = list(self._unsent)
        self._awaited, self._unacknowledged, self._unsent = deque(), [], deque()
        self.is_wanted = False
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
        self._channel = self._handshake = self._versions = self._deferred = None
        self.is_open = False
        self._best_versions.clear()

    def _flush(self, now: float) -> float:
        if self._channel is None:
            if not (self.is_wanted or self._unsent):
                return _NEVER
            if now < self._reconnect_at:
                return self._reconnect_at
            login: Login | None = self._settings.credentials
            if self._tokens is not None and (login := self._tokens.login(now)) is None:
                return _NEVER  # `advance` says when to look again
            self._open(login, now)
        assert self._channel
        self._write_unsent(now)
        self._push(now)
        if self._unacknowledged and self._channel.drained:
            sent, self._unacknowledged = self._unacknowledged, []
            self._mark_answered(now)
            for request in sent:
                request.answered(None, 0, now)
            return now
        deadline = self._deadline()
        return self._throttled_until if now < self._throttled_until < deadline else deadline

    def _push(self, now: float) -> None:
        assert self._channel
        if self._channel.flush() and self.is_open:
            self._active_at = now  # on a slow link, a large request may outlast the timeout

    def _time_out(self) -> None:
        if not self.is_open or self.in_flight():
            option = "request" if self.is_open else "socket_connection_setup"
            raise Broken(f"did not answer within {option}_timeout_ms")
        self.close()

    def _deadline(self) -> float:
        if not self.is_open:
            return self._active_at + self._settings.setup_timeout
        since = max(self._active_at, self._throttled_until)  # a throttling broker does not read
        if self.in_flight():
            return since + self._settings.request_timeout
        return min(since + self._settings.max_idle, self._session_ends)

    def _open(self, login: Login | None, now: float) -> None:
        cipher = None
        if self._settings.tls:
            from ..net.tls import Session

            cipher = Session(self._settings.tls, self.address.host)
        self._channel = Channel(self._poller, self.address, _LARGEST_HANDSHAKE_REPLY, cipher)
        self._active_at = now
        self._handshake = handshake(login)
        self._write_step(next(self._handshake))

    def _write_step(self, step: Step) -> None:
        api, version, body = step
        self._write(api, version, [body])

    def _write(self, api: Api, version: int, body: Sequence[Bytes]) -> None:
        assert self._channel
        self._number = (self._number + 1) % 2**31
        flexible = version == api.with_topic_ids
        size = _HEADER_SIZE + len(self._client_id) + flexible
        for piece in body:
            size += len(piece)
        header = Writer(flexible)
        header.int32(size)
        header.int16(api.key)
        header.int16(version)
        header.int32(self._number)
        header.raw(self._client_id)
        header.no_tags()
        self._channel.write([header.take(), *body])

    def _write_unsent(self, now: float) -> None:
        while self._unsent and self.has_room(now):
            assert self._versions
            request = self._unsent.popleft()
            version = self._best_versions.get(request.api)
            if version is None:
                try:
                    version = self._best_versions[request.api] = self._versions.best(request.api)
                except Broken as error:
                    request.failed(broker_failure(self.address, error), now)
                    continue
            if not self.in_flight():
                self._active_at = now
            self._write(request.api, version, request.body(version))
            if request.expects_reply:
                self._awaited.append((self._number, version, request))
            else:
                self._unacknowledged.append(request)

    def _take_reply(self, reply: Reader, now: float) -> None:
        number = reply.int32()
        if self._handshake and number == self._number:
            self._continue_handshake(self._handshake, reply, now)
        elif self._awaited and number == self._awaited[0][0]:
            _, version, request = self._awaited[0]
            request.answered(reply, version, now)
            self._awaited.popleft()
            self._mark_answered(now)
        elif self._handshake or self._settings.acks:  # some brokers answer even acks=0
            raise malformed("it answers no request of ours")

    def _continue_handshake(self, steps: Handshake, reply: Reader, now: float) -> None:
        assert self._channel
        try:
            self._write_step(steps.send(reply))
        except StopIteration as done:
            versions, cluster_id, lifetime_ms = done.value
            self._confirm_cluster(self, cluster_id)
            self._versions, self.is_open = versions, True
            life = max(lifetime_ms, 500) / 1000 * _SESSION_SHARE if lifetime_ms > 0 else _NEVER
            self._session_ends, self._active_at = now + life, now
            self._handshake, self.is_wanted = None, False
            self._channel.largest_frame = _LARGEST_REPLY

    def _mark_answered(self, now: float) -> None:
        self.failures, self._active_at, self._ever_answered = 0, now, True

    def _explain(self, error: Broken) -> Failure:
        """Make the Failure, with a hint about the settings if this broker has never answered."""
        failure = broker_failure(self.address, error)
        if self._ever_answered:
            return failure
        if error.foreign and not self.is_open:
            hint = "is this a Kafka port, and is security_protocol right?"
            return evolve(failure, reason=f"{failure.reason}; {hint}", retriable=False)
        # A broker just hangs up on a client that omits SASL, or uses TLS on a plain port.
        if isinstance(error, HungUp):
            return evolve(failure, reason=f"{failure.reason}; is security_protocol right?")
        return failure
