"""metrics() and its Prometheus collector. On the manual clock, every figure is exact."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from sdk import AsyncProducer, Producer
from sdk.prometheus import ProducerCollector
from sdk.testing import MemoryTarget


@pytest.fixture
def target():
    with MemoryTarget() as target:
        yield target


def causes(producer):
    figures = producer.metrics()
    return [figures[f"batch-{cause}-total"] for cause in ("full", "linger", "flush", "memory")]


def scrape(producers):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(ProducerCollector(producers))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_each_batch_is_counted_under_the_reason_that_it_left(target):
    producer = Producer(target, batch_size=1000, buffer_memory=2000)
    producer.send("a", bytes(1000)).result()
    assert causes(producer) == [1, 0, 0, 0]
    producer.send("a", b"x").result()
    assert causes(producer) == [1, 1, 0, 0]
    producer.send("a", b"x")
    producer.flush()
    assert causes(producer) == [1, 1, 1, 0]
    producer.send("a", b"x")
    producer.send("b", b"there is room for only one batch")
    assert causes(producer) == [1, 1, 1, 1]


def test_the_figures_agree_with_what_the_target_saw(target):
    producer = Producer(target, compression_type="lz4", linger_ms=10)
    target.set_latency(ms=3)
    for count in (10, 30):
        for _ in range(count):
            producer.send("t", bytes(100))
        target.advance(ms=50)
    sizes = [batch.size for batch in target.batches()]
    expected = {
        "record-send-total": 40,
        "records-per-batch-avg": 20,
        "byte-total": sum(sizes),
        "batch-size-avg": sum(sizes) / 2,
        "batch-size-max": max(sizes),
        "compression-rate-avg": sum(sizes) / (2 * 61 + 40 * 109),
        "record-queue-time-avg": 10,
        "request-latency-avg": 3,
        "buffer-available-bytes": 32 << 20,
    }
    assert {name: producer.metrics()[name] for name in expected} == pytest.approx(expected)

    target.fail_next(2)
    target.fail_next(retriable=False)
    assert producer.send("t", b"x").exception() is not None
    assert [producer.metrics()[f"record-{kind}-total"] for kind in ("retry", "error")] == [2, 1]


def test_the_size_limit_is_a_given_batch_size(target):
    producer = Producer(target, batch_size=1000)
    producer.send("t", bytes(5000)).result()
    assert producer.metrics()["batch-size-limit"] == 1000
    assert scrape(producer)["forebay_batch_size_limit", "default"] == 1000


def test_the_size_limit_follows_the_busiest_topic_up_and_down(fake):
    with Producer(fake.target) as producer:
        producer.send("busy", b"x").result()
        assert producer.metrics()["batch-size-limit"] == 16 << 10
        fake.holding = True
        for _ in range(4000):
            producer.send("busy", bytes(1000))
        fake.holding = False
        producer.flush()
        producer.send("quiet", b"x").result()
        assert producer.metrics()["batch-size-limit"] >= 256 << 10
        for _ in range(10):
            producer.send("busy", b"x").result()
        assert producer.metrics()["batch-size-limit"] == 16 << 10


def test_batches_that_end_nearly_empty_do_not_raise_the_size_limit(fake, tmp_path):
    with Producer(fake.target, spool=tmp_path / "spool") as producer:
        partition = producer.send("t", b"x", key=b"k").result().partition
        for number in range(1000):  # in a spool, the two kinds cannot share a batch
            producer.send("t", b"x", key=b"k", partition=partition if number % 2 else None)
        producer.flush()
        metrics = producer.metrics()
    assert metrics["batch-total"] == 1001
    assert (metrics["batch-full-total"], metrics["batch-size-limit"]) == (0, 16 << 10)


def test_an_async_producer_shows_the_size_limit(fake):
    async def send_one():
        async with AsyncProducer(fake.target) as producer:
            await (await producer.send("t", b"x"))
            return producer.metrics()

    assert asyncio.run(send_one())["batch-size-limit"] == 16 << 10


def test_prometheus_gets_counters_labels_and_seconds(target):
    orders, logs = Producer(target, linger_ms=20), Producer(target)
    for _ in range(2):
        orders.send("t", b"x").result()
    samples = scrape({"orders": orders, 'lo"gs\n': logs, "not started": AsyncProducer(target)})
    assert samples["forebay_record_send_total", "orders"] == 2
    assert samples["forebay_record_send_total", 'lo"gs\n'] == 0
    assert samples["forebay_batch_closed_total", "linger", "orders"] == 2
    assert samples["forebay_record_queue_time_seconds_count", "orders"] == 2
    assert samples["forebay_record_queue_time_seconds_sum", "orders"] == pytest.approx(0.04)
    assert samples["forebay_record_queue_time_max_seconds", "orders"] == pytest.approx(0.02)
    assert scrape(logs)["forebay_buffer_total_bytes", "default"] == 32 << 20
