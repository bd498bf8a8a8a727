"""The one place where a socket transport waits.

Everything is edge-triggered, so a socket is registered once and a wake-up is never read back.
"""

import os
import select
import socket
import time
from heapq import heappop, heappush

from .address import Address, Endpoint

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
        self._timers: list[float] = []
        #: For each name, the addresses that were dialled and have not answered, the latest last.
        self.unanswered: dict[Address, list[Endpoint]] = {}

    def watch(self, sock: socket.socket) -> Readiness:
        self._epoll.register(sock, _EDGES)
        readiness = self._watched[sock.fileno()] = Readiness()
        return readiness

    def forget(self, sock: socket.socket) -> None:
        """Call before closing a socket: a forked child's copy would keep it registered."""
        if self._watched.pop(sock.fileno(), None):
            self._epoll.unregister(sock)

    def wait(self, timeout: float | None) -> None:
        """Until a socket changes, `wake` is called, a timer is due or `timeout` seconds pass.

        If the process is stopped meanwhile, this may return without a look at the sockets. So
        judge a server's silence by the time before the wait, and only after reading.
        """
        if timeout is None or timeout > _LONGEST_WAIT:
            timeout = _LONGEST_WAIT
        if self._timers:
            timeout = min(timeout, self._time_to_next_timer())
        for descriptor, events in self._epoll.poll(max(timeout, 0), len(self._watched) + 1):
            if readiness := self._watched.get(descriptor):
                readiness.ended |= bool(events & _ENDED)
                readiness.readable |= bool(events & (select.EPOLLIN | _ENDED))
                readiness.writable |= bool(events & (select.EPOLLOUT | _ENDED))

    def wake_at(self, when: float) -> None:
        """End a `wait` at this time of `time.monotonic`. Only from the thread that waits."""
        heappush(self._timers, when)

    def _time_to_next_timer(self) -> float:
        left = self._timers[0] - time.monotonic()
        if left <= 0:
            heappop(self._timers)
        return left

    def wake(self) -> None:
        """End the current or the next `wait`. Any thread; harmless after `close`."""
        if bell := self._bell:
            os.eventfd_write(bell.descriptor, 1)

    def close(self) -> None:
        """In a forked child, close this before any channel: the parent shares its registrations."""
        self._bell = None
        self._watched.clear()
        self._epoll.close()
