"""A spool that is deleted, emptied, moved or replaced while it is open."""

import shutil
from contextlib import contextmanager

import pytest

from sdk import Producer
from sdk.errors import DeliveryError, TargetError, UndeliveredError
from sdk.transport.spool import unforwarded
from storage_local import open_store
from tests.support.command import started
from tests.support.kafka import wait_until
from tests.support.kafka_fake import IGNORE, QUICK, FakeKafka
from tests.support.rocketmq_fake import FakeCluster
from tests.support.spool import numbers
from tests.support.store import fill

GONE = "deleted, moved or replaced"


def empty(spool):
    for path in sorted(spool.iterdir()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def move(spool):
    spool.rename(spool.with_name("aside"))


every_way = pytest.mark.parametrize("remove", [shutil.rmtree, empty, move])


class RocketMQ(FakeCluster):
    def __init__(self):
        super().__init__(brokers=["a"])
        self.create_topic("t", queues=1)

    def values(self, topic):
        return [message.body for message in self.read(topic)]

    def down(self):
        self.brokers["a"].stop()


@pytest.fixture(params=[FakeKafka, RocketMQ])
def cluster(request):
    with request.param() as running:
        yield running


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@contextmanager
def backlog(cluster, spool):
    """Yield a producer with three records that cannot be forwarded."""
    with Producer(cluster.target, spool=spool, **QUICK) as producer:
        producer.send("t", b"forwarded")
        producer.wait_forwarded(60)
        cluster.down()
        for _ in range(3):
            producer.send("t", b"waiting")
        producer.flush()
        yield producer


def assert_refuses(producer, topic="t"):
    with pytest.raises((TargetError, DeliveryError), match=GONE):
        producer.send(topic, b"late").result(60)


@every_way
@pytest.mark.parametrize("journal", [True, False])
def test_the_old_producer_stays_out_of_a_new_spool(cluster, spool, remove, journal):
    with type(cluster)() as other, Producer(cluster.target, spool=spool, journal=journal) as old:
        old.send("t", b"old")
        old.wait_forwarded(60)
        remove(spool)
        with Producer(other.target, spool=spool) as new:
            new.send("t", b"first").result(60)
            assert_refuses(old)
            assert_refuses(old, "another")
            new.send("t", b"second")
            new.wait_forwarded(60)
            with pytest.raises(TargetError, match=GONE):
                old.wait_forwarded(60)
        assert (cluster.values("t"), other.values("t")) == ([b"old"], [b"first", b"second"])


def test_a_copy_of_the_spool_has_one_forwarder(cluster, spool):
    with Producer(cluster.target, spool=spool) as old:
        old.send("t", b"old")
        old.wait_forwarded(60)
        move(spool)
        shutil.copytree(spool.with_name("aside"), spool)
        with Producer(cluster.target, spool=spool) as new:
            assert_refuses(old)
            new.send("t", b"new")
            new.wait_forwarded(60)
    assert cluster.values("t") == [b"old", b"new"]


@every_way
def test_the_old_producer_makes_no_store_in_its_place(fake, spool, remove):
    with Producer(fake.target, spool=spool) as old:
        old.send("t", b"old")
        old.wait_forwarded(60)
        remove(spool)
        assert_refuses(old)
        assert_refuses(old, "another")
    assert not list(spool.rglob("*"))
    with Producer(fake.target, spool=spool) as new:
        new.send("t", b"new")
    assert fake.values("t") == [b"old", b"new"]
    assert not spool.stat().st_mode & 0o077


@pytest.mark.parametrize("name", ["forebay.lock", "spool/users.lock", "spool/forwarder.lock"])
def test_a_producer_whose_lock_keeps_nobody_out_stops(fake, spool, name):
    with Producer(fake.target, spool=spool) as old:
        old.send("t", b"old")
        old.wait_forwarded(60)
        (spool / name).unlink()
        with pytest.raises(TargetError, match=GONE):
            old.wait_forwarded(60)
        assert_refuses(old)
        with Producer(fake.target, spool=spool) as new:
            new.send("t", b"new")
    assert fake.values("t") == [b"old", b"new"]


@every_way
def test_wait_forwarded_raises_for_records_that_went_with_the_spool(cluster, spool, remove, caplog):
    with backlog(cluster, spool) as producer:
        remove(spool)
        wait_until(lambda: "3 record(s) may never be forwarded" in caplog.text, "the warning")
        assert producer.metrics()["spool-backlog-records"] == 3
        with pytest.raises(UndeliveredError, match="3 records were not delivered"):
            producer.wait_forwarded(60)
        with pytest.raises(TargetError, match=GONE):
            producer.wait_forwarded(60)


def test_close_raises_for_them_too_and_a_moved_spool_still_has_them(fake, spool):
    with pytest.raises(UndeliveredError, match=f"3 records.*{GONE}"), backlog(fake, spool):
        move(spool)
    fake.up()
    with Producer(fake.target, spool=spool.with_name("aside")) as producer:
        producer.wait_forwarded(60)
    assert fake.values("t") == [b"forwarded", *[b"waiting"] * 3]


def delete_log(spool):
    (spool / "t-0").rename(spool.with_name("t-0"))


def delete_topic(spool):
    with open_store(spool) as store:
        store.delete_topic("t")


def empty_log(spool):
    empty(spool / "t-0")


@pytest.mark.parametrize("remove", [delete_log, empty_log, delete_topic])
def test_wait_forwarded_raises_for_records_that_went_with_their_log(fake, spool, remove):
    with backlog(fake, spool) as producer:
        remove(spool)
        with pytest.raises(UndeliveredError, match=r"^3 records.*t-0.* was deleted"):
            producer.wait_forwarded(60)


@pytest.mark.parametrize("remove", [empty_log, delete_topic])
def test_later_records_do_not_hide_the_loss(fake, spool, remove, monkeypatch):
    monkeypatch.setattr(unforwarded.Unforwarded, "check_if_due", lambda _: None)
    with backlog(fake, spool) as producer:
        remove(spool)
        producer.send("t", b"more").result(60)
        fake.up()
        wait_until(lambda: b"more" in fake.values("t"), "the later record")
        with pytest.raises(UndeliveredError, match=r"^3 records.*t-0 was deleted"):
            producer.wait_forwarded(60)
        producer.wait_forwarded(60)


def test_a_log_that_goes_first_is_made_again_only_by_the_next_producer(fake, spool):
    with Producer(fake.target, spool=spool, **QUICK) as old:
        old.send("t", b"old")
        old.wait_forwarded(60)
        delete_log(spool)
        assert_refuses(old)
    assert not (spool / "t-0").exists()
    with Producer(fake.target, spool=spool) as new:
        new.send("t", b"new")
    assert fake.values("t") == [b"old", b"new"]


@pytest.mark.slow
@every_way
def test_a_follower_moves_to_the_new_spool(cluster, spool, remove):
    Producer(cluster.target, spool=spool).close()
    with open_store(spool) as store:
        fill(store, 1)
    with started("forward", spool, cluster.target, "--follow") as process:
        wait_until(lambda: len(cluster.values("t")) == 2, "the backlog")
        remove(spool)
        assert any(b"waiting for a producer" in line for line in process.stderr)
        Producer(cluster.target, spool=spool).close()
        with open_store(spool) as store:
            fill(store, 2)
        wait_until(lambda: len(cluster.values("t")) >= 6, "the new spool's records")
    assert numbers(cluster.values("t")) == [0, 1, 0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--rebind"]])
def test_a_follower_refuses_a_new_spool_of_another_cluster(fake, spool, flags):
    Producer(fake.target, spool=spool).close()
    with open_store(spool) as store:
        fill(store, 1)
    with FakeKafka() as other, started("forward", spool, fake.target, "-f", *flags) as process:
        wait_until(lambda: len(fake.values("t")) == 2, "the backlog")
        move(spool)
        other.down()
        with Producer(other.target, spool=spool, **QUICK) as producer:
            producer.send("t", b"for the other")
        assert process.wait(60) == 1 and b"belongs to the cluster" in process.stderr.read()
    assert len(fake.values("t")) == 2


@pytest.mark.slow
def test_forward_fails_if_the_spool_goes_before_its_records(fake, spool):
    with backlog(fake, spool):
        pass
    fake.script += [IGNORE]
    fake.up()
    with started("forward", spool, fake.target) as process:
        wait_until(lambda: not fake.script, "the first request")
        move(spool)
        assert process.wait(60) == 1 and GONE.encode() in process.stderr.read()
