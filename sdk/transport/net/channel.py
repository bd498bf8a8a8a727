"""Non-blocking TCP: a Channel carries frames on one socket, and a Poller waits for them all.

A transport's loop calls `write` and `flush` on its channels, then `Poller.wait`, then `read` on
each channel. Only `wait` blocks. A channel with nothing to do makes no system call, because each
call can cost the sender a 5 ms wait for the GIL.
"""

import socket
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from storage_local.records.header import Bytes

from .address import Address
from .connector import Connector
from .poller import Poller, Readiness
from .syscalls import READ_SIZE, receive, send

_PREFIX = 4


class Broken(Exception):
    """A connection has failed and must be closed.

    The text completes a sentence that starts with the server's name.
    """

    def __init__(self, what: str, *, retriable: bool = True, foreign: bool = False) -> None:
        super().__init__(what)
        self.retriable = retriable
        #: The peer does not seem to speak our protocol.
        self.foreign = foreign


class HungUp(Broken):
    """The peer closed or reset the connection."""


class Cipher(Protocol):
    """TLS without the socket."""

    established: bool

    def decrypt(self, data: bytes) -> bytes: ...
    def encrypt(self, data: bytes) -> None: ...
    def output(self) -> bytes: ...


class Channel:
    """One connection that carries length-prefixed frames.

    It starts to connect at the first `flush`, and its owner keeps the timeouts. Any method but the
    constructor, `write` and `close` may raise Broken; then close the channel.
    """

    def __init__(
        self, poller: Poller, address: Address, largest_frame: int, cipher: Cipher | None = None
    ) -> None:
        self.largest_frame = largest_frame
        self.connected = False
        self._poller = poller
        self._cipher = cipher
        self._connector = Connector(poller, address)
        self._answered = False
        self._socket: socket.socket | None = None
        self._ready = Readiness()
        self._plain: list[Bytes] = []  # waits for the cipher
        self._outgoing: deque[Bytes] = deque()
        #: The bytes received and not yet read: `_incoming` from `_start` on, and then `_later`.
        self._incoming = b""
        self._later: list[bytes] = []
        self._start = self._later_size = 0
        self._is_blocked = False

    @property
    def drained(self) -> bool:
        """Whether the kernel has taken everything that was written."""
        return not self._outgoing and not self._plain

    def write(self, pieces: Iterable[Bytes]) -> None:
        """Queue bytes, length prefix included. They are not copied, so leave them unchanged."""
        (self._plain if self._cipher else self._outgoing).extend(pieces)

    def flush(self) -> bool:
        """Go on connecting, and send what the socket will take. Call it before every wait.

        Returns whether a full socket has made room, which shows that the peer is reading.
        """
        if not self.connected and not self._connect():
            return False
        blocked = self._outgoing[0] if self._is_blocked else None
        if self._cipher:
            self._encrypt(self._cipher)
        try:
            if self._outgoing and self._ready.writable:
                assert self._socket
                keeps_gil = self._poller.sends_keep_gil
                self._ready.writable = send(self._socket, self._outgoing, keeps_gil)
        except OSError as error:
            if not self._cipher:
                raise _dropped(error) from error
            # An unread TLS alert may say why. The closed socket wakes the poller, so it will be
            # read.
            self._ready.writable = False
        self._is_blocked = bool(self._outgoing)
        return blocked is not None and not (self._outgoing and self._outgoing[0] is blocked)

    def read(self) -> Iterator[bytes]:
        """Yield the frames that have arrived, without prefixes. Read all after every wait."""
        return iter(self.next_frame, None)

    def next_frame(self) -> bytes | None:
        while self.connected:
            frame = self._buffered_frame()
            if frame is not None:
                if not self._answered:
                    self._answered = True
                    self._connector.mark_answered()
                return frame
            if not self._ready.readable:
                break
            self._receive()
        return None

    def assume_ready(self) -> None:
        """Make the next read and flush try the socket, for a thread that has not polled it."""
        self._ready.readable = True
        self._ready.writable = True

    def close(self) -> None:
        self.connected = False
        self._plain.clear()
        self._outgoing.clear()
        self._connector.close()
        if self._socket:
            self._poller.forget(self._socket)
            self._socket.close()
            self._socket = None

    def _connect(self) -> bool:
        if cause := self._connector.lookup_error:
            raise Broken(f"cannot be resolved: {getattr(cause, 'strerror', cause)}") from cause
        try:
            connected = self._connector.advance()
        except OSError as error:
            raise Broken(f"cannot be reached: {error.strerror}") from error
        if connected:
            self._socket, self._ready = connected
            self.connected = True
            if self._ready.readable:
                self._poller.wake()  # `read` skipped this edge, and there will be no other
        return self.connected

    def _encrypt(self, cipher: Cipher) -> None:
        if not cipher.established:
            self._keep(cipher.decrypt(b""))
        if cipher.established and self._plain:
            cipher.encrypt(b"".join(self._plain))
            self._plain.clear()
        if data := cipher.output():
            self._outgoing.append(data)

    def _receive(self) -> None:
        assert self._socket
        try:
            data = receive(self._socket)
        except OSError as error:
            raise _dropped(error) from error
        if data is None:
            self._ready.readable = False
            return
        if not data:
            raise HungUp(f"closed the connection{self._describe_hang_up()}")
        if len(data) < READ_SIZE and not self._ready.ended:
            self._ready.readable = False
        self._keep(self._cipher.decrypt(data) if self._cipher else data)

    def _keep(self, data: bytes) -> None:
        if self._start == len(self._incoming) and not self._later:
            self._incoming, self._start = data, 0
        else:  # join them only when a frame is whole, or a large one is copied many times
            self._later.append(data)
            self._later_size += len(data)

    def _join(self) -> None:
        self._incoming = b"".join([self._incoming[self._start :], *self._later])
        self._later, self._start, self._later_size = [], 0, 0

    def _describe_hang_up(self) -> str:
        if self._cipher and not self._cipher.established:
            return " during the TLS handshake"
        is_partial = self._start < len(self._incoming) or self._later_size
        return " in the middle of a reply, which is cut short" if is_partial else ""

    def _buffered_frame(self) -> bytes | None:
        buffered = len(self._incoming) - self._start + self._later_size
        if buffered < _PREFIX:
            return None
        if self._start + _PREFIX > len(self._incoming):
            self._join()
        size = 0
        for start in range(self._start, self._start + _PREFIX):
            size = size << 8 | self._incoming[start]
        if size > self.largest_frame:
            raise Broken(self._describe_oversize(size), foreign=True)
        if buffered < _PREFIX + size:
            return None
        if self._later:
            self._join()
        start = self._start + _PREFIX
        self._start = start + size
        return self._incoming[start : self._start]

    def _describe_oversize(self, size: int) -> str:
        self._join()
        start = self._incoming[:_PREFIX]
        if start[:2] in (b"\x15\x03", b"\x16\x03"):
            return "answered in TLS, which is not turned on here"
        if start.isascii() and start.decode().isprintable():
            return f"answered in another protocol, starting {self._incoming[:24]!r}"
        return f"announced an oversize reply of {size} bytes; the limit is {self.largest_frame}"


def _dropped(error: OSError) -> HungUp:
    return HungUp(f"dropped the connection: {error.strerror}")
