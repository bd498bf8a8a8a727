"""librdkafka's mock cluster, on loopback, in a process of its own.

It checks neither CRCs nor sequences and keeps only the newest few megabytes, so it costs the
client under test very little. It proves nothing about encoding.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Consumer, Producer, TopicPartition


@contextmanager
def mock_broker() -> Iterator[str]:
    """Yield the `host:port` of a fresh mock broker."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as mock:
        assert mock.stdout is not None
        yield mock.stdout.readline().strip()


def stored_count(address: str, topic: str) -> int:
    """How many records a broker, mock or real, has taken for a topic."""
    consumer = Consumer({"bootstrap.servers": address, "group.id": "count", "log_level": 0})
    try:
        partitions = consumer.list_topics(topic, timeout=30).topics[topic].partitions
        return sum(
            consumer.get_watermark_offsets(TopicPartition(topic, partition), timeout=30)[1]
            for partition in partitions
        )
    finally:
        consumer.close()


def _serve_until_stdin_closes() -> None:
    owner = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = owner.list_topics(timeout=30).brokers.values()
    print(f"{broker.host}:{broker.port}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve_until_stdin_closes()
