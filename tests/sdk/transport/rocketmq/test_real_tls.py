"""A real name server and broker that enforce mutual TLS."""

import asyncio

import pytest

from sdk import AsyncProducer, Producer
from sdk.errors import ProducerError
from tests.support import maven
from tests.support.rocketmq_cluster import Cluster, mutual_tls

pytestmark = pytest.mark.rocketmq


@pytest.fixture(scope="module")
def secure(certificates, tmp_path_factory):
    jvm = (*maven.LIGHT_JVM, "-Xmx384m", *mutual_tls(certificates))
    with Cluster(tmp_path_factory.mktemp("tls"), ["a"], jvm, port_shift=1000) as started:
        started.create_topic("tls", queues=1)
        yield started


def test_every_kind_of_send_arrives(secure, mutual, eventually, tmp_path):
    async def send_async():
        async with AsyncProducer(secure.target, **mutual) as producer:
            return await (await producer.send("tls", b"async"))

    large = bytes(range(256)) * 3000
    with Producer(secure.target, **mutual) as producer:
        producer.check_connection(60)
        receipts = [producer.send("tls", value).result(60) for value in (b"plain", large)]
        assert producer.send("created", b"v").result(60).offset == 0
    receipts.append(asyncio.run(send_async()))
    with Producer(secure.target, spool=tmp_path, **mutual) as producer:
        receipts.append(producer.send("tls", b"spooled").result(60))
        producer.wait_forwarded(60)
    with Producer(secure.target, **mutual) as producer:
        producer.send_half("tls", b"half").commit()
    found = eventually(lambda: len(messages := secure.read("tls")) >= 5 and messages, pause=0.2)
    assert [m["body"] for m in found] == [b"plain", large, b"async", b"spooled", b"half"]
    assert [m["id"] for m in found[:4]] == [receipt.message_id for receipt in receipts]


def test_one_way_records_arrive_though_their_producer_closes_at_once(secure, mutual, eventually):
    secure.create_topic("one-way", queues=1)
    for number in range(20):
        with Producer(secure.target, acks=0, **mutual) as producer:
            producer.send("one-way", b"%d" % number)
    found = eventually(lambda: len(read := secure.read("one-way")) >= 20 and read, pause=0.2)
    assert sorted(int(message["body"]) for message in found) == list(range(20))


def refusal(target, timeout, **options):
    with Producer(target, **options) as producer, pytest.raises(ProducerError) as caught:
        producer.check_connection(timeout)
    return str(caught.value)


def test_each_mistake_is_named(secure, mutual, certificates):
    untrusting = mutual | {"ssl_cafile": certificates / "other.crt"}
    assert "untrusted TLS certificate" in refusal(secure.target, 60, **untrusting)
    by_name = secure.target.replace("127.0.0.1", "localhost")
    assert "certificate for another host" in refusal(by_name, 60, **mutual)
    anonymous = mutual | {"ssl_certfile": None, "ssl_keyfile": None}
    assert "ssl_certfile" in refusal(secure.target, 5, **anonymous)
    assert "is security_protocol right?" in refusal(secure.target, 2)
