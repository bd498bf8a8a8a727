"""The part of the local transport that runs at every turn, and so is compiled.

The sender stores all the batches that it drains in one append.
"""

from abc import abstractmethod
from collections.abc import Sequence
from time import monotonic
from typing import Any

from storage_local import StoreError
from storage_local.journal.writer import Journal
from storage_local.log.core import Log
from storage_local.messaging.delay_topics import level_of
from storage_local.messaging.scheduler import Scheduler
from storage_local.records.header import read_header, set_mark

from ..accumulator.batch import ProducerBatch
from ..accumulator.events import Delivered, Event, Failed, Shipment
from ..runtime.primitives import Waker
from .base import Transport
from .deferred import delayed_ack

_SECONDS_BETWEEN_HOUSEKEEPING = 30.0


class AppendingTransport(Transport):
    def __init__(self, log: Log, scheduler: Scheduler) -> None:
        self._log = log
        self._files = log.site.fs
        self._scheduler = scheduler
        self._events: list[Event] = []
        self._waker = Waker()
        #: The %DELAY% topics that `defer` has named. Users may not send to any other.
        self._delay_topics: set[str] = set()
        self._next_housekeeping = monotonic() + scheduler.recover()

    def submit(self, shipments: Sequence[Shipment]) -> None:
        scheduler, events, journal = self._scheduler, self._events, self.journal
        if scheduler.recovery_error is not None and (error := scheduler.blocking_error()):
            for shipment in shipments:
                events.append(_failed(shipment.batches, error))
            return
        self._files.keeps_gil = self._waker.was_delayed()
        entries = []
        for shipment in shipments:  # by index, because unpacking a NamedTuple makes an iterator
            entries.append((shipment[0], shipment[1].id, _seal(shipment[2], journal)))
        if journal is not None:
            journal.sync_disowned()
        results = self._log.append_many(entries)
        for number in range(len(results)):
            shipment, result = shipments[number], results[number]
            topic, batches = shipment[0], shipment[2]
            if not isinstance(result, int):
                events.append(_failed(batches, result))
            elif topic in self._delay_topics:
                sealed = entries[number][2]
                scheduler.release_at(read_header(sealed[0]).base_timestamp + level_of(topic))
                events.append(Delivered(batches, delayed_ack(result, sealed)))
            else:
                events.append(Delivered(batches, result))

    def poll(self, timeout: float | None) -> Sequence[Event]:
        longest = self._next_housekeeping - monotonic()
        if longest <= 0:
            self._next_housekeeping = monotonic() + _SECONDS_BETWEEN_HOUSEKEEPING
            self._keep_house()
        elif not self._events:
            self._files.keep_log_open(self._waker.spin())
            self._waker.wait(longest if timeout is None else min(timeout, longest))
        events, self._events = self._events, []
        return events

    def wake(self) -> None:
        self._waker.wake()

    @abstractmethod
    def _keep_house(self) -> None: ...


def _seal(batches: Sequence[ProducerBatch], journal: Journal | None) -> list[Any]:
    sealed = []
    for batch in batches:
        if journal is None:
            data, mark = batch.seal(), batch.slot.mark
        else:
            slot: Any = batch.slot
            producer_id, epoch, sequence = slot.stamp()
            data, mark = batch.seal(producer_id, epoch, sequence), slot.mark
        if mark:
            set_mark(data, mark)
        sealed.append(data)
    return sealed


def _failed(batches: Sequence[ProducerBatch], error: StoreError) -> Failed:
    return Failed(batches, str(error), error.retriable, error.may_be_written, error)
