"""Forebay's embedded store: an append-only log of Kafka record batches in a directory."""

from .errors import (
    CodecError,
    DamageError,
    DiskError,
    InvalidArgumentError,
    InvalidBatchError,
    OffsetGoneError,
    StoreError,
    SyncError,
    TopicExistsError,
    UnknownTopicError,
)
from .layout import Cursor, Finding, Report, StoredBatch
from .records.record import Record
from .store import Store, open_store
from .topics import Topic

__all__ = [
    "CodecError",
    "Cursor",
    "DamageError",
    "DiskError",
    "Finding",
    "InvalidArgumentError",
    "InvalidBatchError",
    "OffsetGoneError",
    "Record",
    "Report",
    "Store",
    "StoreError",
    "StoredBatch",
    "SyncError",
    "Topic",
    "TopicExistsError",
    "UnknownTopicError",
    "open_store",
]
