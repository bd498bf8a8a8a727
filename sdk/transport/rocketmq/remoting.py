"""RocketMQ's frames: length, header kind and length, header, body.

We write binary headers, which cost a broker least. A server may use either kind.
"""

import json
import struct
from enum import IntEnum
from typing import NamedTuple

from .packing import pack_fields, unpack_fields

LARGEST_FRAME = 16 << 20
REPLY, ONE_WAY = 1, 2  # bits of a command's flags

_JSON, _BINARY = 0, 1
_PYTHON = 3
_VERSION = 413  # 5.0.0, by its place in RocketMQ's list of releases
_LONGEST_QUOTE = 300
_parse_json = json.JSONDecoder().raw_decode  # json.loads takes twice as long

# Frame length, header kind and length; code, language, version, id, flags; remark and field sizes.
_FRAME_START = struct.Struct(">IIhBhiiII")
_FIXED_HEADER_SIZE = _FRAME_START.size - 8
_HEADER_START = struct.Struct(">IhBhiiI")

Fields = dict[bytes, bytes]


class Ask(IntEnum):
    HEARTBEAT = 34
    END_TRANSACTION = 37
    CHECK_TRANSACTION = 39
    ROUTE = 105
    BROKERS = 106
    SEND = 310
    SEND_BATCH = 320


class Code(IntEnum):
    SUCCESS = 0
    SYSTEM_ERROR = 1
    SYSTEM_BUSY = 2
    REQUEST_CODE_NOT_SUPPORTED = 3
    FLUSH_DISK_TIMEOUT = 10
    SLAVE_NOT_AVAILABLE = 11
    FLUSH_SLAVE_TIMEOUT = 12
    MESSAGE_ILLEGAL = 13
    SERVICE_NOT_AVAILABLE = 14
    VERSION_NOT_SUPPORTED = 15
    NO_PERMISSION = 16
    TOPIC_NOT_EXIST = 17
    INVALID_PARAMETER = 29
    NO_BUYER_ID = 204
    NOT_IN_CURRENT_UNIT = 205
    ILLEGAL_OPERATION = 604
    GO_AWAY = 1500


_CODE_NAMES = {code.value: code.name for code in Code}


class Command(NamedTuple):
    """A reply, or a request that a broker makes of us."""

    code: int
    id: int
    flags: int
    remark: str
    fields: Fields
    body: bytes

    def explain(self) -> str:
        """A refusal's code and the server's own words, short and safe to print."""
        name = _CODE_NAMES.get(self.code, f"error code {self.code}")
        return f"{name}: {repr(self.remark[:_LONGEST_QUOTE])[1:-1]}" if self.remark else name


class Signer:
    """RocketMQ's ACL signature: an HMAC of every field's value and the body."""

    def __init__(self, access_key: bytes, secret_key: bytes, security_token: bytes | None) -> None:
        self._secret = secret_key
        self._identity = {b"AccessKey": access_key}
        if security_token:
            self._identity[b"SecurityToken"] = security_token

    def sign(self, fields: Fields, body: bytes) -> Fields:
        import base64
        import hmac

        signed = {**fields, **self._identity}
        content = b"".join([*map(signed.__getitem__, sorted(signed)), body])
        signed[b"Signature"] = base64.b64encode(hmac.digest(self._secret, content, "sha1"))
        return signed


def encode(code: int, request_id: int, flags: int, fields: Fields, body: bytes) -> bytes:
    packed = pack_fields(fields)
    header_size = _FIXED_HEADER_SIZE + len(packed)
    sizes = 4 + header_size + len(body), _BINARY << 24 | header_size
    start = _FRAME_START.pack(*sizes, code, _PYTHON, _VERSION, request_id, flags, 0, len(packed))
    return start + packed + body


def decode(frame: bytes) -> Command:
    """Parse a frame that has lost its length prefix, or raise ValueError."""
    end = 4 + int.from_bytes(frame[1:4])
    if end > len(frame):
        raise ValueError("a header is longer than its frame")
    try:
        if frame[0] == _BINARY:
            return _decode_binary(frame, end)
        if frame[0] == _JSON:
            return _decode_json(frame, end)
    except (struct.error, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("a header is malformed") from None
    raise ValueError("a header is of no known kind")


def _decode_binary(frame: bytes, end: int) -> Command:
    _, code, _, _, request_id, flags, remark_size = _HEADER_START.unpack_from(frame)
    at = _HEADER_START.size + remark_size
    if at + 4 + int.from_bytes(frame[at : at + 4]) != end:
        raise ValueError("a header's parts do not add up to it")
    remark = frame[_HEADER_START.size : at].decode(errors="replace")
    fields = unpack_fields(frame[at + 4 : end])
    return Command(code, request_id, flags, remark, fields, frame[end:])


def _decode_json(frame: bytes, end: int) -> Command:
    text = frame[4:end].decode("utf-8", "replace").strip()
    header, used = _parse_json(text)
    if used < len(text):
        raise ValueError("a header goes on after its end")
    texts = header.get("extFields") or {}
    return Command(
        int(header["code"]),
        int(header["opaque"]),
        int(header["flag"]),
        str(header.get("remark") or ""),
        {name.encode(): value.encode() for name, value in texts.items()},
        frame[end:],
    )
