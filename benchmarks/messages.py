"""What the message features cost, and how late a delayed message is, on both layouts."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from sdk import Producer
from storage_local import open_store

from .harness import (
    argument_parser,
    interleaved_medians,
    percentile,
    print_table,
    repeated,
    sample_lines,
)

_LAYOUTS = {"partitioned": "", "commitlog": "commitlog:"}
_HOUR_MS = 3_600_000


@contextmanager
def _fresh(prefix: str) -> Iterator[tuple[Producer, str]]:
    with tempfile.TemporaryDirectory() as path, Producer(prefix + path) as producer:
        producer.send("t", b"").result()
        yield producer, path


def _rate(count: int, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def _send_all(producer: Producer, lines: Sequence[bytes], delay_ms: int | None = None) -> None:
    for line in lines:
        producer.send("t", line, delay_ms=delay_ms)
    producer.flush()


def plain(prefix: str, lines: Sequence[bytes], waiting: bool = False) -> float:
    with _fresh(prefix) as (producer, _):
        if waiting:
            _send_all(producer, lines[:1000], _HOUR_MS)
        return _rate(20 * len(lines), partial(_send_all, producer, [*lines] * 20))


def delayed(prefix: str, lines: Sequence[bytes]) -> float:
    with _fresh(prefix) as (producer, _):
        return _rate(len(lines), partial(_send_all, producer, lines, _HOUR_MS))


def released(prefix: str, lines: Sequence[bytes]) -> float:
    with _fresh(prefix) as (producer, path):
        _send_all(producer, lines, 2000)
        producer.close()
        time.sleep(2.01)
        with open_store(path) as store:
            began = time.perf_counter()
            return store.release_due() / (time.perf_counter() - began)


def committed(prefix: str, lines: Sequence[bytes]) -> float:
    with _fresh(prefix) as (producer, _):
        began = time.perf_counter()
        for line in (some := lines[:1000]):
            producer.send_half("t", line).commit()
        return len(some) / (time.perf_counter() - began)


def read_by_name(prefix: str, lines: Sequence[bytes]) -> float:
    with _fresh(prefix) as (producer, path), open_store(path) as store:
        _send_all(producer, lines)
        with store.reader("g", "t") as reader:
            return _rate(len(lines), lambda: sum(1 for _ in reader))


def lateness(prefix: str) -> list[float]:
    """Milliseconds from when each of 200 messages fell due until a following reader had it."""
    rng, count = random.Random(0), 200
    with _fresh(prefix) as (producer, path), open_store(path) as store:
        for _ in range(count):
            delay_ms = rng.randrange(200, 3000)
            producer.send("t", repr(time.time() * 1000 + delay_ms), delay_ms=delay_ms)
        cursor = store.cursor("t", 0, 1)
        late: list[float] = []
        while len(late) < count:
            records = [record for batch in cursor.poll() for record in batch.records()]
            late += [time.time() * 1000 - float(record.value or b"") for record in records]
            time.sleep(0.001)
        return late


def main() -> None:
    options = argument_parser(__doc__, records=50_000, runs=3).parse_args()
    lines = repeated(sample_lines(options.input), options.records)
    cases: dict[str, Callable[[str, Sequence[bytes]], float]] = {
        "plain sends": plain,
        "plain sends, with delayed messages waiting": partial(plain, waiting=True),
        "delayed sends": delayed,
        "releases from a backlog": released,
        "send_half and commit": committed,
        "messages through a named reader": read_by_name,
    }
    contenders = {
        f"{name} {layout}": partial(case, prefix, lines)
        for name, case in cases.items()
        for layout, prefix in _LAYOUTS.items()
    }
    rates = interleaved_medians(contenders, options.runs)
    rows = [[name, *(f"{rates[f'{name} {layout}']:,.0f}" for layout in _LAYOUTS)] for name in cases]
    print_table(["Per second", *_LAYOUTS], rows)
    late = [lateness(prefix) for prefix in _LAYOUTS.values()]
    shares = {"least": 0.0, "median": 0.5, "99th percentile": 0.99}
    rows = [[name, *(f"{percentile(ms, at):.1f}" for ms in late)] for name, at in shares.items()]
    print_table(["A delayed message's lateness, ms", *_LAYOUTS], rows)


if __name__ == "__main__":
    main()
