"""Kafka's hash of a key. The compiled twin is murmur2.pyx."""

import struct

_MULTIPLIER = 0x5BD1E995
_SEED = 0x9747B28C
_32_BITS = 0xFFFFFFFF


def murmur2(key: bytes) -> int:
    """Unsigned; Java shows the same bits as a signed int."""
    words = len(key) // 4
    state = _SEED ^ len(key)
    for word in struct.unpack_from(f"<{words}I", key):
        word = word * _MULTIPLIER & _32_BITS
        word = (word ^ word >> 24) * _MULTIPLIER
        state = (state * _MULTIPLIER ^ word) & _32_BITS
    if tail := key[words * 4 :]:
        state = (state ^ int.from_bytes(tail, "little")) * _MULTIPLIER & _32_BITS
    state = (state ^ state >> 13) * _MULTIPLIER & _32_BITS
    return state ^ state >> 15


def partition_for_key(key: bytes, count: int) -> int:
    return (murmur2(key) & 0x7FFFFFFF) % count
