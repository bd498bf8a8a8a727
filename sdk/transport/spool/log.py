"""One local partition as the forwarder holds it: what is left to read, and its position."""

from contextlib import suppress
from itertools import islice

from attrs import define, evolve

from storage_local import StoreError, Topic
from storage_local.forwarding import fingerprint
from storage_local.records.header import MARK_MASK

from ..kafka.partition import SEQUENCES
from ..kafka.settings import REMEMBERED_BATCHES
from .generations import Generation
from .position import Position
from .progress import Progress, Shared
from .source import Source


@define(eq=False)
class Log:
    number: int
    generation: Generation
    source: Source
    progress: Progress
    #: After an error from the store, it waits until then.
    retry_at: float = 0.0

    @property
    def partition(self) -> int:
        return self.number - self.generation.first_log

    @property
    def is_behind(self) -> bool:
        return self.progress.offset < self.source.end or bool(self.retry_at)


def open_log(shared: Shared, topic: Topic, number: int, generation: Generation) -> Log:
    directory, store = shared.directory, shared.directory.store
    slot, position = directory.slot(topic.name, number), directory.position(topic, number)
    problem = None if position else "is damaged"
    if position and position.offset > store.end_offset(topic.name, number):
        # A store of ours now marks the offsets that it has lost. A broker's log was replaced.
        problem = "is past the end of its log" * (position.offset > store.sync(topic.name, number))
    if position is None or problem:
        shared.report(f"{slot[0]} {problem}: all that is kept of that log will be sent again")
        position = Position(fingerprint(topic.id))
        directory.save([(slot, position)])
    if position.producer and position.first_sequence is not None and not topic.imported:
        position = evolve(position, in_doubt=_in_doubt_in_format_1(shared, topic, number, position))
    source = Source(store, topic, number, position.offset, shared.report)
    return Log(number, generation, source, Progress(shared, topic.name, slot, position))


def _in_doubt_in_format_1(
    shared: Shared, topic: Topic, number: int, position: Position
) -> tuple[tuple[int, int], ...]:
    found: list[tuple[int, int]] = []
    offset, sequence = position.offset, position.first_sequence or 0
    with suppress(StoreError):  # it is met again, and reported, when the log is read
        batches = shared.directory.store.read_batches(topic.name, number, offset)
        for header in (batch.header for batch in islice(batches, REMEMBERED_BATCHES)):
            if header.base_offset != offset or not header.record_count:
                break
            if header.attributes & MARK_MASK:  # so it was written later
                break
            offset = header.last_offset + 1
            found.append((offset, sequence))
            sequence = (sequence + header.record_count) % SEQUENCES
    return tuple(found)
