"""One run of one workload, in a process of its own, so that its CPU is its own.

It runs as a script and imports nothing from this folder, so `sdk` may come from another checkout.
Each loop is written out in full: a wrapper around send() would cost as much as the call itself.
"""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

Loop = Literal["plain", "callback", "json", "wait", "threads", "busy"]
Event = tuple[str, dict[str, object]]

_THREADS = 8
_KEYS = 1000
_HEADERS = [("source", b"web")]
_ROOM_WAIT = 0.001


class Job(NamedTuple):
    client: str
    address: str
    topic: str
    records: int
    #: The file that the values are cut from.
    text: str
    value_size: int
    loop: Loop
    #: Under Kafka's names, which both clients take.
    settings: dict[str, str]


class Forebay:
    def __init__(self, job: Job) -> None:
        from sdk import Producer

        self.topic = job.topic
        self.offsets: list[int | None] = []
        self.producer = Producer.from_config(f"kafka://{job.address}", job.settings)
        self.producer.send(job.topic, b"connect").result()

    def plain(self, values: Sequence[bytes]) -> None:
        send, topic = self.producer.send, self.topic
        for value in values:
            send(topic, value)

    def callback(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        send, topic, note = self.producer.send, self.topic, self.offsets.append

        def delivered(delivery: Any) -> None:
            note(delivery.result().offset)

        for key, value in zip(cycle(keys), values):
            send(topic, value, key).add_done_callback(delivered)

    def json(self, events: Sequence[Event]) -> None:
        send, topic = self.producer.send, self.topic
        for key, event in events:
            send(topic, json.dumps(event), key, headers=_HEADERS)

    def wait(self, values: Sequence[bytes]) -> None:
        send, topic = self.producer.send, self.topic
        for value in values:
            send(topic, value).result()


class ConfluentKafka:
    def __init__(self, job: Job) -> None:
        from confluent_kafka import Producer

        self.topic = job.topic
        self.offsets: list[int | None] = []
        settings: dict[str, Any] = {"bootstrap.servers": job.address, "log_level": 0}
        self.producer: Any = Producer(settings | job.settings)
        self.producer.produce(job.topic, b"connect")
        self.producer.list_topics(job.topic, timeout=30)  # or it learns the topic a second later
        self.producer.flush()

    def plain(self, values: Sequence[bytes]) -> None:
        produce, topic = self.producer.produce, self.topic
        for value in values:
            try:
                produce(topic, value)
            except BufferError:
                self._produce_when_room(value)

    def callback(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        produce, topic, note = self.producer.produce, self.topic, self.offsets.append

        def delivered(error: object, message: Any) -> None:
            if error is None:
                note(message.offset())

        for start in range(0, len(values), len(keys)):
            for key, value in zip(keys, values[start : start + len(keys)], strict=False):
                try:
                    produce(topic, value, key, on_delivery=delivered)
                except BufferError:
                    self._produce_when_room(value, key, on_delivery=delivered)
            self.producer.poll(0)  # runs the callbacks; once a record would only slow it down

    def json(self, events: Sequence[Event]) -> None:
        produce, topic = self.producer.produce, self.topic
        for key, event in events:
            try:
                produce(topic, json.dumps(event), key, headers=_HEADERS)
            except BufferError:
                self._produce_when_room(json.dumps(event), key, headers=_HEADERS)

    def wait(self, values: Sequence[bytes]) -> None:
        produce, flush, topic = self.producer.produce, self.producer.flush, self.topic
        for value in values:
            produce(topic, value)
            flush()

    def _produce_when_room(self, *arguments: object, **keywords: object) -> None:
        while True:
            self.producer.poll(_ROOM_WAIT)
            try:
                self.producer.produce(self.topic, *arguments, **keywords)
                return
            except BufferError:
                continue


Client = Forebay | ConfluentKafka
CLIENTS: dict[str, type[Client]] = {"Forebay": Forebay, "confluent-kafka": ConfluentKafka}


def _prepare(job: Job, client: Client) -> Callable[[], object]:
    """Make the job's records, and return the loop that sends them."""
    text, size = Path(job.text).read_bytes(), job.value_size
    slices = [text[start : start + size] for start in range(0, len(text) - size + 1, size)]
    values = list(islice(cycle(slices), job.records))
    match job.loop:
        case "plain" | "busy":
            return lambda: client.plain(values)
        case "wait":
            return lambda: client.wait(values)
        case "callback":
            keys = [b"user-%d" % n for n in range(_KEYS)]
            return lambda: client.callback(keys, values)
        case "json":
            distinct: list[Event] = [
                (f"user-{n % _KEYS}", {"id": n, "level": "INFO", "text": value.decode("latin-1")})
                for n, value in enumerate(slices)
            ]
            events = list(islice(cycle(distinct), job.records))
            return lambda: client.json(events)
        case "threads":
            ends = [job.records * n // _THREADS for n in range(_THREADS + 1)]
            shares = [values[ends[n] : ends[n + 1]] for n in range(_THREADS)]
            pool = ThreadPoolExecutor(_THREADS)
            return lambda: list(pool.map(client.plain, shares))


@contextmanager
def _busy_thread(cpu_used: list[float]) -> Iterator[None]:
    """Keep a thread busy in Python, and add its CPU time to `cpu_used` when it ends."""
    running = True

    def spin() -> None:
        while running:
            pass
        cpu_used.append(time.thread_time())

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


def measure(job: Job) -> dict[str, float]:
    """Time the job. The CPU is always that of the whole delivery, less any busy thread's."""
    client = CLIENTS[job.client](job)
    send_all = _prepare(job, client)
    other_cpu: list[float] = []
    cpu = time.process_time()
    if job.loop == "busy":
        with _busy_thread(other_cpu):
            start = time.perf_counter()
            send_all()
            seconds = time.perf_counter() - start
        client.producer.flush()
    else:
        start = time.perf_counter()
        send_all()
        client.producer.flush()
        seconds = time.perf_counter() - start
    cpu = time.process_time() - cpu - sum(other_cpu)
    if job.loop == "callback" and len(client.offsets) != job.records:
        raise RuntimeError(f"{len(client.offsets)} offsets came back for {job.records} records")
    return {"seconds": seconds, "cpu": cpu}


if __name__ == "__main__":
    print(json.dumps(measure(Job(**json.loads(sys.argv[1])))))
