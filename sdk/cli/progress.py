"""What a command that sends records shows: a bar while it runs, and a summary at the end."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from .stores import counted


@contextmanager
def progress_bar(
    total: int | None, wanted: bool, unit: str = "B"
) -> Iterator[Callable[[int], object]]:
    """Give a function to call with each count of units done. Only a terminal gets a bar."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda size: None
        return
    from tqdm import tqdm

    with tqdm(
        total=total, unit=unit, unit_scale=True, leave=False, dynamic_ncols=True, miniters=1
    ) as bar:
        yield bar.update


def summary(metrics: Mapping[str, float], seconds: float) -> str:
    records, batches, size = (
        int(metrics[name]) for name in ("record-send-total", "batch-total", "byte-total")
    )
    return (
        f"{counted(records, 'record')} in {counted(batches, 'batch', 'es')}, "
        f"{counted(size, 'byte')}, {seconds:.2f} s, {records / seconds:,.0f} records/s"
    )
