"""Seeded faults on three real brokers, under a direct producer and a spooling one.

Exits with status 1 if a record is lost, doubled, out of order or failed, or if a producer takes
more than 5 s longer than the cluster to resume, or 15 s to catch up. It needs Java and Maven.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from tests.support.kafka_faults import MIX, ProducerReport, run_faults

_ROWS: dict[str, Callable[[ProducerReport], object]] = {
    "records": lambda one: one.records,
    "lost": lambda one: one.audit.lost,
    "duplicates": lambda one: one.audit.duplicates,
    "order violations": lambda one: one.audit.order_violations,
    "failed deliveries": lambda one: one.failed,
    "record-possible-duplicate-total": lambda one: one.possible_duplicates,
    "median resume (s)": lambda one: f"{one.median_resume:.2f}",
    "worst resume (s)": lambda one: f"{one.worst_resume:.2f}",
    "worst catch-up (s)": lambda one: f"{one.worst_catch_up:.2f}",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="decides their order and details")
    parser.add_argument("--keep", type=Path, help="a new directory for the logs, which is kept")
    arguments = parser.parse_args()
    if arguments.faults < 1:
        parser.error("--faults must be at least 1")
    if arguments.keep and arguments.keep.exists():
        parser.error("--keep must name a directory that does not exist yet")
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as temporary,
        tqdm(total=arguments.faults, unit=" faults", leave=False, disable=None) as bar,
    ):
        directory = (arguments.keep or Path(temporary)).absolute()
        report = run_faults(directory, arguments.faults, arguments.seed, lambda _: bar.update())
    seconds = time.monotonic() - started
    made = f"{report.faults.total()} of {arguments.faults} faults"
    print(f"{made}, seed {arguments.seed}, {seconds:.0f} s\n")
    for kind in MIX:
        print(f"{kind:32}{report.faults[kind]:>10}")
    print("\n" + " " * 32 + "".join(f"{name:>10}" for name in report.producers))
    for title, figure in _ROWS.items():
        print(f"{title:32}" + "".join(f"{figure(one)!s:>10}" for one in report.producers.values()))
    for miss in report.misses():
        print(f"MISS {miss}")
    return 1 if report.misses() else 0


if __name__ == "__main__":
    sys.exit(main())
