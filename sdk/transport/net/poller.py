"""Waits for all of a transport's sockets at once."""

import socket
import time
from heapq import heappop, heappush

from ...runtime.primitives import Mutex
from .address import Address, Endpoint
from .selector import ENDED, READABLE, WRITABLE, Selector

try:
    import cython
except ImportError:
    from storage_local.io import uncompiled as cython

_IN, _OUT, _ENDED = READABLE, WRITABLE, ENDED  # as C integers, when this is compiled
_LONGEST_WAIT = 3600.0  # the kernel refuses a timeout of many days


class Readiness:
    """What a socket can do now. The poller sets the flags, and the socket's owner clears them."""

    __slots__ = ("asked", "ended", "readable", "writable")

    def __init__(self) -> None:
        self.readable = self.writable = self.ended = False
        #: The events that the poller last waited for, where the kernel must be told each time.
        self.asked = 0

    def missing(self) -> int:
        """The events that would set a flag."""
        return (0 if self.readable else _IN) | (0 if self.writable else _OUT)


class Poller:
    """The one place where a socket transport waits.

    A socket ends a wait only when it can do more than its flags say.

    While the sender sleeps in `wait`, another thread may borrow the sockets. If the borrower waits
    too, Linux wakes only the thread that began to wait last. So a reply goes straight to the
    thread that wants it. Other systems would wake both, so there the sender alone waits.
    """

    def __init__(self) -> None:
        selector = Selector()
        self._selector: Selector | None = selector
        self._has_edges = selector.reports_edges
        self._watched: dict[int, Readiness] = {}
        self._timers: list[float] = []
        #: For each name, the addresses that were dialled and have not answered, the latest last.
        self.unanswered: dict[Address, list[Endpoint]] = {}
        #: Set to False beside an event loop, which a large send would stall.
        self.sends_keep_gil = True
        self._borrower = Mutex()
        self._is_asleep = False

    def watch(self, sock: socket.socket) -> Readiness:
        self._open_selector().register(sock.fileno())
        readiness = self._watched[sock.fileno()] = Readiness()
        return readiness

    def forget(self, sock: socket.socket) -> None:
        """Unregister a socket before closing it, or a forked child's copy keeps it registered."""
        if self._watched.pop(sock.fileno(), None):
            self._open_selector().unregister(sock.fileno())

    def wait(self, timeout: float | None) -> None:
        """Sleep until a socket changes, `wake` is called, a timer is due or `timeout` passes.

        If the process is stopped meanwhile, this may return without checking the sockets. So read
        first, and then judge a server's silence by the time before the wait.
        """
        if timeout is None or timeout > _LONGEST_WAIT:
            timeout = _LONGEST_WAIT
        if self._timers:
            timeout = min(timeout, self._time_to_next_timer())
        wanted = None if self._has_edges else self._ask()
        selector, is_asleep = self._open_selector(), timeout > 0
        with cython.critical_section(self):  # so that a borrower sees all that we have written
            self._is_asleep = is_asleep
        try:
            changes = selector.wait(max(timeout, 0), wanted)
        finally:
            self._is_asleep = False
            if not self._borrower.try_acquire():
                self.wake()  # it may be waiting for an edge that we have just taken
                self._borrower.acquire()
            self._borrower.release()
        self._apply_events(changes)  # only now, or a borrower could clear a flag that we have set

    def _open_selector(self) -> Selector:
        selector = self._selector
        if selector is None:
            raise ValueError("the poller is closed")
        return selector

    def _ask(self) -> list[tuple[int, int]]:
        wanted = []
        for descriptor, readiness in self._watched.items():
            readiness.asked = readiness.missing()
            if readiness.asked:
                wanted.append((descriptor, readiness.asked))
        return wanted

    def borrow(self) -> bool:
        """Take the sockets, if the sender is in `wait`. It stays there until `give_back`."""
        if not self._borrower.try_acquire():
            return False
        with cython.critical_section(self):
            is_asleep = self._is_asleep
        if not is_asleep:
            self._borrower.release()
        return is_asleep

    def give_back(self) -> None:
        try:
            if not self._has_edges:
                for readiness in self._watched.values():
                    if readiness.missing() & ~readiness.asked:  # as when we have filled a socket
                        self.wake()
        finally:
            self._borrower.release()

    def recall(self) -> None:
        """Wake the sender for work that a borrower cannot do. Nobody borrows until it is done."""
        self._is_asleep = False
        self.wake()

    def wait_as_borrower(self, seconds: float) -> bool:
        """Wait, and return whether a socket changed. A call of `wake` recalls the sender."""
        if not self._has_edges:
            return False
        changes = self._open_selector().wait(seconds, None)
        if self._apply_events(changes):
            self.recall()
        return bool(changes) and self._is_asleep

    def _apply_events(self, changes: list[tuple[int, int]]) -> bool:
        """Set the sockets' readiness, and return whether `wake` was called."""
        was_woken = False
        for descriptor, events in changes:
            readiness = self._watched.get(descriptor)
            if readiness is None:
                was_woken = True
            else:
                readiness.ended |= bool(events & _ENDED)
                readiness.readable |= bool(events & (_IN | _ENDED))
                readiness.writable |= bool(events & (_OUT | _ENDED))
        return was_woken

    def wake_at(self, when: float) -> None:
        """Make `wait` end at this `time.monotonic` time. Only the waiting thread may call it."""
        heappush(self._timers, when)

    def _time_to_next_timer(self) -> float:
        left = self._timers[0] - time.monotonic()
        if left <= 0:
            heappop(self._timers)
        return left

    def wake(self) -> None:
        """End the current or the next `wait`. Any thread; harmless after `close`."""
        with cython.critical_section(self):
            selector = self._selector
        if selector is not None:
            selector.wake()

    def close(self) -> None:
        """Stop polling. A forked child shares the registrations, so it closes this first."""
        with cython.critical_section(self):
            selector, self._selector = self._selector, None
        self._watched.clear()
        if selector is not None:
            selector.close()
