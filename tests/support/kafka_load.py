"""A producer with default settings in a child process, under steady keyed and numbered load.

`Load` is the parent's side, and this module is also the child's program. They share counters in a
mapped file, which outlives a killed child.
"""

import collections
import contextlib
import ctypes
import mmap
import signal
import subprocess
import sys
import time
from pathlib import Path

from sdk import Delivery, Producer, ProducerError

from . import maven
from .kafka_audit import covering_keys

TOPIC = "faults"
MOST_PARTITIONS = 12
# 150 records a second. Each burst reaches every partition, and few bursts keep the load cheap.
_BURST, _PAUSE = 30, 0.2
_DRAIN_TIMEOUT = 10.0


class _Counters(ctypes.Structure):
    _fields_ = (
        ("next_number", ctypes.c_int64),  # `send` has returned for all below it
        ("failed", ctypes.c_int64),
        ("possible_duplicates", ctypes.c_int64),
        ("is_running", ctypes.c_bool),
        ("must_stop", ctypes.c_bool),
    )


def _map_counters(path: Path) -> _Counters:
    with path.open("r+b") as file:
        return _Counters.from_buffer(mmap.mmap(file.fileno(), 0))


class Load:
    """Sends the values `NAME NUMBER` to TOPIC, directly or through a spool."""

    def __init__(self, directory: Path, name: str, target: str, *, spool: bool) -> None:
        self.name = name
        #: The numbers that a killed child may have been sending.
        self.unsure: set[int] = set()
        self._output = directory / f"{name}.out"
        shared = directory / f"{name}.counters"
        shared.write_bytes(bytes(_Counters()))
        self.counters = _map_counters(shared)
        spool_path = directory / f"{name}.spool" if spool else ""
        self._command = [sys.executable, "-m", __name__, shared, name, target, spool_path]
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def status(self) -> int | None:
        """The child's exit status, or None while it runs."""
        assert self._process is not None
        return self._process.poll()

    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def start(self) -> None:
        """Return once the child has imported its modules and is about to open its producer."""
        self.counters.is_running = False
        with self._output.open("ab") as output:
            command, root = list(map(str, self._command)), Path(__file__).parents[2]
            self._process = maven.spawn(command, cwd=root, stdout=output, stderr=output)
        while not self.counters.is_running:
            if self.status is not None:
                raise RuntimeError(f"the {self.name} producer did not start:\n{self.output()}")
            time.sleep(0.01)

    def signal(self, number: signal.Signals) -> None:
        assert self._process is not None
        self._process.send_signal(number)

    def crash(self) -> None:
        """kill -9 the child. The next one skips the number that this one may have been sending."""
        self.kill()
        self.unsure.add(self.counters.next_number)
        self.counters.next_number += 1

    def finish(self) -> None:
        """Let the child deliver what it has accepted, for a bounded time, and exit."""
        assert self._process is not None
        self.counters.must_stop = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3 * _DRAIN_TIMEOUT)
        self.kill()

    def kill(self) -> None:
        if self._process is not None:
            maven.reap(self._process)


def _produce(shared: str, name: str, target: str, spool: str) -> None:
    counters, keys = _map_counters(Path(shared)), covering_keys(MOST_PARTITIONS)
    earlier_duplicates = counters.possible_duplicates
    pending: collections.deque[Delivery] = collections.deque()
    counters.is_running = True
    producer = Producer(target, spool=spool) if spool else Producer(target)

    def update_counters() -> None:
        while pending and pending[0].done():
            if error := pending.popleft().exception():
                counters.failed += 1
                print(error, flush=True)
        duplicates = producer.metrics().get("record-possible-duplicate-total", 0)
        counters.possible_duplicates = earlier_duplicates + int(duplicates)

    while not counters.must_stop:
        for number in range(counters.next_number, counters.next_number + _BURST):
            pending.append(producer.send(TOPIC, f"{name} {number}", keys[number % len(keys)]))
            counters.next_number = number + 1
        update_counters()
        time.sleep(_PAUSE)
    try:
        producer.wait_forwarded(_DRAIN_TIMEOUT)
    except ProducerError as error:
        sys.exit(str(error))
    finally:
        try:
            producer.close(1)
        finally:
            update_counters()


if __name__ == "__main__":
    _produce(*sys.argv[1:])
