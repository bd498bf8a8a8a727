"""Seeded records that sit on the format's edges, and the batches that hold them."""

from storage_local.records.builder import BatchBuilder, encode_headers, lone_batch_size
from storage_local.records.codecs import get_codec
from storage_local.records.header import HEADER_SIZE, write_header
from storage_local.records.record import Record

NOW = 1_700_000_000_000


def random_records(rng, count):
    def field():
        size = rng.choice((None, 0, 1, 7, 63, 64, rng.randrange(200)))  # 64 takes a longer varint
        return None if size is None else rng.randbytes(size)

    def headers():
        return [(rng.choice(("", "id", "é😀")), field()) for _ in range(rng.choice((0, 0, 1, 3)))]

    def timestamp():
        return NOW + rng.choice((0, 1, -1, 64, -65, 2**40, -NOW))

    return [Record(offset, timestamp(), field(), field(), headers()) for offset in range(count)]


def encode_records(records):
    rows = [(r.timestamp_ms, r.key, r.value, encode_headers(r.headers)) for r in records]
    buffer = memoryview(bytearray(sum(lone_batch_size(*row[1:]) for row in rows)))
    builder = BatchBuilder(buffer, records[0].timestamp_ms)
    assert all(builder.append(*row) for row in rows)
    return bytes(buffer[HEADER_SIZE : builder.size])


def wrap(payload, count, attributes=0, base_timestamp=NOW, max_timestamp=NOW):
    """A batch with a right length and CRC, whatever the payload holds."""
    batch = bytearray(HEADER_SIZE) + payload
    write_header(batch, attributes, count, base_timestamp, max_timestamp)
    return bytes(batch)


def encode_batch(records, codec_name="none", flags=0):
    codec = get_codec(codec_name)
    times = [record.timestamp_ms for record in records]
    payload = codec.compress(encode_records(records))
    return wrap(payload, len(records), codec.id | flags, times[0], max(times))


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(len(data) + 1)
        removed = rng.choice((0, 1, 1, 1, 4, len(data)))
        edges = (b"", b"\0", b"\x01", b"\x80", b"\xff" * 9 + b"\x01", b"\xfe\xff\xff\xff\x0f")
        data[at : at + removed] = rng.choice((*edges, *[rng.randbytes(1)] * 6))
    return bytes(data)
