"""What forwarding keeps under `spool/` in a store. docs/spool.md lists the files."""

import json
import os
from collections.abc import Iterable

from attrs import evolve

from storage_local import DamageError, Store, Topic, open_store
from storage_local.forwarding import POSITION_SIZE, POSITIONS, SETTINGS, fingerprint, is_forwarded
from storage_local.fs import write_error
from storage_local.reader import typed_errors

from .position import BLANK, Position, parse_position


def lock_path(root: str) -> str:
    return os.path.join(root, "spool", "forwarder.lock")


class SpoolDirectory:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._fs = store._live_layout.site.fs
        self._path = os.path.join(store.path, "spool")
        self._positions = os.path.join(store.path, POSITIONS)
        self._settings = os.path.join(store.path, SETTINGS)
        self._guesses = os.path.join(self._path, "guessed")
        #: A store of its own, for the batches that Kafka will never take.
        self.refused_path = os.path.join(self._path, "refused")

    @typed_errors
    def create(self, max_bytes: int | None = None) -> None:
        """With `max_bytes` the store becomes a spool, which deletes what has been forwarded."""
        with self.store._locked():
            self._fs.make_directory(self._path)
            self._fs.make_directory(self._positions)
            self._fs.create(lock_path(str(self.store.path)))
            settings = json.dumps({"max_bytes": max_bytes}).encode() + b"\n"
            if max_bytes is not None and self._read(self._settings, 4096) != settings:
                self._fs.replace(self._settings, settings)

    @typed_errors
    def max_bytes(self) -> int | None:
        """None for an ordinary store."""
        data = self._read(self._settings, 4096)
        try:
            return None if data is None else int(json.loads(data)["max_bytes"])
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise DamageError(self._settings, 0, 'it should hold {"max_bytes": NUMBER}') from None

    def topics(self) -> list[Topic]:
        """Those that are forwarded."""
        return list(filter(is_forwarded, self.store.topics()))

    @typed_errors
    def is_guessed(self, topic: str) -> bool:
        """Whether the topic was made without knowing how many partitions Kafka gives it."""
        return self._fs.size(os.path.join(self._guesses, topic)) is not None

    @typed_errors
    def note_guess(self, topic: str) -> None:
        """Call before making the topic."""
        self._fs.make_directory(self._guesses)
        self._fs.create(os.path.join(self._guesses, topic))
        self._fs.sync(self._guesses)
        self._fs.sync(self._path)

    def note_partitions(self, name: str, count: int) -> Topic:
        with self.store._locked():
            topic = self.store.topic(name)
            if topic.num_partitions < count:
                topic = self.store.add_partitions(name, count)
            if self.is_guessed(name):
                self._fs.remove(os.path.join(self._guesses, name))
        return topic

    @typed_errors
    def reserve_positions(self, topic: Topic) -> None:
        """Do this before records come, so that a disk which they fill can still be drained."""
        paths = [self.position_path(topic.name, n) for n in range(topic.num_partitions)]
        if all(map(self._fs.size, paths)):
            return
        with self.store._locked():
            for path in paths:
                if not self._fs.size(path):
                    self._fs.create(path)
                    self._fs.write(path, 0, [BLANK])

    def position_path(self, topic: str, partition: int) -> str:
        return os.path.join(self._positions, f"{topic}-{partition}")

    @typed_errors
    def position(self, topic: Topic, partition: int) -> Position | None:
        """None if the file is damaged."""
        start = Position(fingerprint(topic.id))
        for _ in range(3):  # a read may overlap the forwarder's write
            data = self._read(self.position_path(topic.name, partition), POSITION_SIZE)
            if not data or data == BLANK:
                return start
            if found := parse_position(data):
                return found if found.topic == start.topic else start
        return None

    @typed_errors
    def save(self, positions: Iterable[tuple[str, Position]], sync: bool) -> None:
        writes = [(path, 0, [position.to_bytes()], False, sync) for path, position in positions]
        for (path, *_), failure in zip(writes, self._fs.write_files(writes), strict=True):
            if failure:
                raise write_error(path, failure)
        if sync:
            for directory in (self._positions, self._path, str(self.store.path)):
                self._fs.sync(directory)

    def trim(self, topics: Iterable[Topic]) -> None:
        """Delete the segments that have been forwarded. The store holds back the rest."""
        if self.max_bytes() is None:  # it is no spool now, so nothing would be held back
            return
        self.store._retain([evolve(topic, retention_bytes=0) for topic in topics], 0)

    def set_aside(self, topic: str, partition: int, batch: bytearray) -> None:
        with open_store(self.refused_path, fsync=True) as refused:
            (result,) = refused._append_many([(topic, partition, [batch])])
        if not isinstance(result, int):
            raise result

    def refused_count(self) -> int:
        if not os.path.isdir(self.refused_path):
            return 0
        with open_store(self.refused_path, create=False) as refused:
            partitions = ((t.name, n) for t in refused.topics() for n in range(t.num_partitions))
            return sum(refused.end_offset(*partition) for partition in partitions)

    def _read(self, path: str, size: int) -> bytes | None:
        try:
            return self._fs.read(path, 0, size)
        except FileNotFoundError:
            return None
