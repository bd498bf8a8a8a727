"""Work out one compression level from the options that can set it.

`compression_level` means what librdkafka's does. The options for one codec mean what Java's do.
"""

from attrs import frozen

from ..errors import InvalidValueError
from .checks import number

_DEFAULT = -1
_JAVA_FAST_LZ4 = 9  # any other level is Java's high compressor
_LEAST_HIGH_LZ4 = 3
_RANGES = {"gzip": (0, 9), "lz4": (0, 12), "zstd": (-131_072, 22)}


@frozen(kw_only=True)
class CodecLevels:
    """Each applies only while `compression_type` is its codec."""

    compression_gzip_level: int | None = number(None, _DEFAULT, 9)
    compression_lz4_level: int | None = number(None, 1, 17)
    compression_zstd_level: int | None = number(None, *_RANGES["zstd"])

    def level_for(self, codec: str) -> int | None:
        gzip, lz4 = self.compression_gzip_level, self.compression_lz4_level
        if codec == "gzip" and gzip != _DEFAULT:
            return gzip
        if codec == "lz4" and lz4 is not None and lz4 != _JAVA_FAST_LZ4:
            return min(max(lz4, _LEAST_HIGH_LZ4), _RANGES["lz4"][1])
        return self.compression_zstd_level if codec == "zstd" else None


def checked_level(codec: str, level: int) -> int | None:
    """The level that `compression_level` gives this codec, or None for the codec's default."""
    if level == _DEFAULT or (codec, level) == ("snappy", 0):  # librdkafka's one level for snappy
        return None
    if codec not in _RANGES:
        raise InvalidValueError(
            f"compression_level is {level}, but compression_type {codec!r} has no levels; "
            "remove it, or choose 'gzip', 'lz4' or 'zstd'"
        )
    low, high = _RANGES[codec]
    if not low <= level <= high:
        raise InvalidValueError(
            f"compression_level must be from {low} to {high} for {codec}, "
            f"or {_DEFAULT} for its default, not {level}"
        )
    return level
