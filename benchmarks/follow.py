"""`forebay produce --follow`: how fast it catches up, and what idle files cost.

python -m benchmarks.follow
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from storage_local import StoreError, open_store

from .harness import (
    argument_parser,
    cpu_seconds,
    interleaved_medians,
    print_table,
    repeated,
    sample_lines,
)

CASES = {
    "Defaults": [],
    "lz4, 8 partitions": ["--compression-type", "lz4", "--num-partitions", "8"],
}


@contextmanager
def producing(
    store: Path, *arguments: object, open_files: int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "sdk.cli", "produce", store, "t", "-q", *arguments]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (open_files or 0,) * 2)
    with subprocess.Popen(
        [*map(str, command)], preexec_fn=limit if open_files else None
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_records(process: subprocess.Popen[bytes], path: Path, count: int) -> None:
    while True:
        has_ended = process.poll() is not None
        with suppress(StoreError), open_store(path, create=False) as store:
            partitions = range(store.topic("t").num_partitions)
            if sum(store.end_offset("t", number) for number in partitions) >= count:
                return
        if has_ended:
            sys.exit("the command ended before all its records were stored")
        time.sleep(0.02)


def rate(log: Path, count: int, flags: list[str]) -> float:
    """Lines a second, from the command's start until a reader can see the last one."""
    with tempfile.TemporaryDirectory() as directory:
        store, started = Path(directory, "data"), time.perf_counter()
        with producing(store, log, *flags) as process:
            wait_for_records(process, store, count)
            return count / (time.perf_counter() - started)


def idle_share(files: int, seconds: float, open_files: int | None) -> float:
    with tempfile.TemporaryDirectory() as directory:
        store, logs = Path(directory, "data"), Path(directory, "logs")
        logs.mkdir()
        for number in range(files):
            (logs / f"app{number}.log").write_text(f"line {number}\n")
        with producing(store, logs / "*.log", "--follow", open_files=open_files) as process:
            wait_for_records(process, store, files)
            time.sleep(1)
            before = cpu_seconds(process.pid)
            time.sleep(seconds)
            return (cpu_seconds(process.pid) - before) / seconds


def main() -> None:
    parser = argument_parser(__doc__, records=4_000_000, runs=5)
    parser.add_argument("--idle-seconds", type=float, default=10)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        log, count = Path(directory, "app.log"), arguments.records
        with log.open("wb") as file:
            file.writelines(line + b"\n" for line in repeated(sample_lines(arguments.input), count))
            file.flush()
            os.fsync(file.fileno())  # or writing it back would slow the first runs
        for name, flags in CASES.items():
            contenders = {
                "plain": partial(rate, log, count, flags),
                "follow": partial(rate, log, count, [*flags, "--follow"]),
            }
            plain, follow = interleaved_medians(contenders, arguments.runs).values()
            rows.append([name, f"{plain:,.0f}", f"{follow:,.0f}", f"{follow / plain:.2f}"])
    print_table(["Catching up", "`produce`, lines/s", "`--follow`, lines/s", "Ratio"], rows)
    rows = [
        [name, f"{idle_share(1000, arguments.idle_seconds, limit):.1%}"]
        for name, limit in (("Default limit on open files", None), ("`ulimit -n 256`", 256))
    ]
    print_table(["1,000 idle files", "Share of a core"], rows)


if __name__ == "__main__":
    main()
