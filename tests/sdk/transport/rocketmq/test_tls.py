"""TLS to fake servers: what fails, how soon, and that nothing leaves in the clear."""

import socket
import ssl
from functools import partial

import pytest

from sdk import Producer


def server_context(certificates, name="server", clients="ca"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / f"{name}.pem")
    context.load_verify_locations(certificates / f"{clients}.crt")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


@pytest.fixture
def secure(fake, certificates):
    for server in (*fake.name_servers, *fake.brokers.values()):
        server.tls = server_context(certificates)
    return fake


def error_of(target, meanwhile=id, **options):
    with Producer(target, **options) as producer:
        delivery = producer.send("t", b"secret")
        meanwhile(producer)
        error = delivery.exception(30)
    assert error.outcome == "not written"
    return str(error)


@pytest.mark.parametrize("acks", ["all", 0])
def test_a_new_topic_and_large_messages_go_over_tls(secure, mutual, eventually, acks):
    values = [bytes([n]) * 300_000 for n in range(1, 6)]
    with Producer(secure.target, acks=acks, **mutual) as producer:
        for value in values:
            producer.send("new", value, key="k")
    eventually(lambda: len(secure.read("new")) == len(values))
    assert [message.body for message in secure.read("new")] == values


def test_a_one_way_producer_closes_only_after_a_request_that_has_an_answer(
    secure, mutual, eventually
):
    secure.create_topic("one", brokers=["a"])
    with Producer(secure.target, acks=0, **mutual) as producer:
        producer.send("one", bytes(300_000))
    requests = secure.brokers["a"].requests
    eventually(lambda: len(requests) == 2)
    assert [request.code for request in requests] == [310, 34]  # a send, and a heartbeat


def test_an_untrusted_name_server_fails_the_send_at_once(secure, mutual, certificates):
    error = error_of(secure.target, **mutual | {"ssl_cafile": certificates / "other.crt"})
    assert "name server" in error and "untrusted TLS certificate" in error
    assert not secure.name_servers[0].requests


def test_an_untrusted_broker_gets_no_message(secure, mutual, certificates):
    for broker in secure.brokers.values():
        broker.tls = server_context(certificates, "other")
    error = error_of(secure.target, **mutual)
    assert "RocketMQ broker" in error and "untrusted TLS certificate" in error
    assert not secure.sends()


def test_host_names_are_checked_unless_that_is_turned_off(secure, mutual):
    target = secure.target.replace("127.0.0.1", "localhost")
    assert "certificate for another host" in error_of(target, **mutual)
    with Producer(target, ssl_check_hostname=False, **mutual) as producer:
        assert producer.send("t", b"v").result(30).offset == 0


def test_a_plain_client_of_a_tls_server_is_told_the_option(secure, time_out):
    hint = "is security_protocol right?"
    assert hint in error_of(secure.target, partial(time_out, after=hint))


def test_a_handshake_that_never_ends_times_out(mutual, time_out):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        target = f"rocketmq://127.0.0.1:{silent.getsockname()[1]}"
        error = error_of(target, partial(time_out, after="TLS"), request_timeout_ms=20, **mutual)
    assert "did not finish the TLS handshake" in error
