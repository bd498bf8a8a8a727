"""Read the records of a batch, whoever wrote it.

Anything malformed raises InvalidBatchError. Memory follows the bytes that are really there, never
a count or size that they claim. The CRC is the caller's to check: see `header.check_batch`.
"""

from bisect import bisect_left
from operator import attrgetter

from ..errors import DamageError, InvalidBatchError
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
    return _decode_body(header, memoryview(batch), from_offset, control)


def decode_stored(
    batch: tuple[BatchHeader, memoryview, str, int], from_offset: int = 0, control: bool = False
) -> list[Record]:
    """The records of a StoredBatch. If they do not decode, that is damage to its file."""
    try:
        return _decode_body(batch[0], batch[1], from_offset, control)
    except InvalidBatchError as error:
        raise DamageError(batch[2], batch[3], str(error)) from None


def _decode_body(
    header: BatchHeader, batch: memoryview, from_offset: int, control: bool
) -> list[Record]:
    attributes, base_offset = header.attributes, header.base_offset
    if attributes & CONTROL and not control:
        return []
    data: Bytes = batch
    start = HEADER_SIZE  # slicing would cost more than decoding a small batch
    # The cleaner's empty batches have no frame at all.
    if attributes & CODEC_MASK and len(batch) > start:
        data, start = codec_for_id(attributes & CODEC_MASK).decompress(batch[start:]), 0
    records = decode_records(
        data, header.record_count, base_offset, header.base_timestamp, len(batch), start
    )
    last = records[-1] if records else None
    if last is not None and last.offset - base_offset > header.last_offset_delta:
        raise InvalidBatchError(
            f"bad records: offset {last.offset} is past the batch's last, {header.last_offset}"
        )
    if attributes & LOG_APPEND_TIME:
        for record in records:
            record.timestamp_ms = header.max_timestamp
    if from_offset > base_offset:
        del records[: bisect_left(records, from_offset, key=attrgetter("offset"))]
    return records


def decode_records(
    data: Bytes,
    count: int,
    base_offset: int,
    base_timestamp: int,
    stored_size: int = 0,
    start: int = 0,
) -> list[Record]:
    """Decode the `count` uncompressed records in `data[start:]`, once `stored_size` bytes long."""
    size = len(data) - start
    if not 0 <= count <= size // _SMALLEST_RECORD:
        raise InvalidBatchError(f"bad records: {size} bytes cannot hold {count} records")
    max_headers = max(_MAX_HEADERS, _MAX_HEADERS_PER_STORED_BYTE * (stored_size or size))
    try:
        return parse_records(data, count, base_offset, base_timestamp, max_headers, start)
    except ValueError as error:
        raise InvalidBatchError(f"bad records: {error}") from None
