"""The RocketMQ transport. It connects the engine to the name servers and the brokers."""

import time
from collections.abc import Sequence
from math import inf

from ...accumulator.events import Event, Limits, Shipment
from ...config.producer import Config
from ...errors import InvalidValueError
from ...record import Delay, Half, Message, Receipt
from ..base import Probe, Transport
from . import rules
from .client import Client
from .moving import MovedSend
from .receipt import HalfReceipt
from .sending import BatchSender
from .settings import settings_from
from .transactions import EndQueue, EndSender, TransactionChecker

_LONGEST_WAIT_AT_CLOSE = 2.0


class RocketMQTransport(Transport):
    def __init__(self, addresses: Sequence[tuple[str, int]], config: Config) -> None:
        self._settings = settings = settings_from(config)
        self.limits = Limits(
            # A broker hands one connection's requests to several threads, which may reorder them.
            in_flight_per_queue=1,
            unpinned_in_flight_per_queue=512,
            queues_belong_to_brokers=True,
            takes_compressed_batches=False,
            # A one-way batch above the broker's maxMessageSize would be lost with no error.
            gains_from_large_batches=not settings.one_way,
            keeps_choices=True,
            checks_messages=True,
            unchecked_value_bytes=rules.MAX_BODY_SIZE,
        )
        self._by_level = config.rocketmq.use_delay_levels
        self._client = client = Client(addresses, settings)
        self._poller = poller = client.poller
        self._batch_sender = BatchSender(settings, client, MovedSend)
        self._end_queue = EndQueue(settings.group, poller.wake)
        self._end_sender = EndSender()
        self._checker = None
        if check := config.check_transaction:
            self._checker = TransactionChecker(
                check,
                settings.group,
                client.name_servers,
                self._end_sender,
                client.connection_to,
                poller.wake,
            )
            client.on_request = self._checker.on_request

    def request_route(self, topic: str) -> None:
        self._client.name_servers.request_route(topic)

    def submit(self, shipments: Sequence[Shipment]) -> None:
        self._batch_sender.submit(shipments)

    def poll(self, timeout: float | None) -> Sequence[Event]:
        now = time.monotonic()
        deadline = inf if timeout is None else now + timeout
        if self._checker:
            self._checker.step(now)
            deadline = min(deadline, self._checker.next_heartbeat)
        while self._end_queue.unsent:
            end = self._end_queue.unsent.popleft()
            self._end_sender.send(end, self._client.connection_to(end.broker))
        return self._client.poll(now, deadline)

    def probe(self, probe: Probe) -> None:
        self._client.probe(probe)

    def metrics(self) -> dict[str, float]:
        return self._client.connection_metrics()

    def serve_event_loop(self) -> None:
        self._poller.sends_keep_gil = False

    def wake(self) -> None:
        self._poller.wake()

    def close(self) -> None:
        self._end_queue.close()
        if self._checker:
            self._checker.close()
        try:
            # A TLS session ticket that reaches a closed socket resets it, and unread records go.
            if self._settings.one_way and self._settings.start_tls:
                self._client.wait_until_read(_LONGEST_WAIT_AT_CLOSE)
        finally:
            self._client.close()

    def abandon(self) -> None:
        self._end_queue.abandon()
        self._client.close()

    def check_topic(self, topic: str) -> None:
        rules.check_topic(topic)

    def check_message(self, message: Message) -> None:
        rules.check_message(message)

    def defer(self, message: Message, until: Delay | Half) -> Message:
        if isinstance(until, Delay):
            return rules.with_delay(message, until.delay_ms, by_level=self._by_level)
        return rules.as_half_message(message, until.transaction_id, self._settings.group)

    def settle(self, half: Half, receipt: Receipt, commit: bool) -> None:
        if not isinstance(receipt, HalfReceipt):
            raise InvalidValueError("this is not the receipt of a half message")
        self._end_queue.settle(receipt, commit)
