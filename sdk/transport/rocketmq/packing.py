"""The loops that run for every field and every message. `packing.pyx` is the compiled twin."""

import struct

_MEMBER_START = struct.Struct(">I12xI")  # size; magic, checksum and flag, all zero; body size


def pack_fields(fields: dict[bytes, bytes]) -> bytes:
    """The named fields of a binary header."""
    return b"".join(
        [
            len(name).to_bytes(2) + name + len(value).to_bytes(4) + value
            for name, value in fields.items()
        ]
    )


def unpack_fields(data: bytes) -> dict[bytes, bytes]:
    fields = {}
    at = 0
    while at < len(data):
        name_end = at + 2 + int.from_bytes(data[at : at + 2])
        value_end = name_end + 4 + int.from_bytes(data[name_end : name_end + 4])
        if value_end > len(data):
            raise ValueError("a header's fields do not fit it")
        fields[data[at + 2 : name_end]] = data[name_end + 4 : value_end]
        at = value_end
    return fields


def pack_batch(bodies: list[bytes], properties: list[bytes]) -> bytes:
    """The body of a batch request."""
    pieces: list[bytes] = []
    for body, own in zip(bodies, properties, strict=True):
        size = _MEMBER_START.size + len(body) + 2 + len(own)
        pieces += _MEMBER_START.pack(size, len(body)), body, len(own).to_bytes(2), own
    return b"".join(pieces)
