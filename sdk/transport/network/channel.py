"""One non-blocking connection that carries length-prefixed frames.

Any method but the constructor, `write` and `close` may raise Broken; then close the channel.
"""

import socket
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol

from storage_local.records.header import Bytes

from .address import Address
from .connector import Connector
from .poller import Poller, Readiness

_PREFIX = 4
_READ_SIZE = 1 << 16
_MOST_PIECES = 1024  # IOV_MAX


class Broken(Exception):
    """A connection cannot go on. The text completes a sentence that starts with the server."""

    def __init__(self, what: str, *, retriable: bool = True, foreign: bool = False) -> None:
        super().__init__(what)
        self.retriable = retriable
        #: The peer does not seem to speak our protocol.
        self.foreign = foreign


class Cipher(Protocol):
    """TLS without the socket."""

    established: bool

    def decrypt(self, data: bytes) -> bytes: ...
    def encrypt(self, data: bytes) -> None: ...
    def output(self) -> bytes: ...


class Channel:
    """Starts to connect at the first `flush`. Its owner keeps the timeouts."""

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
        self._incoming = bytearray()
        self._is_held_back = False

    @property
    def drained(self) -> bool:
        """The kernel has all that was written."""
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
        has_made_room = self._is_held_back and self._ready.writable
        if self._cipher:
            self._encrypt(self._cipher)
        try:
            while self._outgoing and self._ready.writable:
                self._send()
        except BlockingIOError:
            self._ready.writable = False
        except OSError as error:
            if not self._cipher:
                raise _dropped(error) from error
            # A TLS alert may wait to be read, and say why. The socket's end wakes the poller.
            self._ready.writable = False
        self._is_held_back = bool(self._outgoing)
        return has_made_room

    def read(self) -> Iterator[bytearray]:
        """The frames that have arrived, without their prefixes. Exhaust it after every wait."""
        while self.connected and self._ready.readable:
            self._incoming += self._receive()
            while (frame := self._next_frame()) is not None:
                if not self._answered:
                    self._answered = True
                    self._connector.note_answer()
                yield frame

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
            self._incoming += cipher.decrypt(b"")
        if cipher.established and self._plain:
            cipher.encrypt(b"".join(self._plain))
            self._plain.clear()
        if data := cipher.output():
            self._outgoing.append(data)

    def _send(self) -> None:
        assert self._socket
        outgoing = self._outgoing
        pieces = list(islice(outgoing, _MOST_PIECES))
        sent = self._socket.sendmsg(pieces, (), socket.MSG_NOSIGNAL)
        for piece in pieces:
            if sent < len(piece):
                outgoing[0] = memoryview(piece)[sent:]
                self._ready.writable = False
                return
            sent -= len(outgoing.popleft())

    def _receive(self) -> bytes:
        assert self._socket
        try:
            data = self._socket.recv(_READ_SIZE)
        except BlockingIOError:
            self._ready.readable = False
            return b""
        except OSError as error:
            raise _dropped(error) from error
        if not data:
            raise Broken(f"closed the connection{self._interrupted()}")
        if len(data) < _READ_SIZE and not self._ready.ended:
            self._ready.readable = False
        return self._cipher.decrypt(data) if self._cipher else data

    def _interrupted(self) -> str:
        if self._cipher and not self._cipher.established:
            return " during the TLS handshake"
        return " in the middle of a reply, which is cut short" if self._incoming else ""

    def _next_frame(self) -> bytearray | None:
        incoming = self._incoming
        if len(incoming) < _PREFIX:
            return None
        size = int.from_bytes(incoming[:_PREFIX])
        if size > self.largest_frame:
            raise Broken(self._describe_oversize(size), foreign=True)
        if len(incoming) < _PREFIX + size:
            return None
        frame = incoming[_PREFIX : _PREFIX + size]
        del incoming[: _PREFIX + size]
        return frame

    def _describe_oversize(self, size: int) -> str:
        start = bytes(self._incoming[:_PREFIX])
        if start[:2] in (b"\x15\x03", b"\x16\x03"):
            return "answered in TLS, which is not turned on here"
        if start.isascii() and start.decode().isprintable():
            return f"answered in another protocol, starting {bytes(self._incoming[:24])!r}"
        return f"announced an oversize reply of {size} bytes; the limit is {self.largest_frame}"


def _dropped(error: OSError) -> Broken:
    return Broken(f"dropped the connection: {error.strerror}")
