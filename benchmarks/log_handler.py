"""What a logging call costs through LogHandler, beside logging.FileHandler.

Both survive the death of the process once the call returns, and neither syncs. The time includes
closing the handler, so the sender's work is counted too.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from sdk import LogHandler
from storage_local import open_store

from .harness import argument_parser, interleaved_medians, print_table, repeated, sample_lines

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s")


def count_lines(path: Path) -> int:
    if path.is_file():
        return path.read_bytes().count(b"\n")
    with open_store(path) as store:
        return sum(1 for _ in store.read("logs", 0))


def microseconds_per_call(make: Callable[[Path], logging.Handler], lines: Sequence[str]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log")
        handler = make(path)
        handler.setFormatter(_FORMAT)
        logger = logging.Logger("app")
        logger.addHandler(handler)
        started = time.perf_counter()
        for line in lines:
            logger.info("%s", line)
        handler.close()
        seconds = time.perf_counter() - started
        if (stored := count_lines(path)) != len(lines):
            raise SystemExit(f"{handler} stored {stored} of {len(lines)} lines")
    return 1e6 * seconds / len(lines)


def main() -> None:
    arguments = argument_parser(__doc__, records=50_000, runs=7).parse_args()
    sample = repeated(sample_lines(arguments.input), arguments.records)
    lines = [line.decode(errors="replace") for line in sample]
    makers: dict[str, Callable[[Path], logging.Handler]] = {
        "logging.FileHandler": partial(logging.FileHandler, encoding="utf-8"),
        "LogHandler, text": partial(LogHandler, topic="logs"),
        "LogHandler, text, lz4": partial(LogHandler, topic="logs", compression_type="lz4"),
        "LogHandler, JSON": partial(LogHandler, topic="logs", json=True),
    }
    costs = interleaved_medians(
        {name: partial(microseconds_per_call, make, lines) for name, make in makers.items()},
        arguments.runs,
    )
    peer = costs["logging.FileHandler"]
    print_table(
        ["Handler", "µs per call", "Time, vs FileHandler"],
        [[name, f"{cost:.2f}", f"{cost / peer:.2f}x"] for name, cost in costs.items()],
    )


if __name__ == "__main__":
    main()
