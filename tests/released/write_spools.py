"""Write the spools in `format-1-spools.tar.xz`. Run it in a checkout of the release that had them:

python -m tests.released.write_spools ARCHIVE
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

from sdk import Producer, UndeliveredError
from tests.released.write_stores import anonymous, fake_kafka
from tests.support.forks import die, fork, was_killed
from tests.support.kafka import wait_until
from tests.support.kafka_fake import IGNORE, SILENCE, numbered

KEYS = numbered(30)


def write_in_doubt(path):
    """Killed with five batches unanswered, of which Kafka has three. `path.log` is Kafka's log."""
    with fake_kafka() as kafka:
        kafka.script += [None, *[SILENCE] * 3, *[IGNORE] * 2]

        def send_and_die():
            producer = Producer(kafka.target, spool=path, batching=False)
            for value in numbered(10):
                producer.send("t", value)
            wait_until(path.with_suffix(".log").exists, "five requests")
            die()

        child = fork(send_and_die)
        wait_until(lambda: not kafka.script, "five requests")
        path.with_suffix(".log").write_bytes(b"".join(kafka.logs["t", 0].batches))
        assert was_killed(child)


def write_offline(path):
    """With a wrong count for one topic, none for another, and a refusal that has been raised."""
    with fake_kafka() as kafka:
        kafka.max_message_bytes = 500
        with Producer(kafka.target, spool=path) as producer, contextlib.suppress(UndeliveredError):
            producer.send("large", bytes(600))
            producer.wait_forwarded(30)
        kafka.down()
        with Producer(kafka.target, spool=path) as producer:
            producer.send("guessed", b"keyless")
        with Producer(kafka.target, spool=path, num_partitions=4) as producer:
            for value in numbered(3):
                for key in KEYS:
                    producer.send("wrong", value, key)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1], "x:xz") as archive:
        write_in_doubt(Path(scratch, "in-doubt"))
        write_offline(Path(scratch, "offline"))
        for name in ("in-doubt", "in-doubt.log", "offline"):
            archive.add(Path(scratch, name), name, filter=anonymous)
