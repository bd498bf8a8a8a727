"""Every broker's connection, and the one place that waits."""

import math
import time
from collections.abc import Callable, Collection

from ..network.address import Address
from ..network.poller import Poller
from .connection import Connection
from .failure import Failure
from .settings import Settings


class Brokers:
    def __init__(
        self, settings: Settings, on_failure: Callable[[Connection, Failure | None, float], None]
    ) -> None:
        self.poller = Poller()
        self._settings = settings
        self._on_failure = on_failure
        self._connections: dict[Address, Connection] = {}
        self._members: Collection[Address] = settings.bootstrap

    def connection(self, address: Address) -> Connection:
        if address not in self._connections:
            connection = Connection(address, self._settings, self.poller, self._on_failure)
            self._connections[address] = connection
        return self._connections[address]

    def learn(self, members: Collection[Address]) -> None:
        """The bootstrap addresses stay, in case the whole cluster moves behind them."""
        self._members = dict.fromkeys([*members, *self._settings.bootstrap])

    def most_promising(self, excluded: Collection[Address]) -> Connection | None:
        candidates = (self.connection(each) for each in self._members if each not in excluded)
        return min(candidates, key=lambda c: (c.failures, not c.is_open, c.load), default=None)

    def flush(self, now: float) -> float:
        """Returns when to call again."""
        return min([each.flush(now) for each in list(self._connections.values())], default=math.inf)

    def wait_and_read(self, timeout: float) -> None:
        self.poller.wait(timeout)
        now = time.monotonic()
        for connection in list(self._connections.values()):
            connection.read(now)

    def close(self) -> None:
        self.poller.close()  # first, so that a forked child unregisters nothing of its parent's
        for connection in self._connections.values():
            connection.close()
