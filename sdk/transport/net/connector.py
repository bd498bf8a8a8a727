"""Connects a socket without blocking."""

import errno
import os
import socket
import sys
import time

from storage_local.io import threads

from .address import Address, Endpoint, Lookup
from .poller import Poller, Readiness

_SO_NOSIGPIPE = 0x1022  # macOS's, which `socket` has no name for
_ATTEMPT_DELAY = 0.25


class Connector:
    """Connects, without blocking, to whichever of a name's addresses accepts first.

    As in RFC 8305, a slow attempt keeps running while the next address is tried. An address may
    also accept and then stay silent. So later connections try a dialled address last, until it has
    answered.
    """

    def __init__(self, poller: Poller, address: Address) -> None:
        self._poller = poller
        self._lookup = Lookup(address, poller.wake)
        self._unanswered = poller.unanswered.setdefault(address, [])
        self._untried: list[Endpoint] | None = None
        self._attempts: dict[Endpoint, tuple[socket.socket, Readiness]] = {}
        self._next_attempt_at = 0.0
        self._winner: Endpoint | None = None

    @property
    def lookup_error(self) -> Exception | None:
        return self._lookup.error

    def advance(self) -> tuple[socket.socket, Readiness] | None:
        """Go on connecting, and hand over the socket once there is one.

        Raises the last OSError when every address has failed.
        """
        if self._untried is None:
            if not (found := self._lookup.found):
                return None
            self._unanswered[:] = [each for each in self._unanswered if each in found]
            self._untried = [each for each in found if each not in self._unanswered]
            self._untried += self._unanswered
        while True:
            try:
                if connected := self._take_connected():
                    return connected
                if not self._untried or time.monotonic() < self._next_attempt_at:
                    return None
                self._dial(self._untried.pop(0))
                if self._untried:
                    self._next_attempt_at = time.monotonic() + _ATTEMPT_DELAY
                    self._poller.wake_at(self._next_attempt_at)
            except OSError:
                if not self._untried and not self._attempts:
                    raise
                self._next_attempt_at = 0.0

    def mark_answered(self) -> None:
        """Record that the server has answered, so later connections may try its address first."""
        if self._winner in self._unanswered:
            self._unanswered.remove(self._winner)

    def close(self) -> None:
        """Give up the attempts that are still running."""
        for endpoint in list(self._attempts):
            self._abandon(endpoint)

    def _dial(self, endpoint: Endpoint) -> None:
        if endpoint in self._unanswered:
            self._unanswered.remove(endpoint)
        self._unanswered.append(endpoint)
        family, address = endpoint
        sock = threads.original("socket", "socket")(family, socket.SOCK_STREAM)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if sys.platform == "darwin":  # it may lack MSG_NOSIGNAL
                sock.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
            if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
                raise OSError(code, os.strerror(code))
            self._attempts[endpoint] = sock, self._poller.watch(sock)
        except OSError:
            sock.close()
            raise

    def _take_connected(self) -> tuple[socket.socket, Readiness] | None:
        for endpoint, (sock, ready) in list(self._attempts.items()):
            if ready.ended and (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                self._abandon(endpoint)
                raise OSError(code, os.strerror(code))
            if ready.writable:
                self._winner = endpoint
                del self._attempts[endpoint]
                self.close()
                return sock, ready
        return None

    def _abandon(self, endpoint: Endpoint) -> None:
        sock, _ = self._attempts.pop(endpoint)
        self._poller.forget(sock)
        sock.close()
