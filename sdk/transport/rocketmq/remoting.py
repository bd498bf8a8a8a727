"""RocketMQ's remoting protocol: commands, and a connection that exchanges them with one server.

A frame is a length, the header's kind and length, the header, and the body. We write binary
headers, which a broker parses fastest. A server responds in the kind that it is configured for,
whatever the request's kind was. Its default is JSON.
"""

import json
import struct
import time
from binascii import b2a_base64
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from math import inf

from storage_local.records.header import Bytes

from ..net.address import Address
from ..net.channel import Broken, Channel, Cipher, HungUp
from ..net.poller import Poller
from .packing import pack_field, pack_frame, scan_send_response, unpack_fields

MAX_FRAME_SIZE = 16 << 20
RESPONSE, ONE_WAY = 1, 2  # bits of a command's flags

_JSON, _BINARY = 0, 1
_MAX_REMARK_SHOWN = 300
_parse_json = json.JSONDecoder().raw_decode  # json.loads takes twice as long
# Header kind and length; code, language, version, id, flags; remark size.
_HEADER_START = struct.Struct(">IhBhiiI")

# A broker refuses a request that has waited 200 ms in its queue, so we limit the work in flight and
# let the other requests wait here. A weight of 1 is the work of storing one message of a batch.
_WINDOW = 8192
# One write may exceed the window by this much. Otherwise every few responses would be followed by
# a small write, and each write costs both sides time.
_BURST = 2048
REQUEST_WEIGHT = 8
_CONNECT_TIMEOUT = 3.0
# After a failed connection attempt, calls wait this long, so that they share the next attempt.
_RECONNECT_BACKOFF = 0.05
# Servers close a connection after two idle minutes. We close it sooner, so that no request is sent
# just as the server closes it.
_IDLE_TIMEOUT = 60.0

Fields = dict[bytes, bytes]


class RequestCode(IntEnum):
    HEART_BEAT = 34
    END_TRANSACTION = 37
    CHECK_TRANSACTION_STATE = 39
    GET_ROUTEINFO_BY_TOPIC = 105
    GET_BROKER_CLUSTER_INFO = 106
    SEND_MESSAGE_V2 = 310
    SEND_BATCH_MESSAGE = 320


class ResponseCode(IntEnum):
    SUCCESS = 0
    SYSTEM_ERROR = 1
    SYSTEM_BUSY = 2
    REQUEST_CODE_NOT_SUPPORTED = 3
    FLUSH_DISK_TIMEOUT = 10
    SLAVE_NOT_AVAILABLE = 11
    FLUSH_SLAVE_TIMEOUT = 12
    MESSAGE_ILLEGAL = 13
    SERVICE_NOT_AVAILABLE = 14
    VERSION_NOT_SUPPORTED = 15
    NO_PERMISSION = 16
    TOPIC_NOT_EXIST = 17
    INVALID_PARAMETER = 29
    NO_BUYER_ID = 204
    NOT_IN_CURRENT_UNIT = 205
    ILLEGAL_OPERATION = 604
    GO_AWAY = 1500


_CODE_NAMES = {code.value: code.name for code in ResponseCode}


class Command:
    """A decoded frame: a response, or a request that a broker sends to us."""

    def __init__(
        self, code: int, request_id: int, flags: int, remark: str, fields: Fields, body: bytes
    ) -> None:
        self.code = code
        self.id = request_id
        self.flags = flags
        self.remark = remark
        self.fields = fields
        self.body = body

    def explain(self) -> str:
        """Describe an error response by its code and remark. The text is safe to print."""
        name = _CODE_NAMES.get(self.code, f"error code {self.code}")
        return f"{name}: {repr(self.remark[:_MAX_REMARK_SHOWN])[1:-1]}" if self.remark else name


class Signer:
    """RocketMQ's ACL signature: an HMAC of every field's value and the body."""

    def __init__(self, access_key: bytes, secret_key: bytes, security_token: bytes | None) -> None:
        import hmac  # it loads OpenSSL, which most producers never need

        self._digest = hmac.digest
        self._secret = secret_key
        self._identity = pack_field(b"AccessKey", access_key)
        if security_token:
            self._identity += pack_field(b"SecurityToken", security_token)

    def sign(self, fields: bytes, body: bytes) -> bytes:
        """Add the access key, any security token and the signature to packed fields."""
        fields += self._identity
        named = unpack_fields(fields)
        content = b"".join([*map(named.__getitem__, sorted(named)), body])
        signature = b2a_base64(self._digest(self._secret, content, "sha1"), newline=False)
        return fields + pack_field(b"Signature", signature)


def pack_fields(fields: Fields) -> bytes:
    return b"".join([pack_field(name, value) for name, value in fields.items()])


def decode(frame: Bytes) -> Command:
    """Parse a frame, given without its length prefix. Raise ValueError if it is malformed.

    For the usual response to a send, `fields` has only the two fields that we read.
    """
    if (found := scan_send_response(frame)) is not None:
        fields = {b"queueOffset": found[1], b"msgId": found[2]}
        return Command(0, found[0], RESPONSE, "", fields, b"")
    frame = bytes(frame)
    end = 4 + int.from_bytes(frame[1:4])
    if end > len(frame):
        raise ValueError("a header is longer than its frame")
    try:
        if frame[0] == _BINARY:
            return _decode_binary(frame, end)
        if frame[0] == _JSON:
            return _decode_json(frame, end)
    except (struct.error, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("a header is malformed") from None
    raise ValueError("a header is of no known kind")


def _decode_binary(frame: bytes, end: int) -> Command:
    _, code, _, _, request_id, flags, remark_size = _HEADER_START.unpack_from(frame)
    at = _HEADER_START.size + remark_size
    if at + 4 + int.from_bytes(frame[at : at + 4]) != end:
        raise ValueError("a header's parts do not add up to it")
    remark = frame[_HEADER_START.size : at].decode(errors="replace")
    fields = unpack_fields(frame[at + 4 : end])
    return Command(code, request_id, flags, remark, fields, frame[end:])


def _decode_json(frame: bytes, end: int) -> Command:
    text = frame[4:end].decode("utf-8", "replace").strip()
    header, used = _parse_json(text)
    if used < len(text):
        raise ValueError("a header goes on after its end")
    texts = header.get("extFields") or {}
    return Command(
        int(header["code"]),
        int(header["opaque"]),
        int(header["flag"]),
        str(header.get("remark") or ""),
        {name.encode(): value.encode() for name, value in texts.items()},
        frame[end:],
    )


class Call:
    """A request, and what to do with its response.

    It ends in exactly one `on_response` or `on_failure`, unless `request` cancels it.
    """

    def __init__(self, request: tuple[int, bytes, bytes] | None = None) -> None:
        self._request = request
        #: `request` may change `one_way` and `weight`.
        self.one_way = False
        self.weight = REQUEST_WEIGHT
        self.sent_at = 0.0

    def request(self) -> tuple[int, bytes, bytes] | None:
        """Return the code, packed fields and body, or None to cancel. Runs just before sending."""
        return self._request

    def on_response(self, response: Command | None) -> None:
        """Handle the response. A one-way call gets None once the kernel has its bytes."""
        raise NotImplementedError

    def on_failure(self, error: Broken, sent: bool) -> None:
        """Handle a broken connection. If `sent`, the server may have received the request."""
        raise NotImplementedError


class Connection:
    """Sends calls to one server. It connects on demand, and again after a failure."""

    def __init__(
        self,
        poller: Poller,
        address: Address,
        signer: Signer | None,
        start_tls: Callable[[str], Cipher] | None,
        timeout: float,
        on_request: "Callable[[Connection, Command], None] | None" = None,
    ) -> None:
        self.address = address
        self._poller = poller
        self._signer = signer
        self._start_tls = start_tls
        self._cipher: Cipher | None = None
        self._has_answered = False
        #: How many times it has connected.
        self.opened = 0
        #: It is open, and `opened` includes that.
        self.is_counted = False
        self._timeout = timeout
        self._on_request = on_request
        self._channel: Channel | None = None
        self._waiting: deque[Call] = deque()
        self._in_flight: dict[int, Call] = {}  # by id, oldest first
        self._one_way: list[Call] = []  # one-way calls that the kernel does not have yet
        self._load = 0  # the weight of the calls in those two
        self._last_id = 0
        self._last_active = 0.0
        self._reconnect_at = -inf
        self._give_up_at: float | None = None  # set once a timeout has run out

    def enqueue(self, call: Call) -> None:
        self._waiting.append(call)

    def is_open(self) -> bool:
        """Whether it is connected, and has finished any TLS handshake."""
        channel, cipher = self._channel, self._cipher
        return channel is not None and channel.connected and (cipher is None or cipher.established)

    def deadline(self) -> float:
        """Return when `send` and `receive` must run again, even if the socket is quiet."""
        if self._channel is None:
            return self._reconnect_at if self._waiting else inf
        if self._waiting and self._can_write(self._channel):
            return -inf
        return self._give_up_at or self._timeout_at(self._channel)

    def _can_write(self, channel: Channel) -> bool:
        return self.is_open() and channel.drained and self._has_room(_WINDOW)

    def _has_room(self, window: int) -> bool:
        # Two requests always fit, so that the server has one to work on while we read a response.
        return self._load < window or len(self._in_flight) + len(self._one_way) < 2

    def _timeout_at(self, channel: Channel) -> float:
        if not channel.connected:
            return self._last_active + min(self._timeout, _CONNECT_TIMEOUT)
        for call in self._in_flight.values():
            return call.sent_at + self._timeout
        is_busy = self._one_way or not self.is_open()
        return self._last_active + (self._timeout if is_busy else _IDLE_TIMEOUT)

    def send(self, now: float) -> None:
        is_idle = not self._load and now >= self._last_active + _IDLE_TIMEOUT
        if is_idle and self._channel and self._channel.connected:
            self.close()  # the server may have closed it while this process was suspended
        if self._channel is None and (not self._waiting or now < self._reconnect_at):
            return
        try:
            channel = self._channel or self._connect(now)
            self._flush(channel)
            if self._waiting and self._can_write(channel):
                self._write_requests(channel, now)
                self._flush(channel)
        except Broken as error:
            self._fail(error, now)

    def _connect(self, now: float) -> Channel:
        self._cipher = self._start_tls(self.address.host) if self._start_tls else None
        self._channel = Channel(self._poller, self.address, MAX_FRAME_SIZE, self._cipher)
        self._last_active = now
        return self._channel

    def receive(self, now: float) -> None:
        """Handle the frames that have arrived, and check for a timeout.

        `now` must be from before the wait for the socket. A later time could blame the server for
        a pause of this process.
        """
        if (channel := self._channel) is None:
            return
        try:
            if not channel.connected:
                channel.flush()
                if channel.connected:
                    self._last_active = now
            for frame in channel.read():
                self._dispatch(frame)
            if not self.is_counted and self.is_open():
                self.is_counted = True
                self.opened += 1
            self._check_timeout(channel, now)
        except Broken as error:
            self._fail(error, now)

    def _check_timeout(self, channel: Channel, now: float) -> None:
        late = now - self._timeout_at(channel)
        if late < 0:
            self._give_up_at = None
        elif self._give_up_at is None:
            # If we are late, this process was suspended, and may only just have written its
            # request. So the server gets as much extra time as we are late.
            self._give_up_at = now + min(late, self._timeout)
        elif now >= self._give_up_at:
            raise self._timed_out(channel)

    def close(self) -> None:
        self._give_up_at, self.is_counted = None, False
        if self._channel:
            self._channel.close()
            self._channel = None

    def _write_requests(self, channel: Channel, now: float) -> None:
        waiting, frames = self._waiting, []
        while waiting and self._has_room(_WINDOW + _BURST):
            call = waiting.popleft()
            if (request := call.request()) is None:
                continue
            code, fields, body = request
            if self._signer is not None:
                fields = self._signer.sign(fields, body)
            self._last_id = request_id = (self._last_id + 1) & 0x7FFFFFFF
            self._load += call.weight
            if call.one_way:
                self._one_way.append(call)
            else:
                call.sent_at = now
                self._in_flight[request_id] = call
            frames.append(pack_frame(code, request_id, ONE_WAY * call.one_way, fields, body))
        if frames:
            channel.write([b"".join(frames)])
            self._last_active = now

    def _flush(self, channel: Channel) -> None:
        channel.flush()
        if self._one_way and channel.drained:
            calls, self._one_way = self._one_way, []
            for call in calls:
                self._load -= call.weight
                call.on_response(None)

    def _dispatch(self, frame: Bytes) -> None:
        try:
            command = decode(frame)
        except ValueError as error:
            raise Broken(f"sent something that is not RocketMQ: {error}", foreign=True) from error
        self._has_answered = True
        if not command.flags & RESPONSE:
            if self._on_request:
                self._on_request(self, command)
        elif (call := self._in_flight.pop(command.id, None)) is not None:
            self._load -= call.weight
            call.on_response(command)

    def _timed_out(self, channel: Channel) -> Broken:
        if not channel.connected:
            seconds = min(self._timeout, _CONNECT_TIMEOUT)
            return Broken(f"cannot be reached: no connection within {seconds:g} s")
        what = "answer" if self.is_open() else "finish the TLS handshake"
        return Broken(f"did not {what} within {self._timeout:g} s")

    def _fail(self, error: Broken, now: float) -> None:
        if not self.is_open():
            self._reconnect_at = now + _RECONNECT_BACKOFF
        if not self._has_answered and (error.foreign or isinstance(error, HungUp)):
            # A server just hangs up on a client that does not use TLS as its tls.server.mode says.
            hint = (
                "are security_protocol and ssl_certfile" if self._cipher else "is security_protocol"
            )
            error.args = (f"{error}; {hint} right?",)
        self.close()
        sent = [*self._in_flight.values(), *self._one_way]
        unsent = self._waiting
        self._in_flight, self._one_way, self._waiting, self._load = {}, [], deque(), 0
        for call in sent:
            # The only lasting errors are refused certificates, and then nothing was read.
            call.on_failure(error, sent=error.retriable)
        for call in unsent:
            call.on_failure(error, sent=False)


def send_all(connections: list[Connection], now: float) -> None:
    for connection in connections:
        connection.send(now)


def receive_all(connections: list[Connection], poller: Poller, deadline: float) -> None:
    """Wait for the sockets, at most until `deadline`, and handle what has arrived."""
    for connection in connections:
        deadline = min(deadline, connection.deadline())
    now = time.monotonic()
    poller.wait(deadline - now)
    for connection in connections:
        connection.receive(now)
