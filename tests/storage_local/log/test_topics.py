"""Opening a directory, topics and their settings, and retention, on every layout."""

import json
import os
import pickle
import time
from pathlib import Path

import pytest

from sdk import Producer
from sdk.transport.spool.directory import BLANK, Position, SpoolDirectory
from storage_local import (
    DamageError,
    InvalidArgumentError,
    OffsetGoneError,
    StoreError,
    TopicExistsError,
    UnknownTopicError,
    open_store,
)
from storage_local.forwarding import fingerprint
from storage_local.io.fs import SECONDS_IN_PLACE
from tests.support.programs import run
from tests.support.store import T0, batch, fill, log_files, numbered, offsets, stored


def test_a_file_is_not_a_store(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StoreError, match="is a file"):
        open_store(tmp_path / "file")
    with pytest.raises(StoreError, match="Not a directory"):
        open_store(tmp_path / "file/below")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("bad", ["", None, 7, "a\0b"])
def test_a_path_must_be_one(bad):
    with pytest.raises(InvalidArgumentError, match="path"):
        open_store(bad)


def test_only_a_writer_creates_anything(path):
    with pytest.raises(StoreError, match="no store at"):
        open_store(path, create=False)
    path.mkdir()
    with open_store(path) as store:
        assert store.topics() == []
    assert list(path.iterdir()) == []


def test_a_store_keeps_its_layout_and_refuses_a_newer_format(store, path, layout):
    assert open_store(path).layout == layout
    assert json.loads((path / "forebay.json").read_text()) == {"format": 1, "layout": layout}
    (path / "forebay.json").write_text(json.dumps({"format": 4, "layout": layout}))
    with pytest.raises(StoreError, match="has format 4"):
        open_store(path)


def test_a_store_stays_put_when_the_process_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_store("a/b") as store:
        monkeypatch.chdir(tmp_path / "a")
        fill(store, 1)
    assert stored(tmp_path / "a/b") == [0, 1]


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../x", "a/b", "a\0", "a\n", "é", "x" * 250, "%DLQ%", "%X%g", b"t", None],
)
def test_a_bad_topic_name_is_refused_everywhere(store, name):
    calls = (store.create_topic, store.ensure_topic, store.topic, store.delete_topic)
    for call in (*calls, lambda n: store.append(n, 0, batch(b"a")), lambda n: store.read(n, 0)):
        with pytest.raises(InvalidArgumentError, match="topic") as error:
            call(name)
        assert str(error.value).isprintable()


def test_odd_but_valid_names_stay_apart(store, path):
    names = ["%DLQ%g", "%RETRY%g", "...", "a", "a-0", "a.json", "draft", "journal", "x" * 249]
    for name in names:
        fill(store, 1, topic=name)
    for other in ("journal", "spool", "readers"):
        (path / other).mkdir(exist_ok=True)
    assert [topic.name for topic in store.topics()] == names
    store.delete_topic("a")
    assert all(stored(path, name) == [0, 1] for name in names if name != "a")


@pytest.mark.parametrize(
    "settings",
    [{"num_partitions": 0}, {"segment_bytes": 2**31}, {"retention_ms": "1"}, {"id": "x"}],
)
def test_a_bad_setting_is_named(store, settings):
    with pytest.raises(InvalidArgumentError, match=next(iter(settings))):
        store.create_topic("t", **settings)
    assert store.topics() == []


def test_a_topic_keeps_its_own_settings(store, reopen):
    made = store.create_topic("t", 3, segment_bytes=5000)
    assert (made.num_partitions, made.segment_bytes, made.retention_ms) == (3, 5000, -1)
    with reopen() as other:
        assert other.ensure_topic("t", 8, segment_bytes=1) == other.topic("t") == made
        with pytest.raises(TopicExistsError):
            other.create_topic("t")


def test_partitions_can_be_added_but_not_removed(store, reopen):
    fill(store, 1)
    with reopen() as other:
        assert other.add_partitions("t", 4).num_partitions == 4
    fill(store, 1, partition=2)
    assert store.topic("t").num_partitions == 4
    with pytest.raises(InvalidArgumentError, match="shrink"):
        store.add_partitions("t", 3)


def test_a_deleted_topic_starts_again_for_every_writer(store, reopen, path):
    fill(store, 3)
    cursor = store.cursor("t", 0)
    assert cursor.poll()
    with reopen() as other:
        other.delete_topic("t")
        with pytest.raises(UnknownTopicError):
            other.delete_topic("t")
    assert store.topics() == []
    with pytest.raises(UnknownTopicError):
        cursor.poll()
    fill(store, 1)
    with pytest.raises(UnknownTopicError):
        cursor.poll()
    assert stored(path) == [0, 1]


def test_a_writer_whose_directory_was_replaced_joins_the_new_one(store, reopen, path):
    fill(store, 3)
    os.rename(path, path.with_name("old"))
    with reopen() as other:
        fill(other, 1)
    time.sleep(SECONDS_IN_PLACE)
    fill(store, 1, first=2)
    assert stored(path) == [0, 1, 2, 3]


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(DamageError("file", 7, "bad")))
    assert (error.path, error.position, str(error)) == (
        "file",
        7,
        "file: damage at position 7: bad",
    )


def test_nothing_is_deleted_unasked(store, path):
    store.create_topic("t", segment_bytes=500)
    end = fill(store, 20)
    assert store.apply_retention(now_ms=2**62) == 0
    assert stored(path) == list(range(end))


def test_retention_by_size_keeps_at_least_that_much(store, path):
    store.create_topic("t", segment_bytes=1000, retention_bytes=3000)
    end = fill(store, 100)
    store.apply_retention()
    start = store.start_offset("t", 0)
    assert 3000 <= store.size("t", 0) < 4000
    assert stored(path) == list(range(start, end))
    with pytest.raises(OffsetGoneError, match=f"oldest kept is {start}"):
        list(store.read("t", 0, start - 1))
    assert store.offset_for_time("t", 0, 0) == start
    assert not store.verify().findings


def test_retention_by_time_can_empty_a_partition_but_keeps_its_offsets(store, reopen, path):
    store.create_topic("t", segment_bytes=1000)
    end = fill(store, 30)
    store.configure_topic("t", retention_ms=100)
    assert store.apply_retention(now_ms=T0 + 100) == 0
    assert store.apply_retention(now_ms=T0 + 140) > 0
    assert 0 < stored(path)[0] <= 40
    with reopen() as other:
        other.apply_retention(now_ms=T0 + 1000)
    assert stored(path) == []
    assert store.start_offset("t", 0) == store.end_offset("t", 0) == end
    fill(store, 1, first=end)


def test_retention_in_any_process_spares_what_a_spool_has_not_forwarded(store, path):
    topic = store.create_topic("t", segment_bytes=500, retention_ms=1)
    with open_store(path) as forwarders:
        spool = SpoolDirectory(forwarders)
        spool.create(1 << 20)
        spool.reserve_positions(topic)
    file = Path(spool.slot("t", 0)[0])
    end = fill(store, 30)  # its rolls apply retention too

    def kept_with(position):
        file.write_bytes(position) if position else file.unlink()
        store.apply_retention()
        return stored(path)

    ours, earlier = fingerprint(topic.id), fingerprint("an earlier topic")
    for doubtful in (BLANK, None, Position(earlier, end).to_bytes(), b"?" * len(BLANK)):
        assert kept_with(doubtful) == list(range(end))
    assert 0 < kept_with(Position(ours, 25).to_bytes())[0] <= 25
    assert kept_with(Position(ours, end).to_bytes()) == []


def test_a_reader_overtaken_by_retention_is_told(store):
    store.create_topic("t", segment_bytes=500)
    fill(store, 30)
    records = store.read("t", 0)
    next(records)
    store.configure_topic("t", retention_bytes=500)
    store.apply_retention()
    with pytest.raises(OffsetGoneError):
        offsets(records)


def test_a_clock_that_jumps_back_changes_no_order_and_deletes_nothing(store):
    now = time.time_ns() // 1_000_000
    store.create_topic("t", segment_bytes=200, retention_ms=3_600_000)
    for n, timestamp in enumerate((now, 0, now + 10**9, 5, now)):
        store.log.append_many([("t", 0, [numbered(2 * n, 2, timestamp=timestamp)])])
    assert store.apply_retention() == store.apply_retention(now_ms=0) == 0
    assert offsets(store.read("t", 0)) == list(range(10))


DAY = 24 * 3_600_000


@pytest.mark.parametrize("at", [0, 5])
def test_a_record_from_the_future_does_not_stop_retention(store, at):
    now = time.time_ns() // 1_000_000
    store.create_topic("t", segment_bytes=500, retention_ms=DAY)
    for number in range(20):
        store.append("t", 0, batch(b"x" * 50, timestamp=now + 90 * DAY * (number == at)))
    assert store.apply_retention(now_ms=now + DAY // 2) == 0
    store.apply_retention(now_ms=now + 2 * DAY)
    assert store.start_offset("t", 0) == 20


@pytest.mark.parametrize("reopens", [False, True])
def test_a_record_from_the_future_does_not_keep_its_segment_open(reopen, path, reopens):
    now, store = time.time_ns() // 1_000_000, reopen()
    store.create_topic("t", segment_ms=DAY)
    for days in (90, -3.0, -2.6, -2.2, -1.8):
        store.append("t", 0, batch(bytes(5000), timestamp=now + int(days * DAY)))
        if reopens:
            store.close()
            store = reopen()
    files = [found.path for found in store.read_batches("t", 0)]
    assert files[0] == files[-2] != files[-1]
    store.close()


def test_records_from_the_future_among_others_do_not_each_start_a_segment(store, path):
    now = time.time_ns() // 1_000_000
    for number in range(20):
        store.append("t", 0, batch(b"x", timestamp=now + 90 * DAY * (number % 2)))
    assert len(log_files(path)) == 1


@pytest.mark.parametrize("made_by", ["producer", "operator"])
def test_a_topic_deleted_under_a_producer_comes_back_as_it_was(store, path, made_by):
    settings = {"num_partitions": 8, "retention_ms": DAY, "segment_bytes": 1 << 20}
    if made_by == "operator":
        store.create_topic("t", **settings)
    with Producer(path, **(settings if made_by == "producer" else {})) as producer:
        producer.send("t", b"old", partition=0).result(30)
        store.delete_topic("t")
        assert producer.send("t", b"new", partition=1).result(30).offset == 0
    assert {name: getattr(store.topic("t"), name) for name in settings} == settings


def test_a_topic_that_a_dead_producers_journal_brings_back_has_its_settings(store, path):
    program = """
        from storage_local import open_store
        producer = Producer(path, num_partitions=8, retention_ms=10**9, linger_ms=60_000)
        producer.send("t", b"old", partition=0)
        producer.flush()
        producer.send("t", b"new", partition=1)
        open_store(path).delete_topic("t")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run(program, path).returncode == -9
    assert store.finish_journals() == 1
    assert (store.topic("t").num_partitions, store.topic("t").retention_ms) == (8, 10**9)
    assert os.listdir(path / "journal") == []
