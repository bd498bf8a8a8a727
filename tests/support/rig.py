"""The accumulator's parts with no thread and no clock. Times are in seconds."""

from sdk.accumulator.accumulator import Accumulator
from sdk.accumulator.awaiting_route import AwaitingRoute
from sdk.accumulator.batch import prepare_record
from sdk.accumulator.dispatcher import Dispatcher
from sdk.accumulator.events import Delivered, Failed, Limits, Routed
from sdk.accumulator.expiry import Expiry
from sdk.config.build import build_config
from sdk.record import Ack, Queue
from sdk.routing.table import RouteTable
from sdk.runtime.budget import Budget
from sdk.runtime.completion import ProducerState
from sdk.runtime.primitives import Mutex
from storage_local.records.builder import encode_headers
from storage_local.records.decoder import decode_batch


class Rig:
    def __init__(self, partitions=1, window=5, buffers=None, grows=False, local=False, **options):
        config = build_config(options)
        limits = Limits(
            in_flight_per_queue=window, gains_from_large_batches=grows, routes_are_local=local
        )
        state = ProducerState(Mutex(), Budget(config.buffer_memory))
        self.accumulator = Accumulator(config, limits, state, buffers, seed=1)
        self.dispatcher = Dispatcher(self.accumulator, config)
        self.awaiting_route = AwaitingRoute(self.accumulator)
        routes = RouteTable(self.dispatcher.retries.backoff)
        self.expiry = Expiry(
            self.accumulator,
            self.dispatcher.retries,
            self.awaiting_route,
            routes,
            config.delivery_timeout,
        )
        self.budget = self.accumulator.budget
        self.topic = self.accumulator.add_topic("t")
        self.logs = {}
        if partitions:
            self.route(partitions)

    def route(self, partitions, down=(), now=0, generation=0):
        queues = [Queue(n, "broker", n not in down) for n in range(partitions)]
        self.accumulator.set_route(self.topic, Routed("t", queues, generation))
        self.awaiting_route.place(self.topic, now)

    def send(self, value=b"x", now=0, partition=-1, key=None, waiter=None):
        record = prepare_record("t", value, key, encode_headers([]), 0)
        record.partition = partition
        admit = self.accumulator.admit if self.topic.routed else self.awaiting_route.add
        return admit(self.topic, record, now, waiter)

    def drain(self, now):
        self.expiry.expire(now)
        return [batch for shipment in self.dispatcher.drain(now) for batch in shipment.batches]

    def deliver(self, batches, now=0):
        for batch in batches:
            log = self.logs.setdefault(batch.queue.id, [])
            ack = Ack(len(log))
            log += values(batch)
            self.dispatcher.delivered(Delivered([batch], ack), now)

    def fail(self, batches, now=0, retriable=True, may_be_written=False):
        for batch in batches:
            self.dispatcher.retries.failed(
                Failed([batch], "no luck", retriable, may_be_written), now
            )

    def metrics(self):
        return self.accumulator.metrics.report(self.budget)

    @property
    def held(self):
        return self.budget.limit - self.budget.available


def values(batch):
    return [record.value for record in decode_batch(batch.seal())]
