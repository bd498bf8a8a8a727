"""The connections to a cluster's name servers and brokers, and the loop that runs them."""

import time
from collections.abc import Callable, Iterable

from ...accumulator.events import Event
from ..base import Probe, connection_metrics
from ..net.address import Address
from ..net.channel import Broken
from ..net.poller import Poller
from .name_servers import NameServerClient
from .probing import PING, start_probe
from .remoting import Call, Command, Connection, receive_all, send_all
from .settings import Settings


class _LastPing(Call):
    is_over = False

    def on_response(self, response: Command | None) -> None:
        self.is_over = True

    def on_failure(self, error: Broken, sent: bool) -> None:
        self.is_over = True


class Client:
    """It connects on demand. Only `poller.wake` and the metrics are for other threads."""

    def __init__(self, addresses: Iterable[tuple[str, int]], settings: Settings) -> None:
        #: What has happened since `poll` last returned.
        self.events: list[Event] = []
        self.poller = Poller()
        servers = [Address(*address) for address in addresses]
        self.name_servers = NameServerClient(self.poller, servers, settings, self.events)
        #: Gets the requests that brokers send on the connections that are made from now on.
        self.on_request: Callable[[Connection, Command], None] | None = None
        self._settings = settings
        self._brokers: dict[Address, Connection] = {}

    def connection_to(self, broker: str) -> Connection:
        address, settings = self.name_servers.masters[broker], self._settings
        if address not in self._brokers:
            self._brokers[address] = Connection(
                self.poller,
                address,
                settings.signer,
                settings.start_tls,
                settings.request_timeout,
                self.on_request,
            )
        return self._brokers[address]

    def poll(
        self, now: float, deadline: float, has_events: Callable[[], object] = bool
    ) -> list[Event]:
        """Send, wait until `deadline` at most, and receive. `has_events()` can skip the wait."""
        if self.name_servers.next_step <= now:
            self.name_servers.step(now)
        send_all(self._connections(), now)
        deadline = min(deadline, self.name_servers.next_step)
        is_ready = self.events or has_events()
        receive_all(self._connections(), self.poller, now if is_ready else deadline)
        events = self.events.copy()
        self.events.clear()
        return events

    def probe(self, probe: Probe) -> None:
        start_probe(probe, self.name_servers, self.connection_to)

    def connection_metrics(self) -> dict[str, float]:
        """Count the connections to name servers and brokers. Any thread."""
        connections = self._connections()
        open_now = sum(connection.is_counted for connection in connections)
        opened = sum(connection.opened for connection in connections)
        return connection_metrics(min(open_now, opened), opened)

    def wait_until_read(self, seconds: float) -> None:
        """Wait for each broker to answer a ping, which it reads after our one-way requests."""
        pings = {each: _LastPing(PING) for each in self._brokers.values() if each.is_open()}
        for connection, ping in pings.items():
            connection.enqueue(ping)
        deadline = time.monotonic() + seconds
        while not all(ping.is_over for ping in pings.values()):
            if (now := time.monotonic()) >= deadline:
                return
            self.poll(now, deadline)

    def close(self) -> None:
        self.poller.close()  # first, or a forked child would unregister its parent's sockets
        for connection in self._connections():
            connection.close()

    def _connections(self) -> list[Connection]:
        return [*self.name_servers.connections, *self._brokers.values()]
