"""How long the README's first command takes in a fresh clone: install, compile, run an example."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from .harness import ROOT, argument_parser, children_cpu_seconds, print_table


def first_command(commit: str) -> tuple[float, float]:
    """Return the seconds that it took, and its CPU seconds."""
    with tempfile.TemporaryDirectory() as clone:
        subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "-q", commit], cwd=clone, check=True)
        lines = Path(clone, "README.md").read_text().splitlines()
        command = next(line for line in lines if line.startswith("python3 "))
        began, cpu = time.perf_counter(), children_cpu_seconds()
        subprocess.run(command, shell=True, cwd=clone, check=True, capture_output=True)
        figures = time.perf_counter() - began, children_cpu_seconds() - cpu
        version = subprocess.check_output([f"{clone}/.venv/bin/forebay", "--version"], text=True)
    if "(compiled)" not in version:
        raise SystemExit(f"the build did not compile: {version}")
    return figures


def summary(runs: list[tuple[float, float]]) -> list[str]:
    seconds, cpu = zip(*runs, strict=True)
    figures = statistics.median(seconds), min(seconds), max(seconds), statistics.median(cpu)
    return [f"{each:.1f}" for each in figures]


if __name__ == "__main__":
    parser = argument_parser(__doc__, records=0, runs=5)
    parser.add_argument("--beside", nargs="*", default=[], help="other commits, timed in turn")
    arguments = parser.parse_args()
    runs: dict[str, list[tuple[float, float]]] = {each: [] for each in ("HEAD", *arguments.beside)}
    for _ in range(arguments.runs):
        for commit, figures in runs.items():
            figures.append(first_command(commit))
    rows = [[commit, *summary(figures)] for commit, figures in runs.items()]
    print_table(["Commit", "Median, s", "Fastest", "Slowest", "CPU, s"], rows)
