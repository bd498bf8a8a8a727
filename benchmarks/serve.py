"""`forebay serve`: its start, its cost at rest, its latency, and its speed beside a real broker.

The broker is given the store's own segment files, so both hold the same batches. It needs Java and
Maven. Memory and CPU time are read from Linux's /proc.
"""

import random
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from sdk import Producer
from storage_local import open_store
from tests.support.kafka import KafkaCluster

from .harness import (
    Figures,
    argument_parser,
    cpu_seconds,
    medians,
    percentile,
    print_table,
    repeated,
    sample_lines,
)
from .serve_transfer import WAYS, replies_in, transfer

PARTS = ("start", "idle", "latency", "transfer", "broker")
_LAYOUTS = {"partitioned": "", "commitlog": "commitlog:"}
_LINGER_MS = 5
_IDLE_SECONDS = 3
_JVM = ("-XX:+UseSerialGC", "-XX:-UsePerfData")
# By default librdkafka stops fetching for a second whenever its queue is full, and that pause
# then decides the rate.
_CONSUMERS: dict[str, dict[str, Any]] = {
    "default": {},
    "no pause": {"fetch.queue.backoff.ms": 1},
}
_PACED_PRODUCER = f"""
import random, struct, sys, time
from sdk import Producer
with Producer(sys.argv[1], linger_ms={_LINGER_MS}) as producer:
    for _ in range(int(sys.argv[2])):
        producer.send("paced", struct.pack("d", time.monotonic()))
        time.sleep(random.uniform(0.006, 0.016))
"""


class Running(NamedTuple):
    address: str
    pid: int


@contextmanager
def running(path: Path) -> Iterator[Running]:
    command = [sys.executable, "-m", "sdk.cli", "serve", str(path), "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield Running(server.stdout.readline().split()[-1], server.pid)
        finally:
            server.terminate()


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def consumer_of(address: str, topic: str, partitions: int, **settings: Any) -> Iterator[Consumer]:
    config = {"bootstrap.servers": address, "group.id": "bench", "enable.auto.commit": False}
    with closing(Consumer(config | settings)) as consumer:
        consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(partitions)])
        yield consumer


def start(top: Path, arguments: Namespace) -> None:
    with Producer(top / "start") as producer:
        producer.send("t", "x")

    def measure(_: str) -> Figures:
        began = time.perf_counter()
        with running(top / "start") as server:
            ready, cpu = time.perf_counter() - began, cpu_seconds(server.pid)
            with consumer_of(server.address, "t", 1) as consumer:
                assert consumer.poll(30)
            return {"ready": ready, "cpu": cpu, "peak": peak_mib(server.pid)}

    found = medians(measure, {"": arguments.runs})[""]
    row = [f"{found['ready']:.2f}", f"{found['cpu']:.2f}", f"{found['peak']:.0f}"]
    print_table(["Ready, s", "CPU until then, s", "Peak MiB after a first read"], [row])


def idle(top: Path, arguments: Namespace) -> None:
    with open_store(top / "idle") as store:
        store.create_topic("t", 100)
    rows = []
    with running(top / "idle") as server:
        for partitions in (0, 1, 100):
            with ExitStack() as stack:
                if partitions:
                    stack.enter_context(consumer_of(server.address, "t", partitions)).poll(1)
                before = cpu_seconds(server.pid)
                time.sleep(_IDLE_SECONDS)
                share = (cpu_seconds(server.pid) - before) / _IDLE_SECONDS
            rows.append([partitions, f"{share:.1%}"])
    print_table(["Idle partitions that a consumer waits for", "Share of a core"], rows)


def latency(top: Path, arguments: Namespace) -> None:
    rows, count = [], 600
    for layout, prefix in _LAYOUTS.items():
        path = top / f"paced-{layout}"
        with Producer(f"{prefix}{path}") as producer:
            producer.send("paced", b"first")
        command = [sys.executable, "-c", _PACED_PRODUCER, f"{prefix}{path}", str(count + 10)]
        with running(path) as server, consumer_of(server.address, "paced", 1) as consumer:
            assert consumer.poll(30)
            delays: list[float] = []
            with subprocess.Popen(command):
                while len(delays) < count + 10:
                    message = consumer.poll(30)
                    value = message and message.value()
                    assert value
                    delays.append(1000 * (time.monotonic() - struct.unpack("d", value)[0]))
        del delays[:10]  # while the producer opens the store
        rows.append([layout, f"{statistics.median(delays):.1f}", f"{percentile(delays, 0.99):.1f}"])
    print_table([f"send() to poll(), linger {_LINGER_MS} ms", "Median, ms", "p99, ms"], rows)


def transfers(top: Path, arguments: Namespace) -> None:
    rows: dict[str, list[str]] = {way: [way] for way in WAYS}
    heading = ["File to socket"]
    for kib in (16, 240):
        with Producer(top / "transfer", batch_size=kib << 10) as producer:
            for line in repeated(sample_lines(arguments.input), arguments.records):
                producer.send(f"t{kib}", line)
        (segment,) = top.glob(f"transfer/t{kib}-0/*.log")
        measure = partial(transfer, segment=segment, ranges=replies_in(segment))
        heading += [f"{kib} KiB batches, MB/s", "Sender's CPU, s/GB"]
        for way, found in medians(measure, dict.fromkeys(WAYS, 2 * arguments.runs + 1)).items():
            rows[way] += [f"{found['rate']:,.0f}", f"{found['cpu']:.2f}"]
    print_table(heading, list(rows.values()))


class Workload(NamedTuple):
    title: str
    values: list[bytes]
    partitions: int
    codec: Literal["none", "lz4"]


def read_all(server: Running, topic: str, load: Workload, settings: dict[str, Any]) -> Figures:
    """Time a new consumer from its first record to its last."""
    with consumer_of(server.address, topic, load.partitions, **settings) as consumer:
        assert consumer.poll(60)
        left, began = len(load.values) - 1, time.perf_counter()
        while left:
            messages = consumer.consume(min(left, 1000), 60)
            assert messages and not messages[-1].error()
            left -= len(messages)
        return {"rate": len(load.values) / (time.perf_counter() - began)}


def broker(top: Path, arguments: Namespace) -> None:
    lines, rng = sample_lines(arguments.input), random.Random(0)
    large = [rng.randbytes(10_000) for _ in range(100)]
    loads = {
        "lines": Workload("Log lines", repeated(lines, arguments.records), 1, "none"),
        "lz4": Workload(
            "The same, lz4, 8 partitions", repeated(lines, arguments.records), 8, "lz4"
        ),
        "large": Workload("10 KB values", repeated(large, arguments.records // 20), 1, "none"),
    }
    for topic, load in loads.items():
        with Producer(
            top / "partitioned", compression_type=load.codec, num_partitions=load.partitions
        ) as producer:
            for value in load.values:
                producer.send(topic, value)
    with open_store(top / "partitioned") as store, open_store(f"commitlog:{top}/commitlog") as copy:
        for topic, load in loads.items():
            for partition in range(load.partitions):
                for batch in store.read_batches(topic, partition):
                    copy.log.append(topic, partition, [bytearray(batch.data)])
    with ExitStack() as stack:
        kafka = stack.enter_context(KafkaCluster(top / "kafka", heap="1g", jvm_options=_JVM))
        _move_to_broker(kafka, top / "partitioned", loads)
        servers = {name: stack.enter_context(running(top / name)) for name in _LAYOUTS}
        servers["Kafka"] = Running(kafka.address, kafka.pid())
        for topic, load in loads.items():  # so that the broker compiles its hot code
            read_all(servers["Kafka"], topic, load, _CONSUMERS["no pause"])
        rows = []
        for topic, load in loads.items():
            for name, settings in _CONSUMERS.items():
                measure = partial(read_all, topic=topic, load=load, settings=settings)
                found = medians(measure, dict.fromkeys(servers.values(), arguments.runs)).values()
                rows.append([load.title, name, *(f"{each['rate']:,.0f}" for each in found)])
        rows.append(["Peak MiB", "", *(f"{peak_mib(servers[name].pid):.0f}" for name in _LAYOUTS)])
    print_table(["confluent-kafka, records/s", "Settings", *servers], rows)


def _move_to_broker(kafka: KafkaCluster, store: Path, loads: dict[str, Workload]) -> None:
    for topic, load in loads.items():
        kafka.create_topic(topic, load.partitions)
    kafka.stop()
    for directory in store.glob("*-[0-9]*"):
        for file in (kafka.log_dir() / directory.name).glob("0*"):
            file.unlink()
        for file in directory.glob("0*"):
            shutil.copy(file, kafka.log_dir() / directory.name)
    kafka.start()


def main() -> None:
    parser = argument_parser(__doc__, records=500_000, runs=5)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    arguments = parser.parse_args()
    for name, part in zip(PARTS, (start, idle, latency, transfers, broker), strict=True):
        if name in (arguments.part or PARTS):
            with tempfile.TemporaryDirectory() as top:
                part(Path(top), arguments)


if __name__ == "__main__":
    main()
