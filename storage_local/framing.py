"""What the store asks of a batch: when it is handed one, and when it finds one in a file."""

import re
from contextlib import suppress

from .errors import CodecError, InvalidBatchError
from .records.decoder import decode_batch
from .records.header import HEADER_SIZE, BatchHeader, Bytes, check_batch, checksum, read_header
from .segment import Framing

# The CRC leaves out the leader epoch. Clients write -1 or 0 and brokers count up from 0, so this
# range shows any change to one byte of a -1.
_EPOCHS = range(-1, 0xFFFFFF)


class BatchFraming(Framing[BatchHeader]):
    """Bare batches, one after another, as in a Kafka segment."""

    head_size = HEADER_SIZE
    start = re.compile(rb"\0.{7}[\0-\x10].{3}(?:\xff{4}|\0...)\x02.{4}\0", re.DOTALL)

    def head(self, data: Bytes, position: int) -> tuple[BatchHeader, int]:
        header = read_header(data, position)
        return header, header.size

    def check(self, head: BatchHeader, entry: memoryview) -> None:
        if checksum(entry) != head.crc:
            check_batch(entry)  # words the error
        if head.leader_epoch not in _EPOCHS:
            raise InvalidBatchError(f"bad leader epoch: {head.leader_epoch}")
        if head.last_offset_delta < 0:
            raise InvalidBatchError(f"bad last offset delta: {head.last_offset_delta}")


BATCHES = BatchFraming()


def check_new_batch(batch: Bytes) -> bytearray:
    """A private copy of a batch, once it is sure that readers will be able to get past it."""
    if not isinstance(batch, Bytes):
        raise InvalidBatchError(f"a batch must be bytes, not {type(batch).__name__}")
    read_header(batch)  # before copying something huge
    copy = bytearray(batch)
    BATCHES.check(check_batch(copy), memoryview(copy))
    copy[:8] = bytes(8)  # its old base offset means nothing here
    with suppress(CodecError):  # storing needs no codec
        decode_batch(copy, control=True)
    return copy
