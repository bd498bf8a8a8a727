"""A name with several addresses, of which the first is silent. All of them are on loopback."""

import contextlib
import select
import socket

import pytest

from sdk import Producer
from sdk.transport.net.address import Address
from sdk.transport.net.channel import Broken, Channel
from sdk.transport.net.poller import Poller
from tests.support.kafka_fake import FakeKafka
from tests.support.rocketmq_fake import FakeCluster

NAME = Address("several.test", 9)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def resolve_to(monkeypatch):
    def patch(*addresses):
        def getaddrinfo(host, *_, **__):
            assert host == NAME.host
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", each) for each in addresses]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return patch


@pytest.fixture
def poller(stack):
    return stack.enter_context(contextlib.closing(Poller()))


def listening(stack, backlog=16):
    """The kernel accepts connections for it, and it never speaks."""
    return stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=backlog))


def full(stack):
    """Its backlog is full, so a SYN gets no answer."""
    listener = listening(stack, backlog=0)
    stack.enter_context(socket.socket()).connect(listener.getsockname())
    assert select.select([listener], [], [], 30)[0]
    return listener


def refusing(stack):
    sock = stack.enter_context(socket.socket())
    sock.bind(("127.0.0.1", 0))
    return sock


def connect(poller):
    channel = Channel(poller, NAME, 1000)
    channel.flush()
    while not channel.connected:
        poller.wait(None)
        channel.flush()
    return channel


def has_caller(listener):
    return bool(select.select([listener], [], [], 0)[0])


@pytest.mark.parametrize("silent", [full, listening])
def test_kafka_is_reached_at_the_second_address(stack, resolve_to, silent):
    fake = stack.enter_context(FakeKafka())
    resolve_to(silent(stack).getsockname(), fake.addresses[0])
    # An unanswered SYN must not need the timeout.
    setup_ms = 100_000 if silent is full else 500
    with Producer(f"kafka://{NAME}", socket_connection_setup_timeout_ms=setup_ms) as producer:
        assert producer.send("t", b"v").result(30).offset == 0


@pytest.mark.parametrize("silent", [full, listening])
def test_rocketmq_is_reached_at_the_second_address(stack, resolve_to, silent):
    fake = stack.enter_context(FakeCluster())
    resolve_to(silent(stack).getsockname(), ("127.0.0.1", fake.name_servers[0].port))
    with Producer(f"rocketmq://{NAME}", request_timeout_ms=1000) as producer:
        assert producer.send("t", b"v").result(30).offset == 0


def test_silent_and_refusing_addresses_are_passed_and_their_sockets_closed(
    stack, resolve_to, poller
):
    servers = [full(stack), refusing(stack), full(stack), listening(stack)]
    resolve_to(*(each.getsockname() for each in servers))
    channel = connect(poller)
    assert has_caller(servers[-1]) and len(poller._watched) == 1
    channel.close()
    assert not poller._watched


def test_a_slow_address_is_still_taken_when_the_others_fail(stack, resolve_to, poller):
    slow = full(stack)
    resolve_to(slow.getsockname(), refusing(stack).getsockname())
    channel = Channel(poller, NAME, 1000)
    while len(poller.unanswered[NAME]) < 2:
        poller.wait(0.05)
        channel.flush()
    slow.accept()[0].close()  # makes room for the SYN's repeat
    while not channel.connected:
        poller.wait(None)
        channel.flush()
    channel.close()


def test_connections_take_turns_until_an_address_answers_and_then_stay(stack, resolve_to, poller):
    servers = [listening(stack) for _ in range(3)]
    resolve_to(*(each.getsockname() for each in servers))
    called = []
    for answers in (False, False, False, False, True, True, False, False):
        channel = connect(poller)
        (server,) = select.select(servers, [], [], 30)[0]
        called.append(servers.index(server))
        with server.accept()[0] as peer:
            if answers:
                peer.sendall(bytes(4))
                while not list(channel.read()):
                    poller.wait(None)
            channel.close()
    assert called == [0, 1, 2, 0, 1, 1, 1, 2]


def test_when_every_address_refuses_the_cause_is_named(stack, resolve_to, poller):
    resolve_to(refusing(stack).getsockname(), refusing(stack).getsockname())
    with pytest.raises(Broken, match="cannot be reached: Connection refused"):
        connect(poller)
    assert not poller._watched
