"""The contenders of the Kafka benchmark. Each run is a process of its own, so its CPU is its own.

All have acks=all, idempotence, lz4, 256 KiB batches and a linger of 5 ms.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .harness import peak_mib, percentile, repeated, sample_lines

BATCH_SIZE = 256 << 10
LINGER_MS = 5
PACED_RATE = 10_000
DOTTED = {
    "acks": "all",
    "enable.idempotence": "true",
    "compression.type": "lz4",
    "batch.size": str(BATCH_SIZE),
    "linger.ms": str(LINGER_MS),
}
_TICK = 0.001


class Job(NamedTuple):
    client: str
    address: str
    topic: str
    records: int
    input: str | None = None
    #: Send at PACED_RATE and time each record, instead of sending flat out.
    paced: bool = False
    is_mock: bool = False
    spool: str | None = None


class Stopwatch:
    """Clients start it once they are connected, and stop it when every record is acknowledged."""

    def __init__(self) -> None:
        self.latencies: list[float] = []
        self.result: dict[str, float] = {}

    def __enter__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        self.result["seconds"] = time.perf_counter() - self._wall
        self.result["cpu"] = time.process_time() - self._cpu

    def timer(self) -> Callable[..., None]:
        """A callback that notes the time since now."""
        start = time.perf_counter()
        return lambda *_: self.latencies.append(time.perf_counter() - start)


def ticks(values: Sequence[bytes]) -> Iterator[tuple[Sequence[bytes], float]]:
    """Each tick's values, and when the tick ends."""
    start, count = time.perf_counter(), round(PACED_RATE * _TICK)
    for index in range(0, len(values), count):
        yield values[index : index + count], start + (index + count) / PACED_RATE


def until(moment: float) -> float:
    return max(moment - time.perf_counter(), 0)


def _drive(job: Job, values: list[bytes], watch: Stopwatch, producer: Any, callback: str) -> None:
    """For a producer whose `send` returns a future."""
    send, topic = producer.send, job.topic
    send(topic, values[0])
    producer.flush()
    with watch:
        if job.paced:
            for some, end in ticks(values):
                for value in some:
                    timer = watch.timer()
                    getattr(send(topic, value), callback)(timer)
                time.sleep(until(end))
        else:
            for value in values:
                send(topic, value)
        producer.flush()
    producer.close()


def forebay(job: Job, values: list[bytes], watch: Stopwatch) -> None:
    from sdk import Producer

    spool = {"spool": job.spool, "num.partitions": "4"} if job.spool else {}
    producer = Producer.from_config(f"kafka://{job.address}", DOTTED | spool)
    _drive(job, values, watch, producer, "add_done_callback")


def kafka_python(job: Job, values: list[bytes], watch: Stopwatch) -> None:
    from kafka import KafkaProducer

    producer = KafkaProducer(
        bootstrap_servers=job.address,
        acks="all",
        enable_idempotence=True,
        compression_type="lz4",
        batch_size=BATCH_SIZE,
        linger_ms=LINGER_MS,
        api_version=(2, 1) if job.is_mock else None,
    )
    _drive(job, values, watch, producer, "add_callback")


def confluent_kafka(job: Job, values: list[bytes], watch: Stopwatch) -> None:
    from confluent_kafka import Producer

    settings: dict[str, Any] = {"bootstrap.servers": job.address, "log_level": 0, **DOTTED}
    settings |= {"queue.buffering.max.kbytes": 32 << 10, "queue.buffering.max.messages": 1 << 20}
    settings["delivery.report.only.error"] = not job.paced  # its fastest way
    producer = Producer(settings)
    produce, topic = producer.produce, job.topic
    produce(topic, values[0])
    producer.list_topics(topic, timeout=30)  # or it would learn the topic only a second later
    producer.flush()
    with watch:
        if job.paced:
            for some, end in ticks(values):
                for value in some:
                    produce(topic, value, on_delivery=watch.timer())
                while until(end):
                    producer.poll(_TICK)
        else:
            for value in values:
                while True:
                    try:
                        produce(topic, value)
                        break
                    except BufferError:
                        producer.poll(_TICK)
        producer.flush()


def aiokafka(job: Job, values: list[bytes], watch: Stopwatch) -> None:
    from aiokafka import AIOKafkaProducer

    async def run() -> None:
        async with AIOKafkaProducer(
            bootstrap_servers=job.address,
            acks="all",
            enable_idempotence=True,
            compression_type="lz4",
            max_batch_size=BATCH_SIZE,
            linger_ms=LINGER_MS,
        ) as producer:
            send, topic = producer.send, job.topic
            await producer.send_and_wait(topic, values[0])
            with watch:
                if job.paced:
                    for some, end in ticks(values):
                        for value in some:
                            timer = watch.timer()
                            (await send(topic, value)).add_done_callback(timer)
                        await asyncio.sleep(until(end))
                else:
                    for value in values:
                        await send(topic, value)
                await producer.flush()

    asyncio.run(run())


def drain(job: Job, watch: Stopwatch) -> None:
    """Forward the backlog that an earlier run left in the spool."""
    from sdk import Producer

    with watch, Producer(f"kafka://{job.address}", spool=job.spool) as producer:
        producer.wait_forwarded()


CLIENTS = {
    "Forebay": forebay,
    "confluent-kafka": confluent_kafka,
    "aiokafka": aiokafka,
    "kafka-python": kafka_python,
}


def main() -> None:
    job, watch = Job(**json.loads(sys.argv[1])), Stopwatch()
    if job.client == "drain":
        drain(job, watch)
    else:
        lines = sample_lines(Path(job.input) if job.input else None)
        CLIENTS[job.client](job, repeated(lines, job.records), watch)
    if job.paced:
        warm = watch.latencies[len(watch.latencies) // 10 :]
        watch.result |= {"p50": percentile(warm, 0.5), "p99": percentile(warm, 0.99)}
    print(json.dumps(watch.result | {"peak_mib": peak_mib()}))


if __name__ == "__main__":
    main()
