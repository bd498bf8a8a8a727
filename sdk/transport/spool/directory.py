"""The files that forwarding keeps under `spool/` in a store. docs/formats.md describes them.

They hold how far each log has been forwarded (Position), and the partition counts that each topic
has had (Generation).
"""

import json
import os
import stat
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from attrs import evolve, frozen

from storage_local import DamageError, DiskError, Store, StoreError, Topic, open_store
from storage_local.forwarding import (
    CLUSTERS,
    POSITION_SIZE,
    POSITIONS,
    fingerprint,
    is_forwarded,
    is_sound_position,
    is_spool,
)
from storage_local.io.fs import SPOOL_SETTINGS, FileSystem, restrict, write_error
from storage_local.log.marker import MARKER, make_directories
from storage_local.log.read import typed_errors
from storage_local.records.header import crc32c
from storage_local.topics import MAX_PARTITIONS

from ..kafka.protocol import ProducerId
from ..kafka.settings import REMEMBERED_BATCHES
from .fence import Fence

#: A position that has never been saved.
BLANK = bytes(POSITION_SIZE)
#: Stands for the id of a cluster or a Kafka topic that is not known.
UNKNOWN = bytes(8)

_FORMAT_1 = struct.Struct(">B8s8sqqhi")
_FORMAT_2 = struct.Struct(">B8s8sqqh8sqiq" + "qi" * REMEMBERED_BATCHES + "x")


#: A file, and the number of a position in it.
Slot = tuple[str, int]

#: The partition count of a topic that nobody has described. It has one log.
UNKNOWN_COUNT = 0

_SUBDIRECTORIES = {"spool", "topics", "journal", "ends", "damaged", "follow", "readers"}
_COUNTS_EXAMPLE = "a list of partition counts"
_LARGEST_JSON = 1 << 20
_BLOCK = 4096
_SPARE_BYTES = 256 << 10  # the positions for placing records in about 2,000 partitions


@frozen
class Position:
    """How far a log has been forwarded, and the stamps of its batches in doubt.

    It is a few bytes that are overwritten in place. They lie in one sector, so power loss leaves
    either the old bytes or the new, and saving them needs no free space.
    """

    #: Tells the local topic from an earlier one of the same name.
    topic: bytes
    #: The cluster has every record before this local offset, or has refused it for good.
    offset: int = 0
    cluster: bytes = UNKNOWN
    #: The batches in doubt were sent as this producer, to the topic whose id starts like this.
    producer: ProducerId | None = None
    kafka_topic: bytes = UNKNOWN
    #: For each batch in doubt: the local offset at which it ends, and its sequence.
    in_doubt: tuple[tuple[int, int], ...] = ()
    #: `PartitionSender.acknowledged_end` before the first batch in doubt.
    acknowledged_end: int | None = None
    #: During a repartition: the offset at which it ends, and Kafka's partition count. Otherwise 0.
    repartition_end: int = 0
    repartition_count: int = 0
    #: Format 1 kept only the first sequence in doubt. The next five batches follow on from it.
    first_sequence: int | None = None

    def to_bytes(self) -> bytes:
        unused = [(0, 0)] * (REMEMBERED_BATCHES - len(self.in_doubt))
        data = _FORMAT_2.pack(
            2, self.topic, self.cluster, self.offset, *(self.producer or (-1, -1)),
            self.kafka_topic, -1 if self.acknowledged_end is None else self.acknowledged_end,
            self.repartition_count, self.repartition_end, *chain(*self.in_doubt, *unused),
        )  # fmt: skip
        return data + crc32c(data).to_bytes(4)


def parse_position(data: bytes) -> Position | None:
    """Decode a position, or return None if the bytes are damaged."""
    if not is_sound_position(data):
        return None
    layout = _FORMAT_1 if data[0] == 1 else _FORMAT_2
    _, topic, cluster, offset, producer_id, epoch, *rest = layout.unpack_from(data)
    producer = ProducerId(producer_id, epoch) if producer_id >= 0 else None
    if layout is _FORMAT_1:
        return Position(topic, offset, cluster, producer, first_sequence=rest[0])
    kafka_topic, acknowledged_end, repartition_count, repartition_end, *pairs = rest
    in_doubt = tuple(pair for pair in zip(pairs[::2], pairs[1::2], strict=True) if pair[0])
    return Position(
        topic, offset, cluster, producer, kafka_topic, in_doubt,
        acknowledged_end if acknowledged_end >= 0 else None, repartition_end, repartition_count,
    )  # fmt: skip


class Generation(NamedTuple):
    """The local logs that hold a topic's records for one partition count.

    Whenever a topic's partition count changes, the spool adds that many logs to the local topic,
    and producers move on to them. So a log's number tells which count its records were placed by. A
    key's records stay in order if earlier generations are forwarded first.
    """

    first_log: int
    partitions: int

    @property
    def logs(self) -> range:
        return range(self.first_log, self.first_log + max(self.partitions, 1))


@typed_errors
def prepare_spool(root: str) -> None:
    """Make a new spool private. Refuse a store that is not a spool."""
    if not os.path.lexists(root):
        make_directories(FileSystem(), os.path.dirname(root), sync=True)
        os.makedirs(root, mode=0o700, exist_ok=True)
        return
    if is_spool(root):
        return
    if os.path.isdir(root) and not os.listdir(root):
        with suppress(PermissionError):  # it is another user's
            restrict(os.path.realpath(root), _allowed_in(os.stat(root).st_mode))
    with open_store(root, create=False) as store:
        names = [topic.name for topic in store.topics()]
    if is_spool(root):  # another producer has made it one meanwhile
        return
    if names:
        raise StoreError(
            f"{root} is a store with the topic {names[0]!r}, and a spool would send that to "
            "the cluster and delete it: give spool a directory of its own"
        )
    _close_subdirectories(root)


def _allowed_in(mode: int) -> int:
    """The mode for a spool in a directory of this mode. A group that may write is to share it."""
    # Anyone may write to /tmp, so that does not invite a group. Its setgid bit would.
    is_shared = mode & stat.S_IWGRP and (mode & stat.S_ISGID or not mode & stat.S_IWOTH)
    return 0o770 if is_shared else 0o700


def _close_subdirectories(root: str) -> None:
    """Keep other users out of a new spool whose directory stays open to them.

    This makes `spool/` private. The other directories copy its mode: see `allowed_mode`.
    """
    mode = os.stat(root).st_mode
    allowed = _allowed_in(mode)
    if not mode & 0o777 & ~allowed:
        return
    for name in sorted(_SUBDIRECTORIES.intersection(os.listdir(root))):
        path = os.path.join(root, name)
        if os.path.exists(os.path.join(root, MARKER)):  # a store without topics, so it is ours
            restrict(path, allowed)
        elif os.lstat(path).st_mode & 0o777 & ~allowed:
            raise StoreError(
                f"a spool would keep its files in {path}, which other users can open: "
                "give spool a directory of its own"
            )
    os.makedirs(os.path.join(root, "spool"), mode=allowed, exist_ok=True)


class SpoolDirectory:
    def __init__(self, store: Store, cluster_id: str | None = None) -> None:
        """A store that is not a spool has positions for each cluster, so it needs `cluster_id`."""
        self.store = store
        self.cluster_id = cluster_id
        self.fs: FileSystem = store.log.site.fs
        self.path = os.path.join(store.path, "spool")
        self._settings = os.path.join(store.path, SPOOL_SETTINGS)
        self._positions = self._shared_positions = os.path.join(store.path, POSITIONS)
        self.lock_path = os.path.join(self.path, "forwarder.lock")
        self.users_path = os.path.join(self.path, "users.lock")
        self.cluster_path = os.path.join(self.path, "cluster.json")
        self._queues = os.path.join(self.path, "queues")
        self._spare = os.path.join(self.path, "spare")
        self._directories = [self.path, self._positions]
        if cluster_id is not None:
            name = fingerprint(cluster_id).hex()
            self._positions = os.path.join(self._positions, CLUSTERS, name)
            self._directories += os.path.dirname(self._positions), self._positions
            self.lock_path = os.path.join(self.path, f"forwarder-{name}.lock")

    @typed_errors
    def create(self, max_bytes: int | None = None) -> None:
        """Make the files. `max_bytes` makes the store a spool, which deletes what is forwarded."""
        with self.store.log.locked():
            for directory in self._directories:
                self.fs.make_directory(directory)
            self.fs.create(self.lock_path)
            if max_bytes is not None:
                self.write_json(self._settings, {"max_bytes": max_bytes})
                if (found := self.fs.size(self._spare) or 0) < _SPARE_BYTES:
                    with suppress(OSError, DiskError):  # a full spool must still open
                        self._extend(self._spare, found, _SPARE_BYTES)

    @typed_errors
    def open_fence(self) -> Fence:
        """Tie this process to the store that is here now. Call `create` first."""
        if self.cluster_id is not None:
            return Fence(self.store, [self.lock_path])
        self.fs.create(self.users_path)
        return Fence(self.store, [self.lock_path, self.users_path])

    def max_bytes(self) -> int | None:
        """Return the spool's size limit, or None for an ordinary store."""
        example = '{"max_bytes": NUMBER}'
        match self.read_json(self._settings, example):
            case None:
                return None
            case {"max_bytes": int(number)}:
                return number
        raise DamageError(self._settings, 0, f"it should hold {example}")

    def topics(self) -> list[Topic]:
        """Return the topics that are forwarded."""
        return list(filter(is_forwarded, self.store.topics()))

    def generations(self, topic: Topic) -> list[Generation]:
        """Return a topic's generations, oldest first. A store that is not a spool has one."""
        found: list[Generation] = []
        for count in self._counts(topic.name) or [topic.num_partitions]:
            found.append(Generation(found[-1].logs.stop if found else 0, count))
        if found[-1].logs.stop < topic.num_partitions:  # somebody has added some by hand
            found[-1] = Generation(found[-1].first_log, topic.num_partitions - found[-1].first_log)
        return found

    @typed_errors
    def set_count(
        self, name: str, count: int, is_guess: bool, **settings: int | None
    ) -> Generation:
        """Record a topic's partition count, and return its newest generation.

        A new count starts a generation. A guess replaces no count but UNKNOWN_COUNT.
        """
        store = self.store
        with store.log.locked():
            old = store.log.find(name)
            if old is None:
                store.log.catalog.check_no_rival(name)  # or we would replace its counts
                counts = self._counts(name) or []
            else:
                counts = [generation.partitions for generation in self.generations(old)]
            if not counts or (
                counts[-1] != count and (counts[-1] == UNKNOWN_COUNT or not is_guess)
            ):
                counts.append(count)
            self.fs.make_directory(os.path.dirname(path := self._counts_path(name)))
            self.write_json(path, counts)  # first, so that no log is ever without its count
            total = sum(max(each, 1) for each in counts)
            topic = old or store.ensure_topic(name, total, **settings)
            if topic.num_partitions < total:
                topic = store.add_partitions(name, total)
            self.reserve_positions(topic)
        return Generation(total - max(counts[-1], 1), counts[-1])

    def _counts(self, name: str) -> list[int] | None:
        counts = self.read_json(path := self._counts_path(name), _COUNTS_EXAMPLE)
        if counts is None or (
            isinstance(counts, list) and all(type(each) is int and each >= 0 for each in counts)
        ):
            return counts
        raise DamageError(path, 0, f"it should hold {_COUNTS_EXAMPLE}")

    def _counts_path(self, name: str) -> str:
        return os.path.join(self.path, "counts", f"{name}.json")

    def queue_counts(self, name: str) -> dict[str, int]:
        """Return how many queues each of RocketMQ's brokers had for a topic, if that was saved."""
        with suppress(StoreError):  # the cluster's answer will replace it
            counts = self.read_json(os.path.join(self._queues, f"{name}.json"), "queue counts")
            if isinstance(counts, dict) and all(
                broker.isprintable() and type(count) is int and 0 < count <= MAX_PARTITIONS
                for broker, count in counts.items()
            ):
                return counts
        return {}

    @typed_errors
    def save_queue_counts(self, name: str, counts: Mapping[str, int]) -> None:
        with self.store.log.locked():
            self.fs.make_directory(self._queues)
            self.write_json(os.path.join(self._queues, f"{name}.json"), counts)

    def forget_queue_counts(self) -> None:
        for name in self.fs.names(self._queues):
            self.fs.remove(os.path.join(self._queues, name))

    def slot(self, topic: str, log: int) -> Slot:
        return os.path.join(self._positions, f"{topic}-{log}"), 0

    def repartition_slot(self, topic: str, partition: int) -> Slot:
        """Return the slot for a repartition's records in one of Kafka's partitions."""
        return os.path.join(self._positions, f"{topic}-p"), partition

    def reserve_positions(self, topic: Topic) -> None:
        """Allocate a topic's positions before records come, so that a full disk can be emptied."""
        self.reserve(self.slot(topic.name, log) for log in range(topic.num_partitions))

    @typed_errors
    def reserve(self, slots: Iterable[Slot], may_use_spare: bool = False) -> None:
        """Make files reach as far as these slots. On a full disk, the spare file can make room."""
        sizes = {path: (number + 1) * POSITION_SIZE for path, number in slots}
        if all((self.fs.size(path) or 0) >= size for path, size in sizes.items()):
            return
        with self.store.log.locked():
            for path, size in sizes.items():
                if (found := self.fs.size(path) or 0) < size:
                    try:
                        self._extend(path, found, size)
                    except (OSError, DiskError):
                        if not (may_use_spare and (spare := self.fs.size(self._spare))):
                            raise
                        self.fs.truncate(self._spare, max(spare - size - 2 * _BLOCK, 0))
                        self._extend(path, found, size)

    def _extend(self, path: str, start: int, end: int) -> None:
        self.fs.create(path)
        self.fs.write(path, start, [bytes(end - start)])

    def position(self, topic: Topic, log: int) -> Position | None:
        """Return a log's position, or None if its file is damaged."""
        start = Position(fingerprint(topic.id))
        position = self.read(self.slot(topic.name, log), start)
        if position is start and self.cluster_id is not None:
            # Format 1 had one position for all clusters, which names the one that it is for.
            path = os.path.join(self._shared_positions, f"{topic.name}-{log}")
            shared = self.read((path, 0), start)
            if shared and shared.cluster == fingerprint(self.cluster_id):
                return shared
        return position

    @typed_errors
    def read(self, slot: Slot, start: Position) -> Position | None:
        """Read a slot. Return `start` if it is blank or for other records, and None if damaged."""
        path, number = slot
        for _ in range(3):  # a read may overlap the forwarder's write
            data = self._read(path, number * POSITION_SIZE, POSITION_SIZE)
            if not data or BLANK.startswith(data):
                return start
            if found := parse_position(data):
                return found if found.topic == start.topic else start
        return None

    @typed_errors
    def save(self, positions: Iterable[tuple[Slot, Position]]) -> None:
        writes = [
            (path, number * POSITION_SIZE, [position.to_bytes()], False, False)
            for (path, number), position in positions
        ]
        for (path, *_), failure in zip(writes, self.fs.write_files(writes), strict=True):
            if failure:
                raise write_error(path, failure)

    @typed_errors
    def sync(self, paths: Iterable[str]) -> None:
        """Make the positions in these files survive power loss."""
        for path in (*paths, *reversed(self._directories), str(self.store.path)):
            self.fs.sync(path)

    def trim(self, topics: Iterable[Topic]) -> None:
        """Delete the segments that have been forwarded. The store holds back the rest."""
        # It is no longer a spool, so unsent records would be deleted too.
        if self.max_bytes() is None:
            return
        self.store.log.retain([evolve(topic, retention_bytes=0) for topic in topics], 0)

    @typed_errors
    def read_json(self, path: str, example: str) -> Any:
        """Return a file's value, or None if there is no such file."""
        data = self._read(path, 0, _LARGEST_JSON)
        try:
            return None if data is None else json.loads(data)
        except (ValueError, RecursionError):
            raise DamageError(path, 0, f"it should hold {example}") from None

    @typed_errors
    def write_json(self, path: str, value: object) -> None:
        """Replace a file atomically, even across power loss. Hold the store's lock."""
        data = json.dumps(value).encode() + b"\n"
        if self._read(path, 0, _LARGEST_JSON) != data:
            self.fs.replace(path, data)
            self.fs.sync(os.path.dirname(path))

    def _read(self, path: str, position: int, size: int) -> bytes | None:
        try:
            return self.fs.read(path, position, size)
        except FileNotFoundError:
            return None
