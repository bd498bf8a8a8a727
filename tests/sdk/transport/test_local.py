"""A producer on a real store whose disk stalls, or whose clock jumps."""

import threading
import time
import tracemalloc

import pytest

from sdk import BufferFullError, DeliveryTimeoutError, Producer, UndeliveredError, WaitTimeoutError
from sdk.errors import Outcome
from sdk.runtime.primitives import Clock
from sdk.transport.local import LocalTransport
from storage_local.io import file_writer
from storage_local.io.fs import FileSystem
from tests.storage_local.conftest import layout, path, reopen, store  # noqa: F401
from tests.support.store import stored, value

PATIENCE = 30  # the disk stalls for no longer, so a timeout that does not hold fails the test
YEAR_MS = 365 * 24 * 3_600_000


@pytest.fixture
def target(path, layout):
    return path if layout == "partitioned" else f"{layout}:{path}"


@pytest.fixture
def disk(monkeypatch):
    """Writes wait while this event is clear."""
    moving = threading.Event()
    moving.set()

    def write_files(writes):
        moving.wait(PATIENCE)
        moving.set()
        return file_writer.FileWriter().write_files(writes)

    monkeypatch.setattr(FileSystem, "write_files", staticmethod(write_files))
    yield moving
    moving.set()


@pytest.mark.parametrize("journal", [True, False])
def test_a_stalled_disk_bounds_memory_and_loses_nothing(target, path, disk, journal):
    limit, size, sent = 1 << 20, 1000, 1
    with Producer(target, buffer_memory=limit, max_block_ms=20, journal=journal) as producer:
        producer.send("t", value(0)).result()
        disk.clear()
        tracemalloc.start()
        try:
            with pytest.raises(BufferFullError):
                while sent < 10 * limit // size:
                    delivery = producer.send("t", value(sent, size))
                    sent += 1
            assert tracemalloc.get_traced_memory()[1] < 3 * limit
        finally:
            tracemalloc.stop()
        assert 1 < sent <= limit // size
        for wait in (delivery.result, producer.flush):
            with pytest.raises(WaitTimeoutError):
                wait(timeout=0.01)
        assert not disk.is_set()
        disk.set()
    assert stored(path) == list(range(sent))


def test_deliveries_and_close_time_out_on_a_stalled_disk(target, reopen, disk):
    with Producer(target) as first:
        first.send("t", b"before")
    producer = Producer(target, linger_ms=0, delivery_timeout_ms=150, request_timeout_ms=100)
    disk.clear()
    error = producer.send("t", b"stalled").exception(PATIENCE)
    assert isinstance(error, DeliveryTimeoutError)
    producer.send("t", b"last")
    with pytest.raises(UndeliveredError):
        producer.close(timeout=0.01)
    assert not disk.is_set()
    disk.set()
    with reopen() as store, store.log.locked():
        values = [record.value for record in store.read("t", 0)]
    assert values[0] == b"before" and len(set(values)) == len(values)
    assert b"stalled" not in values or error.outcome is not Outcome.NOT_WRITTEN


class JumpingClock(Clock):
    jump_ms = 0

    def wall_ms(self):
        return Clock.wall_ms(self) + self.jump_ms


@pytest.mark.parametrize("jumps", [(YEAR_MS, -YEAR_MS), (-YEAR_MS, YEAR_MS)])
def test_a_jump_of_the_clock_keeps_order_and_deadlines(target, reopen, disk, monkeypatch, jumps):
    clock, real_ns = JumpingClock(), time.time_ns
    monkeypatch.setattr(LocalTransport, "clock", clock)
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + clock.jump_ms * 1_000_000)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    with Producer(target, linger_ms=20) as producer:
        deliveries = [producer.send("t", value(0))]
        deliveries[0].result(PATIENCE)
        for jump in (*jumps, 0):
            disk.clear()  # so that the record is unsent when the clock jumps
            deliveries.append(producer.send("t", value(len(deliveries))))
            clock.jump_ms = jump
            deliveries.append(producer.send("t", value(len(deliveries))))
            disk.set()
            deliveries[-1].result(PATIENCE)  # with no flush, only the linger sends it
    receipts = [delivery.result(0) for delivery in deliveries]
    times = [receipt.timestamp_ms for receipt in receipts]
    assert max(times) - min(times) > YEAR_MS
    with reopen() as store:
        assert [(r.offset, r.timestamp_ms, r.value) for r in store.read("t", 0)] == [
            (receipt.offset, times[n], value(n)) for n, receipt in enumerate(receipts)
        ]
        for wanted in times:
            first = next(n for n, stamp in enumerate(times) if stamp >= wanted)
            assert store.offset_for_time("t", 0, wanted) == first
        assert not store.verify().findings


def test_a_path_through_a_link_means_what_it_does_to_the_system(tmp_path):
    (tmp_path / "releases/1").mkdir(parents=True)
    (tmp_path / "current").symlink_to("releases/1")
    with Producer(tmp_path / "current/../data") as producer:
        producer.send("t", value(0))
    assert stored(tmp_path / "releases/data") == [0]
