"""One setting's forecast. The accumulator, the dispatcher and the codec are the producer's own.

Only the sender thread is modelled. It does one thing at a time: it wakes, drains what is ready,
compresses and writes it, and reports. Records keep arriving meanwhile.
"""

import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from math import inf, log
from random import Random

from attrs import asdict, frozen

from storage_local.records.builder import encode_headers

from ..accumulator.accumulator import Accumulator
from ..accumulator.batch import ProducerBatch
from ..accumulator.dispatcher import Dispatcher
from ..accumulator.draft import new_draft
from ..accumulator.tally import FULL, LINGER
from ..config.producer import Config
from ..receipt import Ack
from ..routing.queue import Queue
from ..transport.base import Delivered, Limits, Routed
from .machine import Machine

_LIMITS = Limits(in_flight_per_queue=1 << 30, routes_are_local=True)
_NO_HEADERS = encode_headers(())
_DELIVERED = Ack(None)
_SWITCH_INTERVAL = 0.005  # how long a thread that never pauses keeps the GIL from the sender

# A run ends once it has seen enough batches, or fewer that hold enough bytes.
_ENOUGH_BATCHES = 300
_ENOUGH_BYTES = 1 << 20
_FEWEST_BATCHES = 4
_FEWEST_BURSTS = 40
_MOST_RECORDS = 60_000
# Later batches are taken to shrink as these did, or bursts of large records would take minutes.
_MOST_BYTES_COMPRESSED = 2 << 20

_QUANTILES = [-log((rank + 0.5) / _FEWEST_BURSTS) for rank in range(_FEWEST_BURSTS)]


@frozen
class Setting:
    linger_ms: int
    batch_size: int
    compression_type: str
    compression_level: int | None = None


@frozen
class Traffic:
    """`rate` records a second: evenly spaced, or `burst` at once at random moments."""

    rate: float
    burst: int | None = None

    def arrivals(self) -> Iterator[float]:
        if self.burst is None:
            return (number / self.rate for number in count())
        return self._bursts(self.burst)

    def _bursts(self, size: int) -> Iterator[float]:
        # Gaps are dealt from a shuffled deck of the exponential distribution's quantiles.
        # Independent draws would need a far longer run to average out.
        chance, now = Random(0), 0.0
        mean = statistics.fmean(_QUANTILES)
        deck = [gap / mean * size / self.rate for gap in _QUANTILES]
        while True:
            chance.shuffle(deck)
            for gap in deck:
                yield from repeat(now, size)
                now += gap


@frozen
class Forecast:
    setting: Setting
    median_ms: float
    worst_ms: float
    records_per_batch: float
    #: After compression, as `metrics()` counts it.
    bytes_per_batch: float
    batches_per_second: float
    #: The share of one core that goes into send(), compressing and writing.
    load: float
    #: The share of batches that left because they were full. The others had lingered.
    full_share: float
    #: The default buffer_memory ran out, so send() would block. The run was cut short there.
    overflows: bool

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_per_batch * self.batches_per_second


def simulate(
    lines: Sequence[bytes], traffic: Traffic, setting: Setting, machine: Machine
) -> Forecast:
    run = _Run(setting, machine)
    run.feed(lines, traffic)
    figures = run.accumulator.tally.report(run.accumulator.budget)
    records, closed = figures["record-send-total"], run.accumulator.tally.closed
    return Forecast(
        setting,
        median_ms=1000 * statistics.median(run.latencies),
        worst_ms=1000 * max(run.latencies),
        records_per_batch=figures["records-per-batch-avg"],
        bytes_per_batch=run.written_bytes / figures["batch-total"],
        batches_per_second=traffic.rate / figures["records-per-batch-avg"],
        load=(machine.send + run.busy / records) * traffic.rate,
        full_share=closed[FULL] / sum(closed.values()),
        overflows=run.overflowed,
    )


class _Run:
    def __init__(self, setting: Setting, machine: Machine) -> None:
        config = Config(**asdict(setting))
        self.accumulator = Accumulator(config, _LIMITS)
        self._dispatcher = Dispatcher(self.accumulator, config)
        self._topic = self.accumulator.add_topic("sample")
        self.accumulator.set_route(self._topic, Routed(self._topic.name, [Queue(0, "local")]))
        self._dispatcher.drain(0)
        self._machine = machine
        self._codec = setting.compression_type
        #: When each record that has not been delivered was sent, oldest first.
        self._sent: deque[float] = deque()
        self._sender_free_at = 0.0
        self._raw_bytes = self.written_bytes = 0
        self.overflowed = False
        self.latencies: list[float] = []
        self._lingered = 0
        self.busy = 0.0

    def feed(self, lines: Sequence[bytes], traffic: Traffic) -> None:
        accumulator, topic, sent = self.accumulator, self._topic, self._sent
        sending, waking = self._machine.send, self._machine.turn / 2
        fewest = min(_FEWEST_BURSTS * (traffic.burst or 0), _MOST_RECORDS)
        chance, line, next_turn, last_send_ended = Random(0), 0, inf, 0.0
        for now in traffic.arrivals():
            if now > last_send_ended:  # the application pauses, and lets go of the GIL
                earliest = last_send_ended
            else:
                now = last_send_ended
                earliest = next_turn + _SWITCH_INTERVAL
            while (start := max(next_turn, earliest)) < now:
                self._turn(start)
                if len(self.latencies) >= fewest and self._has_seen_enough():
                    return
                if not sent:  # between batches, jump, so that a short run sees the whole sample
                    line = chance.randrange(len(lines))
                next_turn = max(accumulator.due + waking, self._sender_free_at)
            draft = new_draft("sample", lines[line], None, _NO_HEADERS, int(now * 1000))
            line = (line + 1) % len(lines)
            last_send_ended = now + sending
            if accumulator.admit(topic, draft, now) is None:
                self.overflowed = True
                self._turn(max(now, self._sender_free_at))
                return
            sent.append(now)
            if accumulator.due + waking < next_turn:
                woken = max(max(accumulator.due, now) + waking, self._sender_free_at)
                next_turn = min(next_turn, woken)

    def _has_seen_enough(self) -> bool:
        batches = self.accumulator.tally.batches
        return batches >= _ENOUGH_BATCHES or (
            batches >= _FEWEST_BATCHES
            and (self._raw_bytes >= _ENOUGH_BYTES or len(self.latencies) >= _MOST_RECORDS)
        )

    def _written_size(self, batch: ProducerBatch) -> int:
        if self._raw_bytes < _MOST_BYTES_COMPRESSED:
            size = len(batch.seal())
        else:
            size = round(batch.size * self.written_bytes / self._raw_bytes)
        self._raw_bytes += batch.size
        self.written_bytes += size
        return size

    def _turn(self, now: float) -> None:
        for _, _, batches in self._dispatcher.drain(now):
            work = sum(
                self._machine.work(self._codec, each.size, self._written_size(each))
                for each in batches
            )
            self.busy += work
            self._sender_free_at = done = now + work + self._machine.turn / 2
            if self.accumulator.tally.closed[LINGER] == self._lingered:
                done -= self._machine.spared_when_full
            self._lingered = self.accumulator.tally.closed[LINGER]
            for batch in batches:
                self.latencies += [done - self._sent.popleft() for _ in range(batch.record_count)]
            self._dispatcher.delivered(Delivered(batches, _DELIVERED), done)
