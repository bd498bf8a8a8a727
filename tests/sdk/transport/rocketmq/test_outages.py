"""Servers that are down while there are many topics, and a producer that is stopped."""

import contextlib
import signal
import subprocess
import threading
import time

import pytest

from sdk.accumulator.events import Routed, RouteFailed
from sdk.config.producer import build_config
from sdk.transport.net.address import Address
from sdk.transport.net.connector import Connector
from sdk.transport.net.poller import Poller
from sdk.transport.rocketmq.remoting import Call, Connection, pack_fields
from sdk.transport.rocketmq.transport import RocketMQTransport
from tests.support import programs


@pytest.fixture
def dials(monkeypatch):
    dialled, dial = [], Connector._dial
    monkeypatch.setattr(Connector, "_dial", lambda *call: dialled.append(call[1]) or dial(*call))
    return dialled


class Driver:
    """Runs a connection with a timeout of 30 s, on a clock that the test sets."""

    def __init__(self, port):
        self.poller = Poller()
        self.connection = Connection(self.poller, Address("127.0.0.1", port), None, None, 30)

    def turn(self, began, waited=None):
        self.connection.send(began)
        self.poller.wait(0.001)
        self.connection.receive(began if waited is None else waited)

    def enqueue(self, now, *, wait=True):
        self.connection.enqueue(call := RouteCall())
        while call.outcome is None or (wait and call.outcome == "sent"):
            self.turn(now)
        return call


@pytest.fixture
def driver(fake):
    driver = Driver(fake.name_servers[0].port)
    yield driver
    driver.connection.close()
    driver.poller.close()


class RouteCall(Call):
    outcome = None

    def request(self):
        self.outcome = "sent"
        return 105, pack_fields({b"topic": b"t"}), b""

    def on_response(self, reply):
        self.outcome = "answered"

    def on_failure(self, error, sent):
        self.outcome = str(error)


def test_an_outage_of_the_name_servers_costs_little_and_every_topic_recovers(fake, dials):
    topics = {f"topic-{n}" for n in range(2000)}
    for topic in topics:
        fake.create_topic(topic)
    for server in fake.name_servers:
        server.stop()
    addresses = [("127.0.0.1", server.port) for server in fake.name_servers]
    with contextlib.closing(RocketMQTransport(addresses, build_config({}))) as transport:
        failed, routed = [], set()

        def turn():
            for event in transport.poll(0.05):
                if isinstance(event, RouteFailed):
                    assert "cannot be reached" in event.reason
                    failed.append(event.topic)
                    transport.request_route(event.topic)
                elif isinstance(event, Routed):
                    routed.add(event.topic)

        for topic in topics:
            transport.request_route(topic)
        while len(dials) < 8:
            turn()
        assert set(failed) == topics and len(failed) < 2 * len(topics) + 10

        transport.request_route("late")
        assert "late" in [event.topic for event in transport.poll(0)]
        fake.name_servers[0].start()
        deadline = time.monotonic() + 60
        while not routed >= topics:
            assert time.monotonic() < deadline
            turn()


def test_calls_to_a_server_that_is_down_share_connection_attempts(fake, driver, dials):
    fake.name_servers[0].stop()
    calls = [RouteCall() for _ in range(200)]
    for milliseconds, call in enumerate(calls):
        driver.connection.enqueue(call)
        driver.turn(milliseconds / 1000)
    assert len(dials) <= 5 and all("cannot be reached" in call.outcome for call in calls[:100])


@pytest.mark.parametrize(("noticed", "fails"), [(30.5, 31), (45, 60), (1000, 1030)])
def test_a_server_gets_back_the_time_in_which_we_were_stopped(fake, driver, noticed, fails):
    fake.name_servers[0].script.append(lambda *_: None)
    call = driver.enqueue(0, wait=False)
    driver.turn(0, noticed)
    driver.turn(fails - 0.1)
    assert call.outcome == "sent" and driver.connection.deadline() == fails
    driver.turn(fails)
    assert call.outcome == "did not answer within 30 s"


def test_a_connection_that_went_idle_while_we_were_stopped_is_not_used(fake, driver):
    assert driver.enqueue(0).outcome == "answered"
    fake.name_servers[0].stop()
    fake.name_servers[0].start()
    assert driver.enqueue(200).outcome == "answered"


def test_replies_that_came_while_the_process_was_stopped_are_read(fake, eventually):
    broker, stopped = fake.brokers["a"], threading.Event()
    broker.script.append(lambda *call: stopped.wait(60) and broker.handle(*call))
    code = """
        with Producer(path, request_timeout_ms=1000) as producer:
            print(producer.send("t", b"v", partition=0).result(60).offset)
    """
    with programs.start(code, fake.target, stdin=subprocess.DEVNULL) as process:
        eventually(fake.sends)
        process.send_signal(signal.SIGSTOP)
        stopped.set()
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60)[0] == "0\n"
    assert len(fake.sends()) == 1
