"""What every benchmark shares: its input, interleaved runs and the table it prints."""

import argparse
import itertools
import random
import resource
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, float]

ROOT = Path(__file__).parents[1]


def children_cpu_seconds() -> float:
    """The CPU time of the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process's live threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def argument_parser(
    description: str | None, records: int, runs: int = 5
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--input", type=Path, help="a log file to repeat; default: generated lines")
    parser.add_argument("--records", type=int, default=records, help="records in one run")
    parser.add_argument("--runs", type=int, default=runs, help="runs of each contender")
    return parser


def sample_lines(path: Path | None, generated: int = 2000) -> list[bytes]:
    """The lines of a log file, or generated ones of about 140 bytes."""
    if path is not None:
        return path.read_bytes().splitlines()
    rng = random.Random(0)
    return [
        f"2026-01-01T00:{n // 60 % 60:02}:{n % 60:02}Z {rng.choice(('INFO', 'INFO', 'WARN'))} "
        f"web.handler request={rng.getrandbits(64):016x} GET /orders/{rng.randrange(10**6)} "
        f"status=200 bytes={rng.randrange(10**5)} client=10.0.{n % 7}.{rng.randrange(256)} "
        f"took={rng.randrange(900)}ms".encode()
        for n in range(generated)
    ]


def repeated(lines: Sequence[bytes], count: int) -> list[bytes]:
    return list(itertools.islice(itertools.cycle(lines), count))


def interleaved_medians(
    contenders: Mapping[str, Callable[[], float]], runs: int
) -> dict[str, float]:
    """Take turns, so that a noisy moment does not fall on one contender alone."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, run in contenders.items():
            results[name].append(run())
    return {name: statistics.median(values) for name, values in results.items()}


def medians(measure: Callable[[Any], Figures], runs: Mapping[Any, int]) -> dict[Any, Figures]:
    """The contenders take turns, each for its number of runs."""
    results: dict[Any, list[Figures]] = {name: [] for name in runs}
    for turn in range(max(runs.values())):
        for name in (name for name in runs if turn < runs[name]):
            results[name].append(measure(name))
    return {
        name: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for name, found in results.items()
    }


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def peak_mib() -> float:
    """This process's peak resident memory. `ru_maxrss` would count its parent's too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print Markdown, ready for the docs."""
    from tabulate import tabulate  # here, or it would count in each contender's peak memory

    print(tabulate(rows, heading, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)
