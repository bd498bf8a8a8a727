"""Cuts a batch that is too large for its topic, or has records that a broker refuses."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Protocol, Self, TypeVar

from storage_local.records.record import Record

from .encoding import Encoded, decode
from .failure import Failure, refusal

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")


class _Divisible(Protocol):
    """What this needs of a Sendable."""

    encoded: Encoded
    record_ids: Sequence[int]
    refusal: Failure | None

    def part(self, record_ids: Sequence[int], records: Sequence[Record], codec_id: int) -> Self: ...


_Batch = TypeVar("_Batch", bound=_Divisible)


def split(batch: _Batch, cuts: Iterable[int]) -> list[_Batch]:
    """Cut it before the records with these indexes, which rise."""
    records, codec_id = decode(batch.encoded)
    return [
        batch.part(batch.record_ids[start:end], records[start:end], codec_id)
        for start, end in pairwise((0, *cuts, len(records)))
    ]


def split_to_fit(batch: _Batch, largest: float) -> list[_Batch]:
    """Cut it into parts of about `largest` bytes. Return none if it fits, or is one record."""
    count = len(batch.record_ids)
    if count < 2:
        return []
    parts = min(math.ceil(len(batch.encoded.seal()) / largest), count)
    return split(batch, [count * n // parts for n in range(1, parts)]) if parts > 1 else []


def split_refused(batch: _Batch, failure: Failure, partition: str) -> list[_Batch]:
    """Cut out the records that the failure names, if any, and give their parts a `refusal`."""
    count = len(batch.record_ids)
    named = {index: why for index, why in failure.record_errors.items() if 0 <= index < count}
    if not named:
        return []
    assert failure.code is not None
    # Neighbours share a part if their reasons differ only in numbers, such as offsets.
    kinds = {index: why.translate(_WITHOUT_DIGITS) for index, why in named.items()}
    cuts = [index for index in range(1, count) if kinds.get(index) != kinds.get(index - 1)]
    parts = split(batch, cuts)
    for start, part in zip((0, *cuts), parts, strict=True):
        if start in named:
            what = f"Kafka refused a record for {partition}"
            part.refusal = refusal(what, failure.code, named[start])
    return parts
