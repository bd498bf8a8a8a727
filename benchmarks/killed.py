"""How many of 10,000 accepted records arrive when the sender is killed at once (linger 100 ms).

Forebay writes to its embedded store; the Kafka clients write to librdkafka's mock on loopback.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .harness import argument_parser, print_table, repeated, sample_lines
from .mock_broker import mock_broker, stored_count

CLIENTS = ("Forebay", "Forebay, journal=False", "confluent-kafka", "kafka-python", "aiokafka")
_LINGER_MS = 100


def _send_and_die(client: str, target: str, values: list[bytes]) -> None:
    """Each client first delivers one record, so that it is connected."""

    def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    async def with_aiokafka() -> None:
        from aiokafka import AIOKafkaProducer

        async with AIOKafkaProducer(bootstrap_servers=target, linger_ms=_LINGER_MS) as producer:
            await producer.send_and_wait("logs", b"connect")
            for value in values:
                await producer.send("logs", value)
            die()

    if client == "aiokafka":
        asyncio.run(with_aiokafka())
    elif client == "confluent-kafka":
        import confluent_kafka

        theirs = confluent_kafka.Producer({"bootstrap.servers": target, "linger.ms": _LINGER_MS})
        theirs.list_topics("logs", timeout=30)
        send, flush = theirs.produce, theirs.flush
    elif client == "kafka-python":
        from kafka import KafkaProducer

        other = KafkaProducer(bootstrap_servers=target, api_version=(2, 1), linger_ms=_LINGER_MS)
        send, flush = other.send, other.flush
    else:
        from sdk import Producer

        ours = Producer(target, linger_ms=_LINGER_MS, journal=client == "Forebay")
        send, flush = ours.send, ours.flush  # type: ignore[assignment]
    send("logs", b"connect")
    flush()
    for value in values:
        send("logs", value)
    die()


def _survivors(client: str) -> int:
    def kill(target: str) -> None:
        command = [sys.executable, "-m", "benchmarks.killed", *sys.argv[1:]]
        if subprocess.run([*command, "--victim", client, target]).returncode != -signal.SIGKILL:
            raise RuntimeError(f"{client} did not get as far as its kill")

    if client.startswith("Forebay"):
        from storage_local import open_store

        with tempfile.TemporaryDirectory() as directory:
            kill(directory)
            with open_store(Path(directory)) as store:
                store.finish_journals()
                return store.end_offset("logs", 0) - 1
    with mock_broker(logs=1) as address:
        kill(address)
        time.sleep(0.2)  # for what was already in the socket
        return stored_count(address, "logs") - 1


def main() -> None:
    parser = argument_parser(__doc__, records=10_000)
    parser.add_argument("--victim", nargs=2, help="for the benchmark's own use")
    arguments = parser.parse_args()
    if arguments.victim:
        client, target = arguments.victim
        _send_and_die(client, target, repeated(sample_lines(arguments.input), arguments.records))
    counts = {client: [_survivors(client) for _ in range(arguments.runs)] for client in CLIENTS}
    rows = [[client, f"{min(found):,}", f"{max(found):,}"] for client, found in counts.items()]
    print_table([f"Of {arguments.records:,} records, stored", "fewest", "most"], rows)


if __name__ == "__main__":
    main()
