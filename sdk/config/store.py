"""Options that only a target with a directory reads."""

from attrs import frozen

from .checks import INT64_MAX, flag, number


@frozen(kw_only=True)
class StoreOptions:
    fsync: bool = flag(False)
    journal: bool = flag(True)

    # Settings for the topics that this producer creates. None leaves the store's default.
    num_partitions: int | None = number(None, 1, 100_000)
    segment_bytes: int | None = number(None, 1)
    segment_ms: int | None = number(None, 1, INT64_MAX)
    retention_bytes: int | None = number(None, -1, INT64_MAX)
    retention_ms: int | None = number(None, -1, INT64_MAX)
