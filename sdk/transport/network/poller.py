"""The one place where a socket transport waits.

Everything is edge-triggered, so a socket is registered once and a wake-up is never read back.
"""

import os
import select
import socket

_EDGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP | select.EPOLLET
_ENDED = select.EPOLLRDHUP | select.EPOLLHUP | select.EPOLLERR
_LONGEST_WAIT = 3600.0  # epoll refuses a timeout of many days


class Readiness:
    """What a socket can do. The poller sets these; the owner clears them on running dry."""

    __slots__ = ("ended", "readable", "writable")

    def __init__(self) -> None:
        self.readable = self.writable = self.ended = False


class _Bell:
    """Closed by its last reference, so that a late `wake` never writes to a reused descriptor."""

    descriptor = -1

    def __init__(self) -> None:
        self._close = os.close  # the module may be gone when the interpreter collects this
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            self._close(self.descriptor)


class Poller:
    def __init__(self) -> None:
        bell = _Bell()
        self._bell: _Bell | None = bell
        self._epoll = select.epoll()
        self._epoll.register(bell.descriptor, select.EPOLLIN | select.EPOLLET)
        self._watched: dict[int, Readiness] = {}

    def watch(self, sock: socket.socket) -> Readiness:
        self._epoll.register(sock, _EDGES)
        readiness = self._watched[sock.fileno()] = Readiness()
        return readiness

    def forget(self, sock: socket.socket) -> None:
        """Call before closing a socket: a forked child's copy would keep it registered."""
        if self._watched.pop(sock.fileno(), None):
            self._epoll.unregister(sock)

    def wait(self, timeout: float | None) -> None:
        """Until a socket changes, `wake` is called or `timeout` seconds have passed."""
        timeout = _LONGEST_WAIT if timeout is None else min(max(timeout, 0), _LONGEST_WAIT)
        for descriptor, events in self._epoll.poll(timeout, 64):
            if readiness := self._watched.get(descriptor):
                readiness.ended |= bool(events & _ENDED)
                readiness.readable |= bool(events & (select.EPOLLIN | _ENDED))
                readiness.writable |= bool(events & (select.EPOLLOUT | _ENDED))

    def wake(self) -> None:
        """End the current or the next `wait`. Any thread; harmless after `close`."""
        if bell := self._bell:
            os.eventfd_write(bell.descriptor, 1)

    def close(self) -> None:
        """In a forked child, close this before any channel: the parent shares its registrations."""
        self._bell = None
        self._watched.clear()
        self._epoll.close()
