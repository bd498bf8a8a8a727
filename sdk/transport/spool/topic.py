"""Forward one topic's logs, so that each key's records reach its partition in order.

A generation whose count is Kafka's goes as it is, all logs at once. Any other is placed again, one
stretch of one log at a time. Work of one kind starts only when Kafka has answered for all the rest,
and an older generation always goes first.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from storage_local import StoreError, Topic

from ...routing.hints import HINTED
from ..kafka.cluster import Route
from ..kafka.failure import Failure
from ..kafka.settings import REMEMBERED_BATCHES
from .generations import NO_COUNT, generations, set_count
from .log import Log, open_log
from .placing import Placing
from .position import UNKNOWN
from .progress import Progress, Shared
from .source import Unsent, from_records

_TRY_AGAIN_AFTER = 0.5


class TopicForwarder:
    def __init__(self, topic: Topic, shared: Shared, is_spool: bool, keep_partitions: bool) -> None:
        self.topic = topic
        #: The store has changed since we last looked.
        self.is_stale = True
        #: It has more to read, once `buffer_memory` has room.
        self.needs_room = False
        self._shared = shared
        self._is_spool = is_spool
        self._keep_partitions = keep_partitions
        self._logs: list[Log] = []
        self._route: Route | None = None
        self._is_asking = False
        self._placing: tuple[Log, Placing] | None = None
        #: When we asked for Kafka's count and the logs' ends then; those ends once it has answered.
        self._asked: tuple[float, list[int]] | None = None
        self._confirmed_ends: list[int] = []

    @property
    def is_busy(self) -> bool:
        """The sender has some of our batches."""
        return any(progress.is_busy for progress in self._progresses())

    def routed(self, route: Route | Failure) -> None:
        shared, name = self._shared, self.topic.name
        self._is_asking = False
        if isinstance(route, Failure):
            if self._route is None or any(log.is_behind for log in self._logs):
                shared.troubles[self] = route
                self._ask()
            return
        shared.troubles.pop(self, None)
        shared.ready[name] = None
        self._route = None if route.is_void else route
        if self._asked and route.confirmed_at >= self._asked[0]:
            self._confirmed_ends, self._asked = self._asked[1], None
        count = len(route.leaders)
        if self._is_spool and self._route and self._newest_count() not in (NO_COUNT, count):
            with suppress(StoreError):  # it only spares later records being placed again
                set_count(shared.directory, name, count, is_guess=False)

    def recalled(self) -> None:
        """The topic has been replaced, so nothing that is in doubt can be in it."""
        self._drop_placing()
        for log in self._logs:
            log.progress.forget()
            log.progress.set_placing()
            log.source.seek(log.progress.offset)

    def close(self) -> None:
        for key in (self, *self._logs, *self._progresses()):
            self._shared.troubles.pop(key, None)

    def advance(self, now: float) -> float:
        """Hand the sender what it can take. Returns when to call again at the latest."""
        self.needs_room = False
        if self._route is None:
            if not self._is_asking:
                self._load_logs()
                if any(log.is_behind or log.source.has_grown() for log in self._logs):
                    self._ask()
            return math.inf
        if not self._end_placing(now):
            return self._next_retry()
        is_placing = any(self._must_place(log) for log in self._logs if log.is_behind)
        if self._next_retry() <= now or (self.is_stale and not is_placing):
            self._look(now)
        while self._start_work(now):
            pass
        if self.is_stale and not any(log.is_behind for log in self._logs):
            self._shared.ready[self.topic.name] = None
        return self._next_retry()

    def _look(self, now: float) -> None:
        """Note the logs' ends, the newest first. What came before a record is then seen too."""
        self._load_logs()
        self.is_stale = False
        for log in reversed(self._logs):
            if log.retry_at <= now:
                log.retry_at = 0.0
                self._shared.troubles.pop(log, None)
                with self._noting_errors(log, now):
                    log.source.sync()

    def _load_logs(self) -> None:
        directory = self._shared.directory
        topic = directory.store.topic(self.topic.name)
        if topic.id != self.topic.id or topic.num_partitions == len(self._logs):
            return
        self.topic = topic
        directory.reserve_positions(topic)
        for generation in generations(directory, topic):
            for number in generation.logs:
                if number < len(self._logs):
                    self._logs[number].generation = generation
                elif number < topic.num_partitions:
                    self._logs.append(open_log(self._shared, topic, number, generation))

    def _start_work(self, now: float) -> bool:
        """Returns whether that has moved a position, so that there may be more to start."""
        for log in self._logs:
            self._check_stamps(log)
            if not log.progress.is_busy and log.source.offset > log.progress.offset:
                log.progress.move_to(log.source.offset)
        behind = [log for log in self._logs if log.is_behind]
        # What an earlier forwarder left in doubt goes first, and where it went before.
        if restoring := [log for log in behind if log.progress.restoring_end > log.source.offset]:
            return self._send_as_stored(restoring, now)
        begun = [log for log in behind if log.progress.position.placing_count]
        oldest = begun[:1] or [log for log in behind if log.generation == behind[0].generation]
        to_place = [log for log in oldest if self._must_place(log)]
        if not to_place:
            is_clear = not any(log.progress.is_busy for log in behind[len(oldest) :])
            return is_clear and self._send_as_stored(oldest, now)
        ready = [log for log in to_place if not log.retry_at]
        if ready and not self.is_busy:
            with self._noting_errors(ready[0], now):
                return self._start_placing(ready[0], now)
            return True
        return False

    def _must_place(self, log: Log) -> bool:
        assert self._route
        if log.source.is_at_hints or log.progress.position.placing_count:
            return True
        return not self._keep_partitions and len(log.generation.logs) != len(self._route.leaders)

    def _check_stamps(self, log: Log) -> None:
        assert self._route
        log.progress.check_stamps(self._kafka_topic(), log.partition < len(self._route.leaders))

    def _send_as_stored(self, logs: list[Log], now: float) -> bool:
        has_moved = False
        for log in logs:
            before = log.source.offset, log.source.is_at_hints
            if not log.retry_at:
                with self._noting_errors(log, now):
                    self._feed(log)
            is_idle = not log.progress.is_busy
            has_moved |= is_idle and before != (log.source.offset, log.source.is_at_hints)
        return has_moved

    def _feed(self, log: Log) -> None:
        shared, source, progress = self._shared, log.source, log.progress
        if self._is_stuck(log):
            # So that a dead broker's partitions leave the room to the others.
            if (offset := progress.take_back(keep=REMEMBERED_BATCHES)) is not None:
                source.seek(offset)
            if progress.is_busy or log in shared.troubles:
                return
        waiting = shared.sender.partition(self.topic.name, log.partition).batches
        restoring_end = progress.restoring_end
        while source.offset < source.end and not source.is_at_hints:
            if source.offset >= restoring_end:
                if restoring_end or len(waiting) >= 2 * REMEMBERED_BATCHES:
                    return
                if shared.room <= 0:
                    self.needs_room = True
                    return
            batches = source.read(source.end, with_hints=False)
            if restoring_end and batches and batches[-1].start >= restoring_end:
                source.seek(next(each.start for each in batches if each.start >= restoring_end))
                batches = [each for each in batches if each.start < restoring_end]
            progress.send(log.partition, filter(None, (b.sendable(progress) for b in batches)))

    def _is_stuck(self, log: Log) -> bool:
        assert self._route
        leaders, name, troubles = self._route.leaders, self.topic.name, self._shared.troubles
        if log.partition < len(leaders) and leaders[log.partition] is not None:
            troubles.pop(log, None)
            return log.progress in troubles
        if log.partition < len(leaders):
            troubles[log] = Failure(f"{name}-{log.partition} has no leader")
        else:
            what = f"Kafka's topic {name!r} has no partition {log.partition}, only {len(leaders)}"
            troubles[log] = Failure(f"{what}; add partitions to it", retriable=False)
        self._ask()
        return True

    def _start_placing(self, log: Log, now: float) -> bool:
        assert self._route
        position, source, count = log.progress.position, log.source, len(self._route.leaders)
        # A producer may have heard of new partitions before we have.
        if not self._is_confirmed(log, 0, now):
            return False
        if self._shared.room <= 0:
            self.needs_room = True
            return False
        batches: list[Unsent] = []
        if 0 < position.placing_count <= count:
            count = position.placing_count
            while source.offset < position.placing_end:
                batches += source.read(position.placing_end, with_hints=True)
        else:
            batches = source.read(source.end, with_hints=True)
        start, end = log.progress.offset, source.offset
        placing = Placing(batches, log.partition, len(log.generation.logs), count, self._is_spool)
        if placing.homeless and not self._is_confirmed(log, end, now):
            source.seek(start)
            return False
        name = f"{self.topic.id} {log.number} {start} {end} {count} {self._route.id.hex()}"
        placing.send(self._shared, self.topic.name, self._kafka_topic(), name)
        log.progress.set_placing(end, count)
        self._placing = log, placing
        return self._end_placing(now)

    def _end_placing(self, now: float) -> bool:
        """Returns whether none is under way."""
        if self._placing is None:
            return True
        log, placing = self._placing
        if placing.is_busy or now < log.retry_at:
            return False
        with self._noting_errors(log, now, rewind=False):
            if placing.homeless:
                why = (
                    f"Kafka's topic {self.topic.name!r} has {placing.count} partition(s), and the "
                    "partition or selector of some records names none of them"
                )
                batch = from_records(log.progress, placing.homeless, 0)
                log.progress.set_aside(log.partition, batch, HINTED, why)
            log.retry_at = 0.0
            self._shared.troubles.pop(log, None)
            self._drop_placing()
            log.progress.move_to(log.source.offset)
            log.progress.set_placing()
            self._shared.untrimmed.setdefault(self.topic.name, 0)
        return self._placing is None

    def _drop_placing(self) -> None:
        for progress in self._placing[1].progresses if self._placing else ():
            progress.forget()
            self._shared.unsaved.pop(progress, None)
        self._placing = None

    def _is_confirmed(self, log: Log, offset: int, now: float) -> bool:
        """Whether Kafka has given its count since the log reached this offset. If not, ask."""
        if log.number < len(self._confirmed_ends) and offset <= self._confirmed_ends[log.number]:
            return True
        self._asked = self._asked or (now, [each.source.end for each in self._logs])
        self._ask()
        return False

    def _ask(self) -> None:
        self._is_asking = True
        self._shared.sender.want(self.topic.name)

    @contextmanager
    def _noting_errors(self, log: Log, now: float, rewind: bool = True) -> Iterator[None]:
        """One log's trouble with the store holds up no other."""
        try:
            yield
        except StoreError as error:
            self._shared.troubles[log] = Failure(str(error), error.retriable, cause=error)
            log.retry_at = now + _TRY_AGAIN_AFTER
            if rewind:  # the source may have read batches that never reached the sender
                log.source.seek(log.progress.handed_over_to)

    def _next_retry(self) -> float:
        return min((log.retry_at for log in self._logs if log.retry_at), default=math.inf)

    def _newest_count(self) -> int:
        return self._logs[-1].generation.partitions if self._logs else NO_COUNT

    def _kafka_topic(self) -> bytes:
        return self._route.id[: len(UNKNOWN)] if self._route and self._route.id else UNKNOWN

    def _progresses(self) -> Iterator[Progress]:
        placing = self._placing[1].progresses if self._placing else ()
        return chain((log.progress for log in self._logs), placing)
