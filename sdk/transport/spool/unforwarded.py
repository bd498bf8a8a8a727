"""The records that one producer has spooled, until it has seen that they were forwarded.

The files cannot show that records are gone: a deleted log looks like one with nothing left to
send, and the forwarder moves past a gap. So a position counts only if its log is still whole.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from attrs import define

from storage_local import StoreError
from storage_local.io import threads
from storage_local.log.ends import recorded_losses
from storage_local.log.read import typed_errors

from .directory import SpoolDirectory
from .fence import Fence

_MAY_BE_LOST = "may never be forwarded"
_SHORTEST_PAUSE = 0.1
_PAUSE_PER_SECOND_OF_CHECKING = 50  # many logs make a check slow


@define
class _Span:
    """Offsets of one log. `count` of them are ours at most, and other producers have the rest."""

    start: int
    end: int
    count: int
    topic_id: str | None = None

    def count_in(self, start: int, end: int) -> int:
        return min(max(min(end, self.end) - max(start, self.start), 0), self.count)

    def drop_before(self, offset: int) -> None:
        self.count, self.start = self.count_in(offset, self.end), max(offset, self.start)


class Unforwarded:
    """Any thread may use it."""

    def __init__(
        self, directory: SpoolDirectory, fence: Fence, report: Callable[[str], None]
    ) -> None:
        self._directory = directory
        self._fence = fence
        self._report = report
        #: A queue, so that the sender never waits for a check.
        self._added: deque[tuple[str, int, int, int]] = deque()
        self._check_at = 0.0
        self._earlier_gaps = self._gaps()
        self._lock = threads.RLock()  # guards the fields below
        self._spans: dict[tuple[str, int], _Span] = {}
        self._losses: Counter[str] = Counter()
        #: How many records are gone, and have not been taken with `take_losses`.
        self.lost = 0

    def add(self, topic: str, log: int, offset: int, count: int) -> None:
        self._added.append((topic, log, offset, count))

    def check_if_due(self) -> None:
        """Call this often. Records that were forwarded since the last check may count as lost."""
        if (began := time.monotonic()) >= self._check_at or not self._fence.was_intact:
            self.check()
            pause = (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_CHECKING
            self._check_at = began + max(pause, _SHORTEST_PAUSE)

    def check(self) -> None:
        """Forget the records that have been forwarded, and report those that are gone."""
        with self._lock:
            losses = self._take_added()
            with suppress(StoreError):  # the forwarder reports that, and the next check may work
                self._check_logs(losses)
            if not self._fence.is_intact():
                losses[self._fence.reason] += sum(span.count for span in self._spans.values())
                self._spans.clear()
            causes = {f"{_MAY_BE_LOST}: {why}": count for why, count in losses.items() if count}
            self._losses.update(causes)
            self.lost = self._losses.total()
        for cause, count in causes.items():
            self._report(f"{count} record(s) {cause}")

    def take_losses(self) -> dict[str, int]:
        """Count, by cause, the records that checks have found gone. Each is counted once."""
        with self._lock:
            losses, self._losses, self.lost = self._losses, Counter(), 0
        return dict(losses)

    def _take_added(self) -> Counter[str]:
        losses: Counter[str] = Counter()
        for _ in range(len(self._added)):
            name, log, offset, count = self._added.popleft()
            span = self._spans.get((name, log))
            if span and offset >= span.end:
                span.end, span.count = offset + count, span.count + count
                continue
            if span:  # the log has started again
                losses[self._deleted(name, log)] += span.count
            self._spans[name, log] = _Span(offset, offset + count, count)
        return losses

    def _check_logs(self, losses: Counter[str]) -> None:
        # In this order, so that whatever has made a position wrong is seen after it.
        positions = {}
        for key, span in self._spans.items():
            with suppress(StoreError):  # one log's damage must not hide another's loss
                positions[key] = self._position(*key, span)
        gaps = self._gaps() - self._earlier_gaps if positions else ()
        if not self._fence.is_intact():
            return
        for (name, log), position in positions.items():
            span = self._spans[name, log]
            own = sorted((start, end) for of, start, end in gaps if of == f"{name}-{log}")
            for start, end in [(span.start, span.end)] if position is None else own:
                losses[self._deleted(name, log)] += span.count_in(start, end)
                span.drop_before(end)
            span.drop_before(position or 0)
            if not span.count:
                del self._spans[name, log]

    @typed_errors
    def _position(self, name: str, log: int, span: _Span) -> int | None:
        """Return how far a log has been forwarded, or None if it no longer reaches `span.end`."""
        store = self._directory.store
        topic = store.log.find(name)
        if topic is None or topic.id != (span.topic_id or topic.id):
            return None
        span.topic_id = topic.id
        position = self._directory.position(topic, log)
        if store.log.layout.end_offset(topic, log) < span.end:
            return None
        return position.offset if position else 0

    @typed_errors
    def _gaps(self) -> set[tuple[str, int, int]]:
        """Return each log and range of offsets that a writer has found missing and has skipped."""
        paths = (each.path.split("/") for each in recorded_losses(self._directory.store.log.site))
        ranges = ((log, name.removesuffix(".lost").split("-")) for *_, log, name in paths)
        return {(log, int(start), int(end)) for log, (start, end) in ranges}

    def _deleted(self, name: str, log: int) -> str:
        return f"{self._directory.store.path / f'{name}-{log}'} was deleted or cut short"
