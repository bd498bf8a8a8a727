"""Forebay beside confluent-kafka on ordinary workloads, each client at its own defaults.

Both have acks=all and idempotence, on a topic of 6 partitions on one real broker, which needs Java
and Maven. Every run is checked against the broker's own count of what it stored. To measure
another checkout of Forebay, build it and put it in PYTHONPATH.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support.kafka import KafkaCluster

from . import workload_clients
from .harness import Figures, print_table, sample_lines
from .kafka import check_stored, warm_broker
from .workload_clients import CLIENTS, Job, Loop

_PARTITIONS = 6
_SECONDS = 0.65  # of one timed run
_WARM_UP_RECORDS = 2_000_000
_GENERATED_LINES = 20_000  # more than a batch holds, or a codec would find the repeats
_SHARED = {"acks": "all", "enable.idempotence": "true"}
_LZ4 = {"compression.type": "lz4"}
_topic_numbers = itertools.count()


class Workload(NamedTuple):
    title: str
    value_size: int
    #: The first pair of runs has this many. It only finds out how fast each client is.
    least_records: int
    settings: Mapping[str, str] = {}
    loop: Loop = "plain"


ORDINARY = {
    "140b": Workload("140 B", 140, 300_000),
    "140b-lz4": Workload("140 B, lz4", 140, 300_000, _LZ4),
    "1kb": Workload("1 KB", 1000, 80_000),
    "1kb-lz4": Workload("1 KB, lz4", 1000, 80_000, _LZ4),
    "10kb": Workload("10 KB", 10_000, 10_000),
    "10kb-lz4": Workload("10 KB, lz4", 10_000, 10_000, _LZ4),
    "callback": Workload(
        "140 B, a key, and a callback that reads the offset", 140, 100_000, loop="callback"
    ),
    "json": Workload("A dict through json.dumps, a str key, one header", 140, 50_000, loop="json"),
    "wait": Workload(
        "send().result() at linger 0, against produce and flush",
        140,
        2000,
        {"linger.ms": "0"},
        "wait",
    ),
    "threads": Workload("140 B from 8 threads", 140, 300_000, loop="threads"),
    "busy": Workload(
        "The send loop alone, beside a thread that is busy in Python", 140, 100_000, loop="busy"
    ),
}
EXTRA = {
    "batch-16k": Workload("140 B, batches of 16 KiB", 140, 300_000, {"batch.size": "16384"}),
    "batch-256k": Workload("140 B, batches of 256 KiB", 140, 300_000, {"batch.size": "262144"}),
    # Both clients default to Kafka's levels: 6 for gzip and 3 for zstd.
    "gzip": Workload("1 KB, gzip", 1000, 15_000, {"compression.type": "gzip"}),
    "zstd": Workload("1 KB, zstd", 1000, 50_000, {"compression.type": "zstd"}),
    "snappy": Workload("1 KB, snappy", 1000, 80_000, {"compression.type": "snappy"}),
}
WORKLOADS = ORDINARY | EXTRA
_GROUPS = {"ordinary": ORDINARY, "extra": EXTRA}


def run_once(
    cluster: KafkaCluster, text: Path, workload: Workload, client: str, records: int
) -> Figures:
    topic = cluster.create_topic(f"workload-{next(_topic_numbers)}", _PARTITIONS)
    size, settings = workload.value_size, {**_SHARED, **workload.settings}
    job = Job(client, cluster.address, topic, records, str(text), size, workload.loop, settings)
    figures = json.loads(_python(workload_clients.__file__, json.dumps(job._asdict())))
    check_stored(client, cluster.address, topic, records + 1)  # one opens the connection
    cluster.delete_topic(topic)  # or the kernel would write it out during the next run
    return {"rate": records / figures["seconds"], "cpu_us": figures["cpu"] / records * 1e6}


def compare(
    cluster: KafkaCluster, text: Path, workload: Workload, runs: int, scale: float
) -> list[str]:
    """Run interleaved pairs, and return the workload's row of the table.

    Each run is sized by the same client's last rate, so both clients run about equally long.
    """
    records = dict.fromkeys(CLIENTS, float(workload.least_records))
    results: dict[str, list[Figures]] = {client: [] for client in CLIENTS}
    for turn in range(1 + runs):
        for client in reversed(CLIENTS) if turn % 2 else CLIENTS:
            count = math.ceil(records[client] * scale)
            figures = run_once(cluster, text, workload, client, count)
            records[client] = max(figures["rate"] * _SECONDS, workload.least_records)
            if turn:
                results[client].append(figures)
    ours, theirs = results.values()
    ratios = [a["rate"] / b["rate"] for a, b in zip(ours, theirs, strict=True)]
    print(f"{workload.title}:", *(f"{ratio:.2f}x" for ratio in ratios), file=sys.stderr)
    return [
        workload.title,
        *(f"{statistics.median(run['rate'] for run in each):,.0f}" for each in (ours, theirs)),
        f"{statistics.median(ratios):.2f}x",
        *(f"{statistics.median(run['cpu_us'] for run in each):.2f}" for each in (ours, theirs)),
    ]


def _python(*arguments: str) -> str:
    """Run Python with `sdk` from PYTHONPATH if it is there, or else from this checkout."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def _text(inputs: Sequence[Path]) -> bytes:
    if inputs:
        return b"".join(path.read_bytes() for path in inputs)
    return b"\n".join(sample_lines(None, _GENERATED_LINES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--input", type=Path, nargs="+", default=[], help="log files; default: generated lines")
    add("--rows", nargs="+", choices=[*_GROUPS, *WORKLOADS], default=["ordinary"])
    add("--runs", type=int, default=5, help="pairs of runs for each row")
    add("--scale", type=float, default=1, help=f"a run takes about {_SECONDS} s times this")
    arguments = parser.parse_args()
    if arguments.runs < 1 or arguments.scale <= 0:
        parser.error("--runs and --scale must be positive")
    names = dict.fromkeys(name for row in arguments.rows for name in _GROUPS.get(row, [row]))
    workloads = [WORKLOADS[name] for name in names]
    content = _text(arguments.input)
    if len(content) < max(workload.value_size for workload in workloads):
        parser.error("--input is shorter than one value")
    print("Forebay from", _python("-c", "import sdk; print(*sdk.__path__)"), flush=True)
    warm_up = argparse.Namespace(input=None, records=1 + int(_WARM_UP_RECORDS * arguments.scale))
    with tempfile.NamedTemporaryFile() as file, warm_broker(warm_up) as cluster:
        text = Path(file.name)
        text.write_bytes(content)
        rows = [compare(cluster, text, each, arguments.runs, arguments.scale) for each in workloads]
    rates = [f"{client}, records/s" for client in CLIENTS]
    cpu = [f"{client} CPU, µs/record" for client in CLIENTS]
    print_table(["Workload", *rates, "Forebay is", *cpu], rows)


if __name__ == "__main__":
    main()
