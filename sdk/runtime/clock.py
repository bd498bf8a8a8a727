"""The producer's two clocks. Tests replace them by subclassing. The compiled twin is clock.pyx.

`Clock.now` leaves out pauses of the process. It runs only to the end of a short lease, which
heartbeat.py keeps renewing. So whichever thread runs first after a pause finds that no time passed.
"""

import time
from collections.abc import Callable
from math import inf


class _Lease:
    def __init__(self, paused: float, ends: float, seconds: float, wake: Callable[[], None] | None):
        self.paused = paused
        self.ends = ends
        self.seconds = seconds
        self.wake = wake


_lease = _Lease(0.0, inf, inf, None)


class Clock:
    def now(self) -> float:
        """Seconds in which the process could run, for deadlines. Not `time.monotonic()`."""
        lease, now = _read()
        return min(now, lease.ends) - lease.paused

    def wall_ms(self) -> int:
        """Milliseconds since the epoch, for records' timestamps."""
        return time.time_ns() // 1_000_000


def paused_seconds() -> float:
    """The time that `Clock.now` has left out so far."""
    lease, now = _read()
    return lease.paused + max(now - lease.ends, 0.0)


def renew(seconds: float, wake: Callable[[], None] | None = None) -> None:
    """Let the clock run for `seconds`. With `wake`, from its next reading, which calls `wake`."""
    global _lease
    now = time.monotonic()
    paused = _lease.paused + max(now - _lease.ends, 0.0)
    _lease = _Lease(paused, now + seconds if wake is None else inf, seconds, wake)


def _read() -> tuple[_Lease, float]:
    lease, now = _lease, time.monotonic()
    while lease is not _lease:  # renewed in between
        lease, now = _lease, time.monotonic()
    if (wake := lease.wake) is not None:
        lease.ends, lease.wake = now + lease.seconds, None
        wake()
    return lease, now
