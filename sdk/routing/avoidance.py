"""RocketMQ's latency fault avoidance: the slower a broker answered, the longer it is left alone.

No clock and no I/O: `now` is an argument, in seconds. A fast answer never shortens a penalty.
"""

from math import inf

# (latency at or above which, time avoided), in seconds, worst first. RocketMQ 5's table.
_PENALTIES = ((15.0, 30.0), (5.0, 10.0), (3.0, 6.0), (1.8, 5.0), (0.55, 2.0))
_FAILURE_LATENCY = 10.0


class BrokerAvoidance:
    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def observe(self, broker: str, latency_seconds: float, now: float) -> None:
        for threshold, penalty in _PENALTIES:
            if latency_seconds >= threshold:
                self._until[broker] = max(self.avoided_until(broker), now + penalty)
                return

    def observe_failure(self, broker: str, now: float) -> None:
        self.observe(broker, _FAILURE_LATENCY, now)

    def avoided_until(self, broker: str) -> float:
        return self._until.get(broker, -inf)
