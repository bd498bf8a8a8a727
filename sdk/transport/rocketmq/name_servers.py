"""Fetch topics' routes and brokers' addresses from the name servers, and keep them fresh.

While no name server can be reached, we look up one topic at a time, with backoff. The other topics
wait until that probe succeeds, so an outage costs the same with any number of topics.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Generic, NamedTuple, TypeVar

from ...accumulator.events import Event, Routed, RouteFailed
from ..net.address import Address
from ..net.channel import Broken
from ..net.poller import Poller
from .remoting import Call, Command, Connection, RequestCode, ResponseCode, pack_fields
from .routes import TEMPLATE_TOPIC, RouteData, TopicRoute, parse_brokers, parse_route, send_fields
from .settings import Settings

# A name server answers from memory, so it gets much less time than a broker.
_NAME_SERVER_TIMEOUT = 3.0
# The engine asks again after each failure, so we report an outage for each topic only this often.
_REPORT_INTERVAL = 10.0
_NO_SUCH_QUEUE = 2**31 - 1

_Result = TypeVar("_Result")


class _LookupFailure(NamedTuple):
    reason: str
    #: False if every server's refusal is permanent.
    retriable: bool = True
    #: No server responded at all, so a lookup of any other topic would fail too.
    unreachable: bool = False


class _Lookup(Call, Generic[_Result]):
    """A request that goes to one name server after another, until one has the result.

    `on_result` gets None if the servers that responded do not know the topic.
    """

    def __init__(
        self,
        servers: deque[Connection],
        request: tuple[int, bytes, bytes],
        parse: Callable[[bytes], _Result],
        on_result: Callable[[_Result | None], None],
        on_failure: Callable[[_LookupFailure], None],
    ) -> None:
        super().__init__(request)
        self._servers = servers
        self._untried = deque(servers)
        self._parse = parse
        self._on_result = on_result
        self._on_failure = on_failure
        self._failures: list[_LookupFailure] = []
        self._unknown = False

    def try_next_server(self) -> None:
        if self._untried:
            self._server = self._untried.popleft()
            self._server.enqueue(self)
        elif self._unknown:
            self._on_result(None)
        else:
            reasons, retriable, unreachable = zip(*self._failures, strict=True)
            self._on_failure(_LookupFailure("; ".join(reasons), any(retriable), all(unreachable)))

    def on_response(self, response: Command | None) -> None:
        assert response
        if response.code == ResponseCode.TOPIC_NOT_EXIST:
            self._unknown = True
            self.try_next_server()
        elif response.code == ResponseCode.REQUEST_CODE_NOT_SUPPORTED:
            self._skip_server("knows no routes; is that a broker's address?", retriable=False)
        elif response.code != ResponseCode.SUCCESS:
            retriable = response.code != ResponseCode.NO_PERMISSION
            self._skip_server(f"refused to give a route: {response.explain()}", retriable=retriable)
        else:
            try:
                result = self._parse(response.body)
            except ValueError as error:
                self._skip_server(f"gave a route that cannot be read: {error}")
            else:
                self._on_result(result)

    def on_failure(self, error: Broken, sent: bool) -> None:
        self._skip_server(str(error), retriable=error.retriable, unreachable=error.retriable)

    def _skip_server(
        self, problem: str, *, retriable: bool = True, unreachable: bool = False
    ) -> None:
        reason = f"RocketMQ name server {self._server.address} {problem}"
        self._failures.append(_LookupFailure(reason, retriable, unreachable))
        self._servers.remove(self._server)
        self._servers.append(self._server)
        self.try_next_server()


class _CreateTopic(Call):
    """Makes a broker create a topic from its template, without storing a message.

    A broker creates the topic of any send before it checks the queue. So this is a send to a queue
    that cannot exist, which needs no more permission than a message does.
    """

    def __init__(self, fields: bytes, then: Callable[[], None]) -> None:
        fields += pack_fields({b"f": b"0", b"g": b"0"})  # a send needs system flags and a born time
        super().__init__((RequestCode.SEND_MESSAGE_V2, fields, b"-"))
        self.one_way = True
        self._then = then

    def on_response(self, response: Command | None) -> None:
        self._then()

    def on_failure(self, error: Broken, sent: bool) -> None:
        self._then()  # the topic's next lookup tries again


class NameServerClient:
    """Answers the engine's requests for routes, with Routed and RouteFailed events."""

    def __init__(
        self, poller: Poller, addresses: Sequence[Address], settings: Settings, events: list[Event]
    ) -> None:
        timeout = min(settings.request_timeout, _NAME_SERVER_TIMEOUT)
        self._connect = partial(
            Connection,
            poller,
            signer=settings.signer,
            start_tls=settings.start_tls,
            timeout=timeout,
        )
        self._servers = deque(map(self._connect, addresses))  # the one that failed last is last
        # These create topics. They carry no messages, so that a backlog cannot delay a route.
        self._creators: dict[Address, Connection] = {}
        self.connections = list(self._servers)
        self.topics: dict[str, TopicRoute] = {}
        #: By broker name. A broker that has gone keeps its last address.
        self.masters: dict[str, Address] = {}
        #: Rises whenever `topics` or `masters` may have changed.
        self.version = 0
        #: When `step` must run.
        self.next_step = inf
        self._settings = settings
        self._events = events
        self._next_refresh = inf
        # For each topic being looked up or waiting: how many requests of the engine are open.
        self._open_requests: dict[str, int] = {}

        self._outage: str | None = None  # why no name server can be reached
        self._waiting: deque[str] = deque()  # topics that wait for the outage to end
        self._reported: set[str] = set()  # topics for which this outage has been reported
        self._probes = 0
        self._probe: str | None = None  # the one topic that is being looked up
        self._next_probe = self._next_report = -inf

    def request_route(self, topic: str) -> None:
        self.next_step = -inf  # during an outage, a probe may be due
        self._schedule_lookup(topic)
        self._open_requests[topic] += 1
        if self._outage and topic not in self._reported:
            self._report(topic, self._outage)

    def remember(self, topic: str, queue_counts: Mapping[str, int]) -> None:
        """Before a topic's first lookup: keep these brokers' queues even if they are down now."""
        if queue_counts:
            self.topics[topic] = TopicRoute(queue_counts)

    def find_brokers(
        self, on_found: Callable[[list[str]], None], on_failure: Callable[[str, bool], None]
    ) -> None:
        """Fetch the running brokers' names. A failure gives its reason, and if it is retriable."""

        def update(masters: dict[str, Address] | None) -> None:
            self.masters.update(masters or {})
            self.version += 1
            on_found(list(masters or ()))

        def fail(failure: _LookupFailure) -> None:
            on_failure(failure.reason, failure.retriable)

        request = RequestCode.GET_BROKER_CLUSTER_INFO, b"", b""
        _Lookup(self._servers, request, parse_brokers, update, fail).try_next_server()

    def step(self, now: float) -> None:
        """Start the lookups that are due, and set `next_step`."""
        if self._next_refresh <= now:
            self._next_refresh = inf
            for topic in self.topics:
                self._schedule_lookup(topic)
        if self._next_refresh == inf and self.topics:
            self._next_refresh = now + self._settings.route_refresh
        self.next_step = self._next_refresh
        if self._waiting and self._probe is None:
            if now < self._next_probe:
                self.next_step = min(self._next_refresh, self._next_probe)
            else:
                self._start_probe(now)

    def _schedule_lookup(self, topic: str) -> None:
        if topic not in self._open_requests:
            self._open_requests[topic] = 0
            if self._outage:
                self._waiting.append(topic)
            else:
                self._look_up(topic)

    def _start_probe(self, now: float) -> None:
        assert self._outage
        if now >= self._next_report:
            self._next_report = now + _REPORT_INTERVAL
            for topic in self._waiting:
                self._report(topic, self._outage)
        self._probes += 1
        self._next_probe = now + self._settings.backoff.after(self._probes)
        self._probe = self._waiting.popleft()
        self._look_up(self._probe)

    def _report(self, topic: str, outage: str) -> None:
        """Fail the engine's open requests for a topic. The topic keeps waiting for its lookup."""
        self._reported.add(topic)
        self._events += [RouteFailed(topic, outage, retriable=True)] * self._open_requests[topic]
        self._open_requests[topic] = 0

    def _end_outage(self) -> None:
        waiting, self._waiting = self._waiting, deque()
        self._outage, self._probe, self._probes = None, None, 0
        self._reported.clear()
        for topic in waiting:
            self._look_up(topic)

    def _fail(self, topic: str, failure: _LookupFailure) -> None:
        self.next_step = -inf  # the next probe may be due
        if failure.unreachable:
            self._outage = failure.reason
            self._reported.add(topic)
            if topic == self._probe:
                self._probe = None
        elif self._outage:
            self._end_outage()
        event = RouteFailed(topic, failure.reason, failure.retriable)
        self._events += [event] * self._open_requests.pop(topic)

    def _look_up(self, topic: str) -> None:
        known = self.topics.get(topic) or TopicRoute()

        def fetch(name: str, then: Callable[[RouteData | None], None]) -> None:
            fields = pack_fields({b"topic": name.encode()})
            request = RequestCode.GET_ROUTEINFO_BY_TOPIC, fields, b""
            fail = partial(self._fail, topic)
            _Lookup(self._servers, request, parse_route, then, fail).try_next_server()

        def on_own_route(own: RouteData | None) -> None:
            if known.needs_template(own):
                fetch(TEMPLATE_TOPIC, partial(self._update_route, topic, known, own))
            else:
                self._update_route(topic, known, own, None)

        fetch(topic, on_own_route)

    def _update_route(
        self, topic: str, known: TopicRoute, own: RouteData | None, template: RouteData | None
    ) -> None:
        if self._outage:
            self._end_outage()
        for route in (template, own):
            self.masters.update(route.masters if route else {})
        known.update(own, template)
        self.version += 1
        self.next_step = -inf  # the first topic starts the refresh timer
        if known.queues:
            self.topics[topic] = known
            self._create_and_announce(topic, known)
        elif own:
            reason = f"no RocketMQ broker takes writes to the topic {topic!r}"
            self._fail(topic, _LookupFailure(reason))
        else:
            reason = (
                f"RocketMQ has no topic {topic!r}, and cannot create it: no broker is registered "
                "with the name servers, or none has autoCreateTopicEnable"
            )
            self._fail(topic, _LookupFailure(reason))

    def _create_and_announce(self, topic: str, known: TopicRoute) -> None:
        """Create a new topic on every broker in its route, and then give the engine the route.

        Otherwise the topic would exist only on the brokers that got a message. The next producer
        would then see other queues, and send the same keys to different ones.
        """
        brokers = known.brokers_to_create_on()
        pending = set(brokers)

        def done(broker: str | None) -> None:
            pending.discard(broker)
            if not pending:
                count = self._open_requests.pop(topic) or 1  # a refresh answers no request
                self._events += [Routed(topic, known.queues, known.generation)] * count

        for broker in brokers:
            address = self.masters[broker]
            if address not in self._creators:
                self._creators[address] = self._connect(address)
                self.connections.append(self._creators[address])
            fields = send_fields(self._settings.group, topic, broker, _NO_SUCH_QUEUE)
            self._creators[address].enqueue(_CreateTopic(fields, partial(done, broker)))
        if not brokers:
            done(None)
