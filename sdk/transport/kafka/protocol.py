"""The six requests that a producer makes, and their replies.

Only versions without tagged fields are spoken. They carry all that a producer without transactions
needs, and every broker from Kafka 1.0 to 4 accepts one of them.
"""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from storage_local.records.header import Bytes

from ..network.address import Address
from ..network.channel import Broken
from .wire import INT32, NULL_STRING, Reader, blob, malformed, string


class Api(NamedTuple):
    name: str
    key: int
    oldest: int
    newest: int


PRODUCE = Api("Produce", 0, 3, 8)
METADATA = Api("Metadata", 3, 1, 8)
SASL_HANDSHAKE = Api("SaslHandshake", 17, 1, 1)
API_VERSIONS = Api("ApiVersions", 18, 0, 0)
INIT_PRODUCER_ID = Api("InitProducerId", 22, 0, 1)
SASL_AUTHENTICATE = Api("SaslAuthenticate", 36, 0, 1)

#: From this version on a broker answers at once, and expects the client to do the waiting.
CLIENT_THROTTLES_FROM = 6

_MOST_BROKERS = 10_000  # each costs far more memory here than bytes in a reply

_REQUEST_HEADER = struct.Struct(">ihhi")
_VERSION_RANGE = struct.Struct(">hhh")
_ACKS = struct.Struct(">hii")
_PARTITION_DATA = struct.Struct(">ii")
_PARTITION_STATE = struct.Struct(">hii")
_PARTITION_RESULT = struct.Struct(">ihqq")
_PRODUCER_ID = struct.Struct(">ihqh")
_INT64 = struct.Struct(">q")


class Versions:
    """What one broker speaks."""

    def __init__(self, ranges: Mapping[int, tuple[int, int]]) -> None:
        self._ranges = ranges

    def best(self, api: Api) -> int:
        oldest, newest = self._ranges.get(api.key, (0, -1))
        if newest < api.oldest or oldest > api.newest:
            theirs = f"versions {oldest} to {newest}" if newest >= 0 else "no version"
            raise Broken(
                f"speaks {theirs} of {api.name}; this client needs {api.oldest} to {api.newest}",
                retriable=False,
            )
        return min(newest, api.newest)


class TopicState(NamedTuple):
    code: int
    #: By partition. None where there is no leader.
    leaders: list[Address | None]


class Metadata(NamedTuple):
    cluster_id: str
    brokers: list[Address]
    topics: dict[str, TopicState]


class ProducerId(NamedTuple):
    id: int
    epoch: int


class PartitionResult(NamedTuple):
    code: int
    base_offset: int
    log_append_time: int
    detail: str


UNKNOWN_OFFSET = PartitionResult(0, -1, -1, "")


def request_header(api: Api, version: int, number: int, client_id: bytes, body_size: int) -> bytes:
    size = _REQUEST_HEADER.size - INT32.size + len(client_id) + body_size
    return _REQUEST_HEADER.pack(size, api.key, version, number) + client_id


def read_api_versions(reply: Reader) -> tuple[int, Versions]:
    code = reply.int16()
    ranges = [reply.unpack(_VERSION_RANGE) for _ in range(reply.count())]
    return code, Versions({key: (oldest, newest) for key, oldest, newest in ranges})


def read_sasl_handshake(reply: Reader) -> tuple[int, list[str]]:
    """The error code, and the mechanisms that the broker offers."""
    return reply.int16(), [reply.string() for _ in range(reply.count())]


def sasl_authenticate_request(token: bytes) -> bytes:
    return blob(token)


def read_sasl_authenticate(reply: Reader, version: int) -> tuple[int, str, bytes, int]:
    """The error code and message, the broker's token, and the session's life in ms (0: no end)."""
    code, message, token = reply.int16(), reply.string(), reply.blob()
    return code, message, token, reply.unpack(_INT64)[0] if version >= 1 else 0


def metadata_request(version: int, topics: Collection[str], create: bool) -> bytes:
    body = INT32.pack(len(topics)) + b"".join(map(string, topics))
    if version >= 4:
        body += bytes([create])
    return body + b"\0\0" if version >= 8 else body  # no authorized operations


def read_metadata(reply: Reader, version: int) -> Metadata:
    reply.skip(4 if version >= 3 else 0)  # throttle time
    if (broker_count := reply.count()) > _MOST_BROKERS:
        raise malformed(f"it lists {broker_count} brokers")
    brokers = dict(_read_broker(reply) for _ in range(broker_count))
    cluster_id = reply.string() if version >= 2 else ""
    reply.skip(4)  # controller
    topics = {}
    for _ in range(reply.count()):
        code, name = reply.int16(), reply.string()
        reply.skip(1)  # is it internal?
        leaders = dict(_read_leaders(reply, version))
        if leaders.keys() != set(range(len(leaders))):
            raise malformed("a topic's partitions are not numbered from 0")
        topics[name] = TopicState(code, [brokers.get(leaders[p]) for p in range(len(leaders))])
        reply.skip(4 if version >= 8 else 0)  # authorized operations
    return Metadata(cluster_id, list(brokers.values()), topics)


def _read_broker(reply: Reader) -> tuple[int, Address]:
    broker, host, port, _rack = reply.int32(), reply.string(), reply.int32(), reply.string()
    if not (0 < len(host) < 256 and host.isprintable() and 0 <= port < 1 << 16):
        raise malformed("a broker has an impossible address")
    return broker, Address(host, port)


def _read_leaders(reply: Reader, version: int) -> Iterator[tuple[int, int]]:
    for _ in range(reply.count()):
        _code, partition, leader = reply.unpack(_PARTITION_STATE)
        reply.skip(4 if version >= 7 else 0)  # leader epoch
        for _replica_list in range(3 if version >= 5 else 2):
            reply.skip(4 * reply.count())
        yield partition, leader


def init_producer_id_request() -> bytes:
    return NULL_STRING + INT32.pack(2**31 - 1)  # no transactional id, so the timeout is unused


def read_producer_id(reply: Reader) -> tuple[int, ProducerId]:
    _throttle, code, producer_id, epoch = reply.unpack(_PRODUCER_ID)
    if not code and min(producer_id, epoch) < 0:
        raise malformed("the producer id is negative")
    return code, ProducerId(producer_id, epoch)


def produce_request(
    acks: int, timeout_ms: int, topics: Mapping[str, Sequence[tuple[int, Bytes]]]
) -> list[Bytes]:
    """The body in pieces, so that no batch is copied. It is the same in every version we speak."""
    pieces: list[Bytes] = [NULL_STRING + _ACKS.pack(acks, timeout_ms, len(topics))]
    for topic, batches in topics.items():
        pieces.append(string(topic) + INT32.pack(len(batches)))
        for partition, batch in batches:
            pieces += _PARTITION_DATA.pack(partition, len(batch)), batch
    return pieces


def read_produce(reply: Reader, version: int) -> tuple[dict[tuple[str, int], PartitionResult], int]:
    """The results by topic and partition, and the throttle time in ms."""
    results = {}
    for _ in range(reply.count()):
        topic = reply.string()
        for _ in range(reply.count()):
            partition, code, offset, append_time = reply.unpack(_PARTITION_RESULT)
            reply.skip(8 if version >= 5 else 0)  # log start offset
            detail = _read_detail(reply) if version >= 8 else ""
            results[topic, partition] = PartitionResult(code, offset, append_time, detail)
    return results, reply.int32()


def _read_detail(reply: Reader) -> str:
    """The complaint about the first bad record, which says more than the summary after it."""
    first = ""
    for _ in range(reply.count()):
        _index, complaint = reply.int32(), reply.string()
        first = first or complaint
    summary = reply.string()
    return first or summary
