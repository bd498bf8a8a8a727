"""Delete a partition's oldest segments, by Kafka's rules. The store's lock is held."""

from collections.abc import Callable

from ..layout import Site
from ..topics import Topic
from .partition import Partition
from .writer import PartitionWriter


def apply_retention(
    site: Site,
    topic: Topic,
    partition: Partition,
    now_ms: int,
    writer: Callable[[], PartitionWriter],
) -> int:
    """Returns the number of segments deleted."""
    if topic.retention_ms == topic.retention_bytes == -1:
        return 0
    bases = partition.bases()
    expired = _count_expired(topic, partition, bases, now_ms)
    if not expired:
        return 0
    ends = bases[1 : expired + 1]
    if expired == len(bases):
        ends.append(writer().indexer.next_offset)
    held = site.hold(topic.name, partition.number)
    ends = [end for end in ends if held is None or end <= held]
    if len(ends) == len(bases):
        if ends[-1] == bases[-1]:  # it held only a torn tail
            ends.pop()
        else:
            writer().roll()  # the empty segment's name keeps the next offset
    if ends:
        _move_start(partition, ends[-1])
    return len(ends)


def _move_start(partition: Partition, start: int) -> None:
    """An empty file's name records the new start, which tells deleted segments from lost ones."""
    fs, listing = partition.fs, partition.listing()
    fs.sync(partition.directory)  # or power loss could leave no segment, and offsets restart
    try:
        fs.create(partition.start_file(start))
    except OSError:  # a disk with no inodes left must still be able to delete
        fs.remove(partition.segment(listing.bases[0]).index)
        fs.create(partition.start_file(start))
    fs.sync(partition.directory)
    for name in sorted(listing.names):
        if name[:20].isdecimal() and int(name[:20]) < start:
            fs.remove(f"{partition.directory}/{name}")
    partition.forget_before(start)


def _count_expired(topic: Topic, partition: Partition, bases: list[int], now_ms: int) -> int:
    fs = partition.fs
    sizes = [fs.size(partition.segment(base).log) or 0 for base in bases]
    remaining = sum(sizes)
    for count, (base, size) in enumerate(zip(bases, sizes, strict=True)):
        is_active = base == bases[-1]
        remaining -= size
        if is_active and not size:
            return count
        if 0 <= topic.retention_bytes <= remaining:
            continue
        if topic.retention_ms < 0:
            return count
        segment = partition.segment(base)
        newest, _ = segment.max_timestamp() if is_active else partition.sealed_max_timestamp(base)
        if now_ms - (newest if newest >= 0 else fs.modified_ms(segment.log)) <= topic.retention_ms:
            return count
    return len(bases)
