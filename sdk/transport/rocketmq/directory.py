"""Asks the name servers where topics and brokers are, and keeps the answers fresh."""

from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import Generic, TypeVar

from ..base import Event, Routed, RouteFailed
from ..network.address import Address
from ..network.channel import Broken
from ..network.poller import Poller
from .connection import Call, Connection
from .remoting import Ask, Code, Command, Fields
from .routes import TEMPLATE_TOPIC, Route, TopicRoute, parse_brokers, parse_route
from .settings import Settings

# A name server answers from memory, so a slow one is given up long before a slow broker.
_NAME_SERVER_TIMEOUT = 3.0

Answer = TypeVar("Answer")


class _Question(Call, Generic[Answer]):
    """Goes from one name server to the next until one knows.

    `on_answer` gets None if those that could answer have never heard of the topic.
    """

    def __init__(
        self,
        servers: deque[Connection],
        request: tuple[int, Fields],
        parse: Callable[[bytes], Answer],
        on_answer: Callable[[Answer | None], None],
        on_failure: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._servers = servers
        self._untried = deque(servers)
        self._request = request
        self._parse = parse
        self._on_answer = on_answer
        self._on_failure = on_failure
        self._faults: list[str] = []
        self._unknown = False

    def ask_next(self) -> None:
        if self._untried:
            self._server = self._untried.popleft()
            self._server.ask(self)
        elif self._unknown:
            self._on_answer(None)
        else:
            self._on_failure("; ".join(self._faults))

    def request(self) -> tuple[int, Fields, bytes]:
        return *self._request, b""

    def answered(self, reply: Command | None) -> None:
        assert reply
        if reply.code == Code.TOPIC_NOT_EXIST:
            self._unknown = True
            self.ask_next()
        elif reply.code == Code.REQUEST_CODE_NOT_SUPPORTED:
            self._pass_over("knows no routes; is that a broker's address?")
        elif reply.code != Code.SUCCESS:
            self._pass_over(f"refused to give a route: {reply.explain()}")
        else:
            try:
                answer = self._parse(reply.body)
            except ValueError as error:
                self._pass_over(f"gave a route that cannot be read: {error}")
            else:
                self._on_answer(answer)

    def failed(self, error: Broken, sent: bool) -> None:
        self._pass_over(str(error))

    def _pass_over(self, fault: str) -> None:
        self._faults.append(f"RocketMQ name server {self._server.address} {fault}")
        self._servers.remove(self._server)
        self._servers.append(self._server)
        self.ask_next()


class Directory:
    def __init__(
        self, poller: Poller, addresses: Sequence[Address], settings: Settings, events: list[Event]
    ) -> None:
        timeout = min(settings.request_timeout, _NAME_SERVER_TIMEOUT)
        #: The one that failed last stands last.
        self.servers = deque(
            Connection(poller, each, settings.signer, timeout) for each in addresses
        )
        self.topics: dict[str, TopicRoute] = {}
        #: By broker name. A broker that has gone keeps its last address.
        self.masters: dict[str, Address] = {}
        self.next_refresh = inf
        self._refresh_interval = settings.route_refresh
        self._events = events
        # Topics being looked up, and how many of the engine's requests each will answer.
        self._owed: dict[str, int] = {}

    def request_route(self, topic: str) -> None:
        self._look_up(topic)
        self._owed[topic] += 1

    def find_brokers(self, then: Callable[[], None]) -> None:
        """Learn every broker's address. `then` runs whether or not that worked."""

        def learn(masters: dict[str, Address] | None) -> None:
            self.masters.update(masters or {})
            then()

        _Question(
            self.servers, (Ask.BROKERS, {}), parse_brokers, learn, lambda _: then()
        ).ask_next()

    def refresh(self, now: float) -> None:
        if self.next_refresh <= now:
            for topic in self.topics:
                self._look_up(topic)
        elif self.next_refresh != inf or not self.topics:
            return
        self.next_refresh = now + self._refresh_interval

    def _look_up(self, topic: str) -> None:
        if topic in self._owed:
            return
        self._owed[topic] = 0
        known = self.topics.get(topic) or TopicRoute()

        def ask(name: str, then: Callable[[Route | None], None]) -> None:
            request = Ask.ROUTE, {b"topic": name.encode()}
            _Question(self.servers, request, parse_route, then, fail).ask_next()

        def fail(reason: str) -> None:
            self._events += [RouteFailed(topic, reason, retriable=True)] * self._owed.pop(topic)

        def with_own(own: Route | None) -> None:
            if known.needs_template(own):
                ask(TEMPLATE_TOPIC, lambda template: finish(own, template))
            else:
                finish(own, None)

        def finish(own: Route | None, template: Route | None) -> None:
            for route in (template, own):
                self.masters.update(route.masters if route else {})
            known.update(own, template)
            if known.queues:
                self.topics[topic] = known
                self._events += [Routed(topic, known.queues)] * (self._owed.pop(topic) or 1)
            elif own:
                fail(f"no RocketMQ broker takes writes to the topic {topic!r}")
            else:
                fail(
                    f"RocketMQ has no topic {topic!r}, and no broker creates topics "
                    "(autoCreateTopicEnable)"
                )

        ask(topic, with_own)
