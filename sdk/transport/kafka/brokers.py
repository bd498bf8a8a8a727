"""The connections to one cluster's brokers, and the requests that any of them can answer."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

from storage_local.records.header import Bytes

from ..base import connection_metrics
from ..net.address import Address
from ..net.channel import Broken
from ..net.poller import Poller
from .connection import Connection
from .failure import Failure, quoted
from .protocol import Api
from .settings import Settings
from .wire import Reader

_ASK_NEXT_AFTER = 0.5


class Brokers:
    def __init__(
        self,
        settings: Settings,
        on_failure: Callable[[Connection, Failure | None, float], None],
        on_new_cluster: Callable[[], None],
    ) -> None:
        self.poller = Poller()
        #: The id that every open connection has confirmed. None until the first has opened.
        self.cluster_id: str | None = None
        #: The brokers as the cluster lists them.
        self.members: Collection[Address] = ()
        #: Why a connection last failed, unless one has opened since.
        self.last_error: str | None = None
        self._settings = settings
        self._on_failure = on_failure
        self._on_new_cluster = on_new_cluster
        self.connections: dict[Address, Connection] = {}
        self._asked_at: dict[Address, float] = {}
        self._ever_opened = 0

    def metrics(self) -> dict[str, float]:
        """Count the connections that have logged in. Any thread."""
        open_now = sum(connection.is_open for connection in list(self.connections.values()))
        return connection_metrics(open_now, self._ever_opened)

    def connection(self, address: Address) -> Connection:
        if address not in self.connections:
            self.connections[address] = Connection(
                address, self._settings, self.poller, self._opened, self._failed
            )
        return self.connections[address]

    def is_reachable(self, address: Address) -> bool:
        is_known = address in self.members or address in self._settings.bootstrap
        return is_known and not self.connection(address).failures

    def choose(self, excluded: Collection[Address], rotate: bool) -> Connection | None:
        """Pick the broker to ask next: the healthiest, or with `rotate` the least recently asked.

        The bootstrap addresses count too, in case the whole cluster has moved behind them.
        """

        def rank(connection: Connection) -> tuple[float, ...]:
            asked_at = self._asked_at.get(connection.address, 0) if rotate else 0
            return asked_at, connection.failures, not connection.is_open, connection.load

        addresses = (*self.members, *self._settings.bootstrap)
        candidates = (self.connection(each) for each in addresses if each not in excluded)
        if chosen := min(candidates, key=rank, default=None):
            self._asked_at[chosen.address] = time.monotonic()
        return chosen

    def close(self) -> None:
        self.poller.close()  # first, so that a forked child unregisters nothing of its parent's
        for connection in self.connections.values():
            connection.close()

    def _opened(self, connection: Connection, cluster_id: str) -> None:
        self._confirm_cluster(connection, cluster_id)
        self._ever_opened += 1
        self.last_error = None

    def _failed(self, connection: Connection, failure: Failure | None, now: float) -> None:
        if failure is not None:
            self.last_error = failure.reason
        self._on_failure(connection, failure, now)

    def _confirm_cluster(self, connection: Connection, cluster_id: str) -> None:
        """Follow a new cluster only to an address that the user named, once the old one is gone."""
        if cluster_id == self.cluster_id:
            return
        if self.cluster_id is not None and (
            connection.address not in self._settings.bootstrap
            or any(other.is_open for other in self.connections.values())
        ):
            raise Broken(
                f"belongs to the cluster {quoted(cluster_id)}, not to {quoted(self.cluster_id)}"
            )
        self.cluster_id, self.members = cluster_id, ()
        self._on_new_cluster()


class AnyBrokerRequest(ABC):
    """A request that any broker can answer.

    It goes to the healthiest broker, and also to the next if that one fails or is slow. So a
    stalled broker delays it only briefly.
    """

    api: Api
    #: Whether a slow broker is waited for even after another has failed.
    is_patient = False

    def __init__(self, brokers: Brokers, rotate: bool = False) -> None:
        """With `rotate`, it starts at the broker that has gone longest without being asked."""
        self.done = False
        self._rotate = rotate
        self._brokers = brokers
        self._asked: set[Address] = set()
        self._unanswered = 0
        self._failure: Failure | None = None
        self._ask_next_at = 0.0

    @abstractmethod
    def body(self, version: int) -> Sequence[Bytes]: ...

    @abstractmethod
    def on_reply(self, reply: Reader, version: int, broker: Address, now: float) -> None:
        """Handle a reply. There may be several, and one may come after `give_up`."""

    @abstractmethod
    def give_up(self, failure: Failure, now: float) -> None: ...

    def advance(self, now: float) -> float:
        """Ask the next broker if it is time to, and return when to call again."""
        while not self.done and now >= self._ask_next_at:
            if connection := self._brokers.choose(self._asked, self._rotate):
                self._asked.add(connection.address)
                self._unanswered += 1
                self._ask_next_at = now + _ASK_NEXT_AFTER
                connection.send(_Attempt(self, connection.address), now)
            elif self._failure and (
                not self._unanswered or (self._failure.retriable and not self.is_patient)
            ):
                self.done = True
                self.give_up(self._failure, now)
            else:  # a refusal is not final while another broker may yet answer
                self._ask_next_at = math.inf
        return math.inf if self.done else self._ask_next_at

    def failed(self, failure: Failure, now: float) -> None:
        self._unanswered -= 1
        if self._failure is None or self._failure.retriable:  # a refusal says more than silence
            self._failure = failure
        self._ask_next_at = now


class _Attempt:
    """An AnyBrokerRequest as it is sent to one broker."""

    expects_reply = True

    def __init__(self, request: AnyBrokerRequest, broker: Address) -> None:
        self.api = request.api
        self._request = request
        self._broker = broker

    def body(self, version: int) -> Sequence[Bytes]:
        return self._request.body(version)

    def answered(self, reply: Reader | None, version: int, now: float) -> None:
        assert reply
        self._request.on_reply(reply, version, self._broker, now)
        self._request.done = True

    def failed(self, failure: Failure, now: float) -> None:
        self._request.failed(failure, now)
