"""How long a fresh interpreter takes to import the producer, beside aiokafka."""

import os
import subprocess
import sys
from functools import partial

from .harness import argument_parser, interleaved_medians, print_table

STATEMENTS = ("from sdk import Producer", "import aiokafka")


def seconds(statement: str) -> float:
    code = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    caching = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # or one side might compile each time
    return float(subprocess.check_output([sys.executable, "-c", code], env=caching))


if __name__ == "__main__":
    runs = argument_parser(__doc__, records=0, runs=21).parse_args().runs
    found = interleaved_medians({each: partial(seconds, each) for each in STATEMENTS}, runs)
    print_table(["Statement", "ms"], [[f"`{each}`", f"{found[each] * 1e3:.0f}"] for each in found])
