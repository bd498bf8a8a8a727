import sys
import threading

import pytest

from sdk import Producer, ProducerError
from tests.support.programs import eventually


def test_callbacks_run_in_order_off_the_sender_and_before_flush_returns(target):
    seen = []
    target.unstalled.clear()
    with Producer(target, batch_size=200) as producer:
        for _ in range(100):
            producer.send("t", b"x").add_done_callback(
                lambda delivery: seen.append((delivery.result().offset, threading.current_thread()))
            )
        target.unstalled.set()
        producer.flush()
        assert [offset for offset, _ in seen] == list(range(100))
        assert {thread.name for _, thread in seen} == {"forebay-callbacks"}


def test_a_callback_on_a_finished_delivery_runs_at_once(target):
    with Producer(target) as producer:
        delivery, seen = producer.send("t", b"x"), []
    delivery.add_done_callback(seen.append)
    assert seen == [delivery]
    with pytest.raises(TypeError, match="fn must be callable"):
        delivery.add_done_callback(None)


def test_a_callback_that_raises_or_blocks_holds_up_no_record(target, caplog):
    release, seen = threading.Event(), []
    target.unstalled.clear()
    with Producer(target) as producer:
        delivery = producer.send("t", b"x")
        for callback in (lambda _: 1 / 0, sys.exit, lambda _: release.wait(60), seen.append):
            delivery.add_done_callback(callback)
        target.unstalled.set()
        delivery.result(30)
        assert producer.send("t", b"y").result(30).offset == 1
        release.set()
    assert seen == [delivery]
    assert "ZeroDivisionError" in caplog.text


def test_a_callback_may_send_flush_and_close(target):
    target.unstalled.clear()
    producer, ended = Producer(target), threading.Event()

    def follow_up(_):
        producer.send("t", b"second")
        producer.flush()
        producer.close()
        ended.set()

    producer.send("t", b"first").add_done_callback(follow_up)
    target.unstalled.set()
    assert ended.wait(30)
    assert target.logs[0] == [b"first", b"second"]


def test_a_call_from_inside_the_producer_raises_or_closes_and_never_hangs(target):
    """As when a signal handler or a finalizer runs while send() holds the lock."""
    producer = Producer(target, linger_ms=60_000)
    producer.send("t", b"x")
    with producer._link.engine.lock:
        with pytest.raises(ProducerError, match="signal handler or finalizer"):
            producer.send("t", b"y")
        producer.close()
    assert target.closed.wait(30)
    assert target.logs[0] == [b"x"]


def test_no_thread_outlives_close(target):
    before = set(threading.enumerate())
    target.unstalled.clear()
    with Producer(target) as producer:
        producer.send("t", b"x").add_done_callback(lambda _: None)
        target.unstalled.set()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_flush_that_interrupts_a_send_while_it_compresses_does_not_hang(target):
    """A signal that arrives during compression is handled right there, outside the lock."""
    producer, flushed = Producer(target, compression_type="gzip"), []
    producer.send("t", b"first").result(30)
    target.submitted.clear()
    target.unstalled.clear()

    def interrupt(_, event, function):
        if event == "c_return" and "compress" in function.__name__ and not flushed:
            target.unstalled.set()
            producer.flush(20)
            flushed.append(True)

    producer.send("t", b"stalls")
    assert target.submitted.wait(30)
    sys.setprofile(interrupt)
    try:
        for _ in range(8):
            producer.send("t", bytes(20_000))
    finally:
        sys.setprofile(None)
        target.unstalled.set()
    producer.close()
    assert flushed
    assert target.logs[0][2:] == [bytes(20_000)] * 8
