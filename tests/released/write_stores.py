"""Write the stores that later versions must open: `python -m tests.released.write_stores FILE`.

Run it once for each new format, and keep the older archives as they are.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from sdk import Producer
from storage_local import open_store
from tests.support.forks import die, fork, was_killed
from tests.support.kafka_fake import FakeKafka

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
LAYOUTS = ("partitioned", "commitlog")
START_MS = 1_790_000_000_000
COUNT = 500


def record(number):
    """The value, key, headers, partition, timestamp and tag of a record of `logs`."""
    value = None if number % 50 == 7 else b"line %d " % number * (1 + number % 9)
    key = None if number % 3 == 0 else b"key-%d" % (number % 10)
    return value, key, [("n", b"%d" % number)], number % 2, START_MS + number, "AB"[number % 4 // 2]


def send_logs(producer, numbers):
    for number in numbers:
        *arguments, tag = record(number)
        producer.send("logs", *arguments, tag=tag)


def write_store(path, layout):
    with open_store(path, layout=layout) as store:
        store.create_topic("logs", 2, segment_bytes=6000)
        store.create_topic("trimmed", segment_bytes=100, retention_bytes=100)
        store.create_topic("deleted")
    for turn, codec in enumerate(CODECS):
        with Producer(path, compression_type=codec, batch_size=1000) as producer:
            send_logs(producer, range(100 * turn, 100 * turn + 100))
    with Producer(path, batching=False) as producer:
        for number in range(4):
            for topic in ("trimmed", "deleted", "orders"):
                producer.send(topic, b"%d" % number).result()
    with open_store(path) as store:
        store.delete_topic("deleted")
        with store.reader("billing", "orders", retry_delays_ms=[3000]) as reader:
            for message in reader:
                if message.value == b"1":
                    reader.reject(message)
                    break

    def leave_unfinished():
        producer = Producer(path, linger_ms=60_000, compression_type="lz4")
        producer.send("later", b"overdue", delay_ms=3000)
        producer.send("later", b"in a century", delay_ms=100 * 365 * 86_400_000)
        half = producer.send_half("halves", b"undecided")
        send_logs(producer, range(COUNT, COUNT + 10))
        assert half
        die()

    assert was_killed(fork(leave_unfinished))


def fake_kafka():
    kafka = FakeKafka()
    kafka.id = "always the same cluster"
    return kafka


def write_spool(path):
    with fake_kafka() as kafka, Producer(kafka.target, spool=path, num_partitions=1) as producer:
        producer.send("t", b"forwarded", partition=0)
        producer.wait_forwarded(30)
        kafka.down()
        producer.send("t", b"spooled", partition=0)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "x:xz") as archive:
        for layout in LAYOUTS:
            write_store(Path(scratch, layout), layout)
        write_spool(Path(scratch, "spool"))
        for name in (*LAYOUTS, "spool"):
            archive.add(Path(scratch, name), name, filter=anonymous)
