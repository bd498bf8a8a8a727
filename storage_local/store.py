"""Open a store and manage its topics. Reading is in reader.py, and appending in writer.py."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from attrs import evolve

from .directory import layout_class, make_directories
from .errors import (
    DamageError,
    InvalidArgumentError,
    StoreError,
    TopicExistsError,
)
from .fs import FileSystem
from .journal import recovery
from .journal.format import DIRECTORY as JOURNALS
from .layout import Finding, Report
from .reader import typed_errors
from .segment import set_aside
from .topics import (
    Topic,
    check_topic_name,
    new_id,
    new_topic,
    with_settings,
)
from .writer import StoreWriter

if TYPE_CHECKING:  # messaging/ is imported on first use, since most programs never need it
    from .messaging.named_reader import Reader


@typed_errors
def open_store(
    path: str | os.PathLike[str],
    *,
    fsync: bool = False,
    create: bool = True,
    layout: str | None = None,
    _fs: FileSystem | None = None,
) -> "Store":
    """Open the store in a directory, which is made if it is missing and `create` is set.

    With `fsync`, an append returns only once it would survive power loss. `layout` None keeps an
    existing store's own and gives a new one "partitioned". `_fs` is for our own tests.
    """
    if not isinstance(path, str | os.PathLike) or not (name := os.fsdecode(path)) or "\0" in name:
        raise InvalidArgumentError(f"path must name a directory, not {path!r:.60}")
    if layout is not None:
        layout_class(layout)
    root, fs = os.path.realpath(name), _fs or FileSystem()
    is_new = fs.size(root) is None
    if is_new and not create:
        raise StoreError(f"there is no store at {name}: no such directory")
    if is_new:
        make_directories(fs, root, fsync)
    if not os.path.isdir(root):
        raise StoreError(f"{name} is a file, but a store needs a directory")
    store = Store(root, fs, fsync, layout)
    if create and (is_new or layout) and not store._marked:
        store._check_writable()
    return store


class Store(StoreWriter):
    """An append-only log of record batches. Threads may share it, and it survives a fork."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Store {self._site.root!r}>"

    @typed_errors
    def finish_journals(self) -> int:
        """Store the records that dead producers left in their journals, and return how many."""
        self._knows_of_journals = True
        return recovery.finish_orphans(self)

    @typed_errors
    def release_due(self) -> int:
        """Release the delayed messages that are due, as a running producer would. Return how many.

        It also finishes dead producers' journals, and the commits that their death interrupted.
        """
        from .messaging.release import release_due
        from .messaging.timer import Timer

        return release_due(self, Timer(self), wait=True)

    def reader(
        self,
        group: str,
        topic: str,
        *,
        tags: str | None = None,
        retry_delays_ms: Sequence[int] | None = None,
    ) -> "Reader":
        """Read all of a topic from where this group left off. One reader at a time may do so.

        A rejected message comes back after each of `retry_delays_ms`, by default RocketMQ's 16
        from 10 seconds to 2 hours, and then goes to the topic %DLQ%group.
        """
        from .messaging.named_reader import Reader

        return Reader(self, group, topic, tags, retry_delays_ms)

    def create_topic(self, name: str, num_partitions: int = 1, **settings: int | None) -> Topic:
        """The settings are `segment_bytes`, `segment_ms`, `retention_bytes` and `retention_ms`."""
        wanted = new_topic(name, num_partitions=num_partitions, **settings)
        with self._locked():
            if self._find(name):
                raise TopicExistsError(f"topic {name!r} already exists in {self.path}")
            return self._save(wanted, None)

    def ensure_topic(
        self,
        name: str,
        num_partitions: int | None = None,
        segment_bytes: int | None = None,
        segment_ms: int | None = None,
        retention_bytes: int | None = None,
        retention_ms: int | None = None,
    ) -> Topic:
        """Create a topic unless it exists, in which case it keeps its own settings."""
        wanted = new_topic(
            name,
            num_partitions=num_partitions,
            segment_bytes=segment_bytes,
            segment_ms=segment_ms,
            retention_bytes=retention_bytes,
            retention_ms=retention_ms,
        )
        with self._locked():
            return self._find(name) or self._save(wanted, None)

    def configure_topic(self, name: str, **settings: int | None) -> Topic:
        """Change some of a topic's settings, for every process."""
        with self._locked():
            old = self.topic(name)
            new = with_settings(old, settings)
            if new.num_partitions < old.num_partitions:
                raise InvalidArgumentError(
                    f"topic {name!r} has {old.num_partitions} partitions, and cannot "
                    f"shrink to {new.num_partitions}"
                )
            return self._save(new, old)

    def add_partitions(self, name: str, num_partitions: int) -> Topic:
        """Grow a topic to `num_partitions` in all. Keys then map to other partitions."""
        return self.configure_topic(name, num_partitions=num_partitions)

    def delete_topic(self, name: str) -> None:
        """Delete a topic and all its records."""
        check_topic_name(name)
        self.finish_journals()  # or they would bring the topic back
        with self._locked():
            if not self._catalog.is_being_deleted(name):
                with suppress(DamageError):  # its settings are about to go anyway
                    self.topic(name)
                self._announce_change()
                self._catalog.begin_deletion(name)
            self._finish_deletion(name)

    def apply_retention(self, now_ms: int | None = None) -> int:
        """Delete the segments that topics' limits no longer cover, and return how many."""
        if all(topic.retention_ms == topic.retention_bytes == -1 for topic in self.topics()):
            return 0
        with self._locked():
            now_ms = time.time_ns() // 1_000_000 if now_ms is None else now_ms
            return self._layout.apply_retention(self.topics(), now_ms)

    @typed_errors
    def verify(self) -> Report:
        """Check every batch, record and index. Takes no lock and changes nothing."""
        report = self._verify()
        if report.findings:  # a live writer's half-made change does not show twice
            first, report = set(report.findings), self._verify()
            report.findings = [finding for finding in report.findings if finding in first]
        return report

    def repair(self) -> list[Finding]:
        """Move damaged bytes to `damaged/`, keep every sound batch, and rebuild the indexes.

        Offsets do not change: an empty batch stands in for the records that were lost. Dead
        producers' journals are finished too.
        """
        from .messaging.upkeep import repair_notes

        with self._locked():
            self._announce_change()
            for name in self._catalog.names(".gone"):
                self._finish_deletion(name)
            mended = [self._reset_settings(*item) for item in self._damaged_settings().items()]
            for topic, count, finding in list(self._hidden_partitions(self.topics())):
                self._save(evolve(topic, num_partitions=count), topic)
                mended.append(evolve(finding, remedy=f"the topic now has {count} partitions"))
            mended += self._layout.repair(self.topics()) + repair_notes(self)
            waiting = self._journal_findings()
            self.finish_journals()
            return mended + [evolve(each, remedy="stored them") for each in waiting]

    def _verify(self) -> Report:
        from .messaging.upkeep import check_notes

        self._check_open()
        damaged = self._damaged_settings()
        report = Report([Finding(e.path, e.position, e.reason) for e in damaged.values()])
        topics = self._topics_but(damaged)
        report.findings += [finding for _, _, finding in self._hidden_partitions(topics)]
        self._live_layout.verify(topics, report)
        report.findings += check_notes(self)
        with suppress(DamageError):  # which is among the findings already
            report.findings += self._journal_findings()
        return report

    def _hidden_partitions(self, topics: list[Topic]) -> Iterator[tuple[Topic, int, Finding]]:
        """Settings that are older than the log, as after power loss, hide records from readers."""
        counts = self._live_layout.discover()
        for topic in topics:
            beyond = range(topic.num_partitions, counts.get(topic.name, 0))
            if last := next((n for n in reversed(beyond) if self._layout.size(topic, n)), 0):
                problem = f"partition {last} has records, but the settings leave it out"
                yield topic, last + 1, Finding(self._catalog.path(topic.name), 0, problem)

    def _journal_findings(self) -> list[Finding]:
        path = os.path.join(self._site.root, JOURNALS)
        return [
            Finding(path, 0, f"{count} records of {topic}-{number} wait in a dead writer's journal")
            for (topic, number), count in self.waiting_in_journals().items()
        ]

    def _damaged_settings(self) -> dict[str, DamageError]:
        damaged = {}
        for name in self._catalog.names():
            try:
                self._catalog.load(name)
            except DamageError as error:
                damaged[name] = error
        return damaged

    def _reset_settings(self, name: str, damage: DamageError) -> Finding:
        fs = self._site.fs
        copy = set_aside(fs, self._site.root, damage.path, 0, fs.size(damage.path) or 0)
        count = self._layout.discover().get(name, 1)
        self._catalog.save(Topic(name, count, id=new_id(), imported=True))
        remedy = f"reset to the defaults, which keep everything; the old file is {copy}"
        return Finding(damage.path, damage.position, damage.reason, remedy)
