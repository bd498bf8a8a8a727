"""A watch names the topics that have changed, and idle ones cost it nothing."""

import errno
from contextlib import suppress

import pytest

from storage_local import open_store
from storage_local.journal.writer import Journal
from storage_local.log import watch as changes
from storage_local.records.builder import encode_headers
from tests.support.faults import Death, FaultyFileSystem, once
from tests.support.programs import run
from tests.support.store import batch


@pytest.fixture
def watch(store, reopen):
    """Another store's, which has seen the topics a, b and c."""
    for name in "abc":
        store.append(name, 0, batch(b"first"))
    watch = reopen().log.watch()
    assert watch.poll() == ["a", "b", "c"]
    assert watch.poll() == []
    return watch


def test_each_kind_of_change_is_reported_once(store, path, watch):
    def recover():
        journal = Journal(str(path), 1 << 20, 0)
        journal.reserve(200, "b", 0, 0).builder.append(0, None, b"x", encode_headers([]))
        journal.close()
        store.finish_journals()

    for name, change in [
        ("a", lambda: store.append("a", 0, batch(b"x"))),
        ("a", lambda: store.append("a", 0, batch(b"x"))),
        ("d", lambda: store.create_topic("d")),
        ("b", lambda: store.add_partitions("b", 2)),
        ("c", lambda: store.delete_topic("c")),
        ("b", recover),
    ]:
        change()
        assert watch.poll() == [name]
        assert watch.poll() == []


def test_two_watches_do_not_take_from_each_other(store, watch):
    other = store.log.watch()
    other.poll()
    for name in "ab":
        store.append(name, 0, batch(b"x"))
        assert other.poll() == [name]
    assert watch.poll() == ["a", "b"]


def test_another_process_is_seen_though_it_is_killed(path, watch):
    program = """
        import os
        Producer(path).send("b", b"x").result()
        os.kill(os.getpid(), 9)
    """
    assert run(program, path).returncode == -9
    assert watch.poll() == ["b"]


@pytest.mark.parametrize("dies", [False, True])
def test_a_poll_at_any_point_of_an_append_misses_nothing(store, path, watch, dies):
    seen = {}

    def look():
        seen.update((name, store.end_offset(name, 0)) for name in watch.poll())

    for step in range(40):
        fs = FaultyFileSystem(path.parent)
        with suppress(Death), open_store(path, _fs=fs) as writer:
            writer.append("a", 0, batch(b"so that the next one need not be announced"))
            at = len(fs.operations) + step
            fs.fault = lambda n, *_, at=at: look() if n == at else Death if dies and n > at else 0
            writer.append("a", 0, batch(b"x"))
        writer.log.lock.abandon()
        look()
        assert seen == {"a": store.end_offset("a", 0)}


def test_a_busy_topic_is_announced_once_for_each_poll_and_an_idle_poll_is_one_read(path, watch):
    fs = FaultyFileSystem(path.parent)
    with open_store(path, _fs=fs) as store:
        store.append("a", 0, batch(b"x"))
        before = fs.count("write_lock")
        for _ in range(100):
            store.append("a", 0, batch(b"x"))
        assert fs.count("write_lock") == before
        own = store.log.watch()
        own.poll()
        fs.operations.clear()
        assert own.poll() == []
        assert [name for name, _ in fs.operations] == ["read"]


def test_the_ring_wraps_and_a_watch_that_falls_behind_gets_everything(store, watch, monkeypatch):
    monkeypatch.setattr(changes, "_RING_SIZE", 31)
    monkeypatch.setattr(changes, "_REACH", 15)
    eager = store.log.watch()
    eager.poll()
    store.delete_topic("c")
    assert eager.poll() == ["c"]
    for name in ["a", "longer"] * 20:
        store.append(name, 0, batch(b"x"))
        assert eager.poll() == [name]
    assert watch.poll() == ["a", "b", "c", "longer"]
    assert watch.poll() == []


def test_a_ring_with_no_room_on_the_disk_stops_no_append(path, watch):
    fs = FaultyFileSystem(path.parent)
    with open_store(path, _fs=fs) as store:
        store.append("a", 0, batch(b"x"))
        watch.poll()
        fs.fault = once(len(fs.operations) + 1, errno.ENOSPC)
        store.append("a", 0, batch(b"x"))
        assert fs.count("write_lock") == 5
    assert watch.poll() == ["a", "b", "c"]


def test_a_lock_file_that_is_emptied_harms_nobody(store, path, watch):
    (path / "forebay.lock").write_bytes(b"")
    store.append("b", 0, batch(b"x"))
    assert "b" in watch.poll()
    store.append("a", 0, batch(b"x"))
    assert watch.poll() == ["a"]
