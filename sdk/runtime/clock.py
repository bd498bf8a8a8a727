"""The producer's two clocks. Tests replace them by subclassing. The compiled twin is clock.pyx."""

import time


class Clock:
    def now(self) -> float:
        """Monotonic seconds, for deadlines."""
        return time.monotonic()

    def wall_ms(self) -> int:
        """Milliseconds since the epoch, for records' timestamps."""
        return time.time_ns() // 1_000_000
