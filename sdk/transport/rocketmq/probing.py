"""Answer `check_connection`: a name server must list the brokers, and one of them accept us."""

import json
from collections.abc import Callable
from functools import partial

from ..base import Probe
from ..net.channel import Broken
from .name_servers import NameServerClient
from .refusals import Refusal, classify
from .remoting import Call, Command, Connection, RequestCode, ResponseCode

# A broker checks the signature of any request. This one names no group, so it changes nothing.
_EMPTY_HEARTBEAT = {"clientID": "forebay", "producerDataSet": [], "consumerDataSet": []}
PING = RequestCode.HEART_BEAT, b"", json.dumps(_EMPTY_HEARTBEAT).encode()


def start_probe(
    probe: Probe, name_servers: NameServerClient, connect: Callable[[str], Connection]
) -> None:
    name_servers.find_brokers(partial(_ask_brokers, probe, connect), probe.fail)


def _ask_brokers(probe: Probe, connect: Callable[[str], Connection], brokers: list[str]) -> None:
    if not brokers:
        probe.fail("the RocketMQ name server lists no running broker", retriable=True)
    failures: dict[str, tuple[str, bool] | None] = dict.fromkeys(brokers)
    for broker in brokers:
        connection = connect(broker)
        connection.enqueue(_Ping(probe, broker, connection, failures))


class _Ping(Call):
    """Succeeds the probe, or fails it if every other broker has failed too."""

    def __init__(
        self,
        probe: Probe,
        broker: str,
        connection: Connection,
        failures: dict[str, tuple[str, bool] | None],
    ) -> None:
        super().__init__(PING)
        self._probe = probe
        self._broker = broker
        self._address = connection.address
        self._failures = failures

    def on_response(self, response: Command | None) -> None:
        assert response
        if response.code == ResponseCode.SUCCESS:
            self._probe.succeed()
        else:
            is_denied = classify(response) is Refusal.PERMANENT
            self._fail(f"refused us: {response.explain()}", not is_denied)

    def on_failure(self, error: Broken, sent: bool) -> None:
        self._fail(str(error), error.retriable)

    def _fail(self, what: str, retriable: bool) -> None:
        reason = f"RocketMQ broker {self._broker} at {self._address} {what}"
        self._failures[self._broker] = reason, retriable
        failed = [failure for failure in self._failures.values() if failure]
        if len(failed) == len(self._failures):
            # A refused login says more than a broker that is down, and it will not go away.
            self._probe.fail(*min(failed, key=lambda failure: failure[1]))
