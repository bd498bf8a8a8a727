import errno
import os
import signal
import subprocess
import sys
import time

import anyio
import pytest

from sdk import AsyncProducer, Producer
from sdk.errors import (
    BufferFullError,
    InvalidValueError,
    TargetError,
    UndeliveredError,
    WaitTimeoutError,
)
from sdk.routing.murmur2 import partition_for_key
from sdk.transport.spool import service, transport
from sdk.transport.spool.directory import SpoolDirectory
from tests.support.command import forebay
from tests.support.kafka import wait_until
from tests.support.kafka_fake import QUICK, numbered


@pytest.fixture
def spooled(fake, tmp_path):
    return lambda **options: Producer(fake.target, spool=tmp_path / "spool", **QUICK | options)


def run_script(script, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "if True:" + script, *map(str, arguments)]
    return subprocess.run(command, env=environment, timeout=60).returncode


def test_records_ride_out_an_outage_and_the_backlog_shows(fake, spooled):
    fake.down()
    with spooled(batch_size=200) as producer:
        deliveries = [producer.send("t", value) for value in numbered(500)]
        producer.flush()
        assert deliveries[-1].result(0).offset is None
        time.sleep(0.02)
        metrics = producer.metrics()
        assert metrics["spool-backlog-records"] == 500
        assert 20 <= metrics["spool-backlog-age-ms"] < 120_000 and metrics["spool-bytes"] > 5000
        with pytest.raises(WaitTimeoutError, match=r"500 record\(s\) are still in the spool"):
            producer.wait_forwarded(timeout=0.05)
        fake.up()
        producer.wait_forwarded(60)
        assert fake.values("t") == numbered(500)
    metrics = producer.metrics()
    assert [
        metrics[f"spool-{name}"] for name in ("backlog-records", "backlog-age-ms", "bytes")
    ] == [0] * 3


def test_an_async_producer_can_wait_for_the_cluster_too(fake, tmp_path):
    async def main():
        async with AsyncProducer(fake.target, spool=tmp_path) as producer:
            await producer.send("t", b"v")
            await producer.wait_forwarded(60)
            assert fake.values("t") == [b"v"]

    anyio.run(main)


def test_close_leaves_a_backlog_to_the_next_producer_and_says_so(fake, spooled, caplog):
    fake.down()
    with spooled() as producer:
        producer.send("t", b"0")
    assert "1 record(s) wait in" in caplog.text
    fake.up()
    with spooled() as producer:
        producer.send("t", b"1")
    assert fake.values("t") == numbered(2)


@pytest.mark.slow
def test_close_lets_other_partitions_catch_up_while_one_is_stuck(fake, spooled, monkeypatch):
    monkeypatch.setattr(transport, "_CLOSE_TIMEOUT_IF_FAILING", 2)
    fake.topic_errors["forbidden"] = 29
    with spooled(batching=False) as producer:
        producer.send("forbidden", b"v")

        def is_stuck():
            with pytest.raises(WaitTimeoutError) as caught:
                producer.wait_forwarded(0.05)
            return "TOPIC_AUTHORIZATION_FAILED" in str(caught.value)

        producer.flush()
        wait_until(is_stuck, "the refusal")
        fake.throttle_ms = 20
        for value in numbered(20):
            producer.send("t", value)
    assert fake.values("t") == numbered(20)


@pytest.mark.slow
def test_close_meets_its_timeout_while_the_cluster_stalls(fake, spooled):
    producer = spooled()
    fake.holding = True
    producer.send("t", b"v").result(30)
    producer.close(timeout=0)
    assert producer.metrics()["spool-backlog-records"] == 1


def test_keys_are_placed_by_the_clusters_count_which_is_kept_for_starting_offline(fake, spooled):
    fake.default_leaders = [0] * 5
    keys = numbered(20)
    expected = [partition_for_key(key, 5) for key in keys]
    for go_down in (fake.down, lambda: None):
        with spooled(num_partitions=2) as producer:
            deliveries = [producer.send("t", key=key) for key in keys]
        assert [delivery.result().partition for delivery in deliveries] == expected
        go_down()


def test_a_full_spool_pushes_back_and_then_drains(fake, spooled):
    fake.down()
    cap, sent = 1 << 16, []
    with spooled(spool_max_bytes=cap, buffer_memory=1 << 16, max_block_ms=200) as producer:
        with pytest.raises(BufferFullError):
            while True:
                value = os.urandom(500)
                producer.send("t", value)
                sent.append(value)
        wait_until(lambda: producer.metrics()["spool-bytes"] > cap // 2, "the spool to fill")
        assert producer.metrics()["spool-bytes"] <= cap
        fake.up()
        producer.wait_forwarded(60)
    assert fake.values("t") == sent


def test_a_record_that_expires_before_a_full_spool_says_why(fake, spooled, time_out):
    fake.down()
    with spooled(spool_max_bytes=1 << 16) as producer:
        producer.send("t", bytes(70_000)).result(30)
        delivery = producer.send("t", b"v")
        time_out(producer, after="spool_max_bytes")
        assert "spool_max_bytes" in str(delivery.exception(30))


def test_waiting_tells_once_of_records_that_kafka_refused(fake, spooled, caplog):
    fake.max_message_bytes = 500
    with spooled(batching=False) as producer:
        for value in (b"0", bytes(600), b"1"):
            producer.send("t", value)
        with pytest.raises(UndeliveredError, match=r"1 record was .*spool/refused"):
            producer.wait_forwarded(60)
        producer.wait_forwarded(60)
        assert producer.metrics()["spool-refused-total"] == 1
    assert "MESSAGE_TOO_LARGE" in caplog.text
    assert fake.values("t") == numbered(2)


def test_another_producer_takes_over_the_forwarding(fake, spooled):
    with spooled() as first:
        first.send("t", b"0")
        first.wait_forwarded(60)
        with spooled() as second:
            second.send("t", b"1")
            second.wait_forwarded(60)
            first.close()
            second.send("t", b"2")
            second.wait_forwarded(60)
    assert fake.values("t") == numbered(3)


def test_what_send_accepted_survives_a_kill(fake, tmp_path):
    script = """
        import os, sys, sdk
        producer = sdk.Producer(sys.argv[1], spool=sys.argv[2], linger_ms=60_000)
        for number in range(100):
            producer.send("t", str(number))
        os.kill(os.getpid(), 9)
    """
    assert run_script(script, fake.target, tmp_path) == -signal.SIGKILL
    assert not fake.values("t")
    forebay("forward", tmp_path, fake.target)
    assert fake.values("t") == numbered(100)


@pytest.mark.slow
def test_a_forked_child_shares_the_spool_and_leaves_its_parent_forwarding(fake, tmp_path):
    script = """
        import os, sys, sdk
        producer = sdk.Producer(sys.argv[1], spool=sys.argv[2])
        producer.send("t", "0")
        producer.wait_forwarded()
        if not os.fork():
            producer.send("t", "1")
            producer.wait_forwarded()
            sys.exit()
        os.wait()
        producer.send("t", "2")
        producer.close()
    """
    assert run_script(script, fake.target, tmp_path) == 0
    assert fake.values("t") == numbered(3)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"acks": 1}, "needs idempotence"),
        ({"retention_ms": 5}, "spool_max_bytes"),
        ({"spool_max_bytes": 5}, "spool_max_bytes"),
    ],
)
def test_options_that_would_break_the_promise_are_refused(spooled, options, complaint):
    with pytest.raises(InvalidValueError, match=complaint):
        spooled(**options)


def test_a_spool_needs_a_kafka_target_and_a_directory(fake, tmp_path):
    with pytest.raises(InvalidValueError, match="kafka://"):
        Producer(tmp_path, spool=tmp_path)
    with pytest.raises(TargetError, match="is a file"):
        Producer(fake.target, spool=__file__)


def test_a_disk_error_that_ends_each_attempt_to_forward_is_logged(spooled, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(errno.EIO, "cannot save a position")

    monkeypatch.setattr(SpoolDirectory, "save", fail)
    with spooled() as producer:
        producer.send("t", b"v")
        wait_until(lambda: "cannot save a position" in caplog.text, "the warning")
    assert caplog.text.count("cannot save a position") == 1


def test_records_for_one_of_kafkas_own_topics_are_set_aside(fake, spooled):
    fake.script += [17]
    with spooled(linger_ms=60_000) as producer:
        for _ in range(3):
            producer.send("__consumer_offsets", b"v")
        with pytest.raises(UndeliveredError, match="3 x refused by Kafka"):
            producer.wait_forwarded(60)
        with pytest.raises(InvalidValueError, match="its own log"):
            producer.send("__cluster_metadata", b"v")
        producer.send("t", b"v")
        producer.wait_forwarded(60)


def test_records_for_a_name_that_collides_wait_for_the_operator(fake, spooled, caplog, monkeypatch):
    monkeypatch.setattr(service, "_REPORT_AFTER", 0)
    fake.topic_errors["a.b"] = 17
    with spooled() as producer:
        producer.send("a.b", b"v")
        wait_until(lambda: "INVALID_TOPIC_EXCEPTION" in caplog.text, "the warning")
        del fake.topic_errors["a.b"]
        producer.wait_forwarded(60)
    assert fake.values("a.b") == [b"v"]
