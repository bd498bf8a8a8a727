import socket
import threading
import time

import pytest

from sdk.transport.net.address import Address
from sdk.transport.net.channel import Broken, Channel
from sdk.transport.net.poller import Poller


@pytest.fixture
def poller():
    poller = Poller()
    yield poller
    poller.close()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def serve(listener, answer):
    def run():
        with listener.accept()[0] as peer:
            answer(peer)

    threading.Thread(target=run, daemon=True).start()


def frames(poller, channel):
    while True:
        channel.flush()
        began = time.monotonic()
        poller.wait(60)
        assert time.monotonic() - began < 59, "the socket's event was lost"
        yield from channel.read()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_more_than_a_socket_holds_goes_out_and_comes_back_whole(poller, listener, host):
    def echo(peer):
        while data := peer.recv(1 << 16):
            peer.sendall(data)

    serve(listener, echo)
    bodies = [bytes([n % 256]) * (n * 7) for n in range(1500)]
    channel = Channel(poller, Address(host, listener.getsockname()[1]), 1 << 20)
    channel.write(piece for body in bodies for piece in (len(body).to_bytes(4), body))
    replies = frames(poller, channel)
    assert [next(replies) for _ in bodies] == bodies
    assert channel.drained
    channel.close()


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (b"", "closed the connection$"),
        (b"\0\0\0\x09abc", "cut short"),
        (b"\x7f\xff\xff\xff", "oversize reply of 2147483647 bytes"),
        (b"HTTP/1.1 400 \x1b[2J", r"another protocol, starting b'HTTP/1.1 400 \\x1b"),
        (b"\x15\x03\x03\0\x02\x02\x50", "answered in TLS"),
    ],
)
def test_a_bad_reply_is_named(poller, listener, reply, complaint):
    serve(listener, lambda peer: peer.sendall(reply))
    channel = Channel(poller, Address(*listener.getsockname()), 1000)
    with pytest.raises(Broken, match=complaint):
        next(frames(poller, channel))
    channel.close()


def test_a_refused_connection_is_named(poller):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(Broken, match="cannot be reached: Connection refused"):
            next(frames(poller, Channel(poller, Address(*bound.getsockname()), 1000)))


def test_each_wake_ends_one_wait_and_is_harmless_after_close(poller):
    for _ in range(3):
        poller.wake()
        poller.wait(None)
    start = time.monotonic()
    poller.wait(0.02)
    assert time.monotonic() - start >= 0.019
    poller.close()
    poller.wake()
