"""One turn of the sender's loop: apply the transport's answers, expire, drain, submit, poll."""

from collections.abc import Callable, Sequence
from math import inf
from sys import getswitchinterval
from typing import TYPE_CHECKING

from ..runtime.clock import Clock
from ..runtime.waiting import Flag
from ..transport.base import Delivered, Event, Failed, Routed, RouteFailed, Shipment

if TYPE_CHECKING:
    from .engine import Engine

_LONGEST_POLL = 3600.0
_LONGEST_LEAD = 0.005
_LEAST_LATE = 0.001
_LIGHT_DRAIN = 128 << 10


class Turn:
    def __init__(self, engine: "Engine", notice: Callable[[Event], None]) -> None:
        """`notice` is told, outside the lock, of every event but a delivery."""
        self._engine = engine
        self._notice = notice
        self._gate = engine.gate
        self._dispatcher = engine.dispatcher
        self._clock = engine.clock
        self._transport = engine.transport
        self._routes = engine.routes
        self._unasked = engine.parking.unasked
        self._timeout = engine.expiry.timeout
        self._lead = 0.0
        self._longest_lead = min(getswitchinterval(), _LONGEST_LEAD)
        self._late_turns = 0  # a bit for each of the last eight
        self._on_real_time = type(engine.clock) is Clock
        #: Each is set after the next turn that finds nothing to do.
        self.wanting_quiet: list[Flag] = []

    def take(self, events: Sequence[Event]) -> Sequence[Event] | None:
        """Return the transport's next events, or None when the producer has closed."""
        gate, dispatcher = self._gate, self._dispatcher
        accumulator = gate.accumulator
        for event in events:
            if type(event) is not Delivered:
                self._notice(event)
        gate.lock.acquire()
        try:
            now = self._clock.now()
            for event in events:
                if isinstance(event, Delivered):
                    dispatcher.delivered(event, now)
                elif isinstance(event, Failed):
                    dispatcher.failed(event, now)
                elif not isinstance(event, Routed | RouteFailed):
                    dispatcher.progressed(event, now)
                elif (known := accumulator.topics.get(event.topic)) and known.parked:
                    self._routes.want(event.topic)
            if now >= accumulator.oldest + self._timeout:
                self._engine.expiry.expire(now)
            if not gate.accepting and not self._engine.wind_down():
                return None
            shipments = dispatcher.drain(now, self._lead)
            topics = self._routes_to_ask(now)
            due = min(accumulator.due, accumulator.oldest + self._timeout, self._routes.due)
            gate.sender_due, gate.sender_woken_at = due, inf
            gate.assistant.note_drain(now if shipments else due)
            wanting_quiet = len(self.wanting_quiet)
        finally:
            gate.lock.release()
        for topic in topics:
            self._transport.request_route(topic)
        is_light = _is_light(shipments)
        if shipments:
            accumulator.reporter.gil_is_scarce = is_light and self._lead > 0
            self._transport.submit(shipments)
        if not wanting_quiet:
            return self._poll(due, now if is_light else inf)
        events = self._transport.poll(0)
        if not (events or shipments or topics) and due > self._clock.now():
            for _ in range(wanting_quiet):
                self.wanting_quiet.pop(0).set()
        return events

    def _poll(self, due: float, began: float) -> Sequence[Event]:
        """`began` is when this turn did, if its work should have taken next to no time."""
        now = self._clock.now()
        lead = self._lead if due == self._gate.accumulator.due else 0.0
        timeout = min(max(due - now - lead, 0.0), _LONGEST_POLL)
        events = self._transport.poll(timeout)
        if self._on_real_time:
            wanted_at = max(now, min(now + timeout, self._gate.sender_woken_at))
            self._note_lateness(max(now - began, self._clock.now() - wanted_at))
        return events

    def _note_lateness(self, lateness: float) -> None:
        """Under busy threads every sleep ends a switch interval late, so each is cut short by it.

        One late turn may be just a pause of the machine or the garbage collector.
        """
        is_late = lateness >= max(self._longest_lead, _LEAST_LATE)
        self._late_turns = turns = (self._late_turns << 1 | is_late) & 0xFF
        self._lead = self._longest_lead if turns & (turns - 1) else 0.0

    def _routes_to_ask(self, now: float) -> Sequence[str]:
        while self._dispatcher.stale_topics:
            self._routes.want(self._dispatcher.stale_topics.pop())
        while self._unasked:
            if (topic := self._unasked.pop()).parked:
                self._routes.want(topic.name)
        return self._routes.take_due(now) if self._routes.due <= now else ()


def _is_light(shipments: list[Shipment]) -> bool:
    size = 0
    for _, _, batches in shipments:
        for batch in batches:
            size += batch.builder.size
    return size < _LIGHT_DRAIN
