import os
import socket
import threading
import time

import pytest

from sdk.transport.net import selector as module
from sdk.transport.net.address import Address
from sdk.transport.net.channel import Channel
from sdk.transport.net.poller import Poller
from tests.support.programs import eventually
from tests.support.twins import each_twin


@each_twin("twin", module)
def test_more_wakes_than_a_pipe_holds_end_one_wait(twin):
    selector = twin.Selector()
    for _ in range(70_000):
        selector.wake()
    assert len(selector.wait(60, [])) == 1
    assert selector.wait(0, []) == []


@each_twin("twin", module)
def test_a_socket_is_reported_when_it_is_ready_and_when_it_ends(twin):
    selector, (ours, theirs) = twin.Selector(), socket.socketpair()
    with ours, theirs:
        fd = ours.fileno()
        selector.register(fd)
        assert selector.wait(60, [(fd, twin.WRITABLE)]) == [(fd, twin.WRITABLE)]
        assert selector.wait(0, [(fd, twin.READABLE)]) == []
        theirs.send(b"x")
        assert dict(selector.wait(60, [(fd, twin.READABLE)]))[fd] & twin.READABLE
        theirs.close()
        assert dict(selector.wait(60, [(fd, twin.READABLE)]))[fd] & twin.ENDED
        selector.unregister(fd)
        assert selector.wait(0, []) == []


@each_twin("twin", module)
def test_a_selector_leaves_no_descriptor_open(twin):
    before = set(os.listdir("/dev/fd"))
    twin.Selector().close()
    twin.Selector()
    assert set(os.listdir("/dev/fd")) <= before


@pytest.fixture
def connected():
    poller = Poller()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        channel = Channel(poller, Address(*listener.getsockname()), 1000)
        channel.flush()
        while not channel.connected:
            poller.wait(60)
            channel.flush()
        with listener.accept()[0] as peer:
            yield poller, channel, peer
    channel.close()
    poller.close()


def test_a_ready_socket_that_nobody_uses_lets_the_poller_sleep(connected):
    poller, _, peer = connected
    peer.close()
    poller.wait(60)
    start = time.monotonic()
    poller.wait(0.02)
    assert time.monotonic() - start >= 0.019


def test_the_sender_goes_on_with_a_write_that_a_borrower_could_not_finish(connected):
    poller, channel, peer = connected
    size, is_written = 32 << 20, threading.Event()

    def run_sender():
        while not (is_written.is_set() and channel.drained):
            poller.wait(600)
            channel.flush()

    sender = threading.Thread(target=run_sender, daemon=True)
    sender.start()
    eventually(poller.borrow)
    channel.write([bytes(size)])
    channel.flush()
    assert not channel.drained
    is_written.set()
    poller.give_back()
    peer.settimeout(30)
    while size:
        size -= len(peer.recv(1 << 20))
    sender.join()
