"""Read the records of a batch, whoever wrote it.

Anything malformed raises InvalidBatchError. Memory follows the bytes that are really there, never
a count or size that they claim. The CRC is the caller's to check: see `header.check_batch`.
"""

from bisect import bisect_left
from operator import attrgetter

from ..errors import InvalidBatchError
from .codecs import codec_for_id
from .header import (
    CODEC_MASK,
    CONTROL,
    HEADER_SIZE,
    LOG_APPEND_TIME,
    BatchHeader,
    Bytes,
    read_header,
)
from .parsing import parse_records
from .record import Record

__all__ = ["Record", "decode_batch", "decode_body", "decode_records"]

_SMALLEST_RECORD = 7
# A header takes two bytes before compression and some seventy as objects, so a few kilobytes of
# gzip could fill the memory. A batch may have the larger of these, which no real one comes near.
_MAX_HEADERS = 1 << 20
_MAX_HEADERS_PER_STORED_BYTE = 16


def decode_batch(batch: Bytes, from_offset: int = 0, control: bool = False) -> list[Record]:
    """The records of exactly one batch, from `from_offset` on. Compaction may have left gaps.

    A control batch, such as a transaction marker, gives no records unless `control` is set.
    """
    header = read_header(batch)
    if header.size != len(batch):
        raise InvalidBatchError(
            f"bad length: the header says {header.size} bytes, but there are {len(batch)}"
        )
    return decode_body(header, batch, from_offset, control)


def decode_body(header: BatchHeader, batch: Bytes, from_offset: int, control: bool) -> list[Record]:
    """`decode_batch` for a caller that has the header, and has checked the length against it."""
    attributes, base_offset = header.attributes, header.base_offset
    if attributes & CONTROL and not control:
        return []
    data: Bytes = memoryview(batch)[HEADER_SIZE:]
    # The cleaner's empty batches have no frame at all.
    if (codec_id := attributes & CODEC_MASK) and data:
        data = codec_for_id(codec_id).decompress(data)
    records = decode_records(
        data, header.record_count, base_offset, header.base_timestamp, len(batch)
    )
    if records and records[-1].offset > base_offset + header.last_offset_delta:
        raise InvalidBatchError(
            f"bad records: offset {records[-1].offset} is past the batch's last, "
            f"{header.last_offset}"
        )
    if attributes & LOG_APPEND_TIME:
        for record in records:
            record.timestamp_ms = header.max_timestamp
    if from_offset > base_offset:
        del records[: bisect_left(records, from_offset, key=attrgetter("offset"))]
    return records


def decode_records(
    data: Bytes, count: int, base_offset: int, base_timestamp: int, stored_size: int = 0
) -> list[Record]:
    """Decode the `count` uncompressed records that fill `data`, once `stored_size` bytes long."""
    if not 0 <= count <= len(data) // _SMALLEST_RECORD:
        raise InvalidBatchError(f"bad records: {len(data)} bytes cannot hold {count} records")
    max_headers = max(_MAX_HEADERS, _MAX_HEADERS_PER_STORED_BYTE * (stored_size or len(data)))
    try:
        return parse_records(data, count, base_offset, base_timestamp, max_headers)
    except ValueError as error:
        raise InvalidBatchError(f"bad records: {error}") from None
