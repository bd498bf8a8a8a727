"""Batches with keys and tags, and ways to watch and to spoil a commit log."""

from storage_local.records.builder import BatchBuilder, encode_headers
from storage_local.records.header import HEADER_SIZE, write_header
from storage_local.records.tags import TAG_HEADER

from .faults import NoSyncFileSystem
from .store import T0


def labelled(*records, size=20):
    """A batch of (key, tag, milliseconds after T0) records."""
    buffer = bytearray(HEADER_SIZE + len(records) * (size + 100))
    builder = BatchBuilder(memoryview(buffer), T0 + records[0][2])
    for key, tag, time in records:
        headers = encode_headers([] if tag is None else [(TAG_HEADER, tag.encode())])
        assert builder.append(T0 + time, key, bytes(size), headers)
    data = buffer[: builder.size]
    write_header(data, 0, len(records), builder.base_timestamp, builder.max_timestamp)
    return data


class Meter(NoSyncFileSystem):
    """Counts reads, and the bytes read from the log."""

    def __init__(self):
        self.reads = self.log_bytes = 0

    def read(self, path, *arguments):
        data = super().read(path, *arguments)
        self.reads += 1
        self.log_bytes += len(data) if "/commitlog/" in path else 0
        return data


def overwrite(path, position, data=b"wrong"):
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)
