"""A store's directory is emptied, replaced or moved aside while producers have it open."""

import shutil
import time

import pytest

from sdk import Producer, TargetError
from storage_local import open_store
from storage_local.io.fs import SECONDS_IN_PLACE
from tests.support.forks import die, fork, was_killed
from tests.support.programs import stored


def emptied(path):
    for each in path.iterdir():
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def replaced(path):
    shutil.rmtree(path)
    path.mkdir()


def moved_aside(path):
    path.rename(path.with_name("old"))
    path.mkdir()


@pytest.fixture(params=[emptied, replaced, moved_aside])
def displace(request):
    def displace(path):
        request.param(path)
        time.sleep(SECONDS_IN_PLACE)

    return displace


@pytest.fixture
def target(path, layout):
    return path if layout == "partitioned" else f"{layout}:{path}"


def test_old_and_new_producers_share_the_new_store(target, path, displace):
    with Producer(target) as first, Producer(target) as second:
        for producer in (first, second):
            producer.send("t", b"old").result()
        displace(path)
        offsets = [first.send("t", b"0").result().offset, second.send("t", b"1").result().offset]
        with Producer(target) as third:
            for number, producer in enumerate([third, first, second, third], 2):
                offsets.append(producer.send("t", b"%d" % number).result().offset)
    assert offsets == list(range(6))
    assert stored(path) == [b"%d" % number for number in range(6)]
    with open_store(path) as store:
        assert store.verify().findings == []


@pytest.mark.parametrize("is_pending", [False, True])
def test_later_records_survive_a_kill(target, path, displace, is_pending):
    large = bytes(50_000)  # it needs a batch of its own, and a larger journal

    def work():
        producer = Producer(target, linger_ms=100_000)
        producer.send("t", b"first")
        producer.flush()
        if is_pending:
            producer.send("t", b"pending")
        displace(path)
        producer.send("t", large)
        producer.send("t", b"last")
        die()

    assert was_killed(fork(work))
    Producer(target).close()
    assert stored(path) == [b"pending"] * is_pending + [large, b"last"]


def test_nothing_is_accepted_while_the_directory_is_missing(target, path):
    with Producer(target) as producer:
        producer.send("t", b"old")
        producer.flush()
        path.rename(away := path.with_name("away"))
        time.sleep(SECONDS_IN_PLACE)
        with pytest.raises(TargetError, match="No such file"):
            producer.send("t", b"refused")
        away.rename(path)
        producer.send("t", b"new")
    assert stored(path) == [b"old", b"new"]
