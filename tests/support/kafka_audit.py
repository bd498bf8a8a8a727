"""Compare what Kafka stored with what a producer accepted. No I/O.

A producer numbers its records from 0, and a record's number decides its key.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kafka.partitioner.default import murmur2


class Stored(NamedTuple):
    number: int
    key: bytes
    partition: int
    time: float


class Growth(NamedTuple):
    """From `time` on, the topic could have this many partitions."""

    time: float
    partitions: int


class Audit(NamedTuple):
    lost: int
    duplicates: int
    #: Records that were stored though nobody sent them.
    invented: int
    #: Records behind a later one of their key in the same partition.
    reordered: int
    #: Records in a partition that no count gives, or only an older count than their key had used.
    misplaced: int

    @property
    def order_violations(self) -> int:
        return self.reordered + self.misplaced


def partition_of(key: bytes, partitions: int) -> int:
    """Where Java's producer puts a key, by another client's hash."""
    return (int(murmur2(key)) & 0x7FFFFFFF) % partitions


def covering_keys(most_partitions: int) -> list[bytes]:
    """A few keys that reach every partition, at every count up to `most_partitions`."""
    counts = range(1, most_partitions + 1)
    missing = {(count, partition) for count in counts for partition in range(count)}
    keys = []
    candidates = (b"key-%d" % number for number in itertools.count())
    while missing:
        key = next(candidates)
        if reached := missing & {(count, partition_of(key, count)) for count in counts}:
            missing -= reached
            keys.append(key)
    return keys


def audit(
    stored: Iterable[Stored], sent: int, growth: Sequence[Growth], unsure: Collection[int] = ()
) -> Audit:
    """Audit records 0 to `sent` - 1. `stored` has each partition's records in offset order.

    The `unsure` numbers may be missing: their process was killed before `send` had returned.
    """
    copies: Counter[int] = Counter()
    by_key: defaultdict[bytes, list[Stored]] = defaultdict(list)
    newest: dict[tuple[bytes, int], int] = {}
    reordered = 0
    for record in stored:
        copies[record.number] += 1
        if copies[record.number] > 1:
            continue
        by_key[record.key].append(record)
        place = record.key, record.partition
        reordered += record.number < newest.get(place, -1)
        newest[place] = max(record.number, newest.get(place, -1))
    return Audit(
        lost=sum(number not in copies and number not in unsure for number in range(sent)),
        duplicates=copies.total() - len(copies),
        invented=sum(not 0 <= number < sent for number in copies),
        reordered=reordered,
        misplaced=sum(_misplaced(key, records, growth) for key, records in by_key.items()),
    )


def _misplaced(key: bytes, records: list[Stored], growth: Sequence[Growth]) -> int:
    """A key may move on to a later count whenever its producer learns of it, but never back."""
    places = [partition_of(key, step.partitions) for step in growth]
    misplaced = current = 0
    for record in sorted(records):
        for index in range(current, len(growth)):
            if places[index] == record.partition and growth[index].time <= record.time:
                current = index
                break
        else:
            misplaced += 1
    return misplaced
