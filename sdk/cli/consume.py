"""`forebay consume`: print the records of a topic in a local store.

With --group it reads as a named reader, and may give each record to a shell command.
"""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING

import click
from attrs import frozen

from storage_local import Record, Store, UnknownTopicError
from storage_local.log.cursors import Follower
from storage_local.log.read import replay_offset
from storage_local.messaging.delay_topics import DIRECTORY as DELAYED
from storage_local.records.tags import parse_tags

from .flag_types import DURATIONS, FILTER, TIME, NoStoreError, open_directory
from .output import Format, output_format, raw_values, warn
from .pipe import ConfirmedOutput, pause

if TYPE_CHECKING:  # the named reader is imported only for --group
    from storage_local import Reader, Received

#: Lists of records, each with the partition that they are from.
Runs = Iterator[tuple[int, list[Record]]]

_SHELL_FAILURES = 126, 127  # not executable, and not found
_NUMBER = click.IntRange(min=0)


@click.command(short_help="Print a local topic's records.")
@click.argument("directory", metavar="DIR")
@click.argument("topic")
@click.option("--partition", type=_NUMBER, metavar="N", help="Read only this partition.")
@click.option(
    "--from-offset", type=_NUMBER, default=0, metavar="N", help="Start here in each partition."
)
@click.option("-n", "--max-records", type=_NUMBER, metavar="N", help="Stop after this many.")
@click.option("-f", "--follow", is_flag=True, help="Wait for more records, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print whole records as JSON Lines.")
@click.option("--tags", type=FILTER, help="Only records with one of these tags: 'TagA || TagB'.")
@click.option("--since", type=TIME, help="Replay from this time: 2026-01-31T09:30, or 15m ago.")
@click.option("--group", metavar="NAME", help="Go on from where this name left off, and save that.")
@click.option(
    "--exec",
    "command",
    metavar="COMMAND",
    help="With --group: give each record to a shell command, and retry it later if that fails.",
)
@click.option(
    "--retry-delays",
    type=DURATIONS,
    help="With --exec: the waits before retries, or none.  [default: 10s,30s,1m ... 2h]",
)
def consume(
    directory: str,
    topic: str,
    partition: int | None,
    from_offset: int,
    max_records: int | None,
    follow: bool,
    as_json: bool,
    tags: str | None,
    since: int | None,
    group: str | None,
    command: str | None,
    retry_delays: list[int] | None,
) -> None:
    """Print the values of a topic in a local store, one a line, from every partition."""
    if group is not None and (partition is not None or from_offset):
        raise click.UsageError("--group reads every partition from its saved position")
    if command is not None and group is None:
        raise click.UsageError("--exec needs --group")
    if retry_delays is not None and command is None:
        raise click.UsageError("--retry-delays needs --exec")
    if command is not None:
        _check_command(command)
    render = raw_values if command is not None and not as_json else output_format(as_json)
    if follow:
        _wait_for_topic(directory, topic)
    with open_directory(directory) as store:
        if group is not None:
            store.topic(topic)  # fail on a wrong name before a position is saved
            with store.reader(group, topic, tags=tags, retry_delays_ms=retry_delays) as reader:
                if since is not None:
                    reader.seek(since)
                _consume_as_group(reader, render, command, max_records, follow)
            return
        _warn_if_overdue(store)
        source = _Source(store, topic, partition, from_offset, since, tags)
        runs = source.follow() if follow else source.read()
        for number, records in runs if max_records is None else _first(max_records, runs):
            if records:
                sys.stdout.buffer.write(render(number, records))


@frozen
class _Source:
    store: Store
    topic: str
    only_partition: int | None
    from_offset: int
    since_ms: int | None
    tags: str | None

    def read(self) -> Runs:
        """Read each partition up to the end that it has now, so that no writer keeps us going."""
        wanted = parse_tags(self.tags)
        ends = {each: self.store.end_offset(self.topic, each) for each in self._partitions()}
        for partition, end in ends.items():
            start = self._start(partition)
            cursor = self.store.cursor(self.topic, partition, start, tags=self.tags)
            for batch in chain.from_iterable(iter(cursor.poll, [])):
                if batch.base_offset >= end:
                    break
                yield partition, batch.tagged(wanted, start)

    def follow(self) -> Runs:
        """Poll the partitions in turn, new ones too, so that a busy one delays no other."""
        wanted = parse_tags(self.tags)
        followers: dict[int, Follower] = {}
        for partition in self._partitions():
            self.store.start_offset(self.topic, partition)  # raises if it does not exist
        while True:
            idle = True
            with suppress(UnknownTopicError):  # it has been deleted, and may be made again
                for partition in self._partitions():
                    if partition not in followers:
                        followers[partition] = self.store.log.follower(
                            self.topic, partition, self._start(partition), self.tags
                        )
            for partition, follower in followers.items():
                for batch in follower.poll():
                    idle = False
                    yield partition, batch.tagged(wanted, follower.polled_from)
            sys.stdout.buffer.flush()
            if idle:
                pause()

    def _partitions(self) -> Sequence[int]:
        if self.only_partition is not None:
            return [self.only_partition]
        return range(self.store.topic(self.topic).num_partitions)

    def _start(self, partition: int) -> int:
        start = self.from_offset
        if self.since_ms is not None:
            start = max(start, replay_offset(self.store.log, self.topic, partition, self.since_ms))
        return start


def _warn_if_overdue(store: Store) -> None:
    if (store.path / DELAYED).exists():
        from storage_local.messaging.release import any_overdue

        if any_overdue(store.log):
            warn("delayed messages are due: a running producer or `forebay release` releases them")


def _first(count: int, runs: Runs) -> Runs:
    while count > 0 and (run := next(runs, None)):
        partition, records = run
        yield partition, records[:count]
        count -= len(records)


def _wait_for_topic(directory: str, topic: str) -> None:
    def exists() -> bool:
        with suppress(NoStoreError, UnknownTopicError), open_directory(directory) as store:
            store.topic(topic)
            return True
        return False

    if not exists():
        warn(f"waiting for topic {topic!r} to appear in {directory}")
        while not exists():
            pause()


def _consume_as_group(
    reader: "Reader",
    render: Format,
    command: str | None,
    max_records: int | None,
    follow: bool,
) -> None:
    # On SIGTERM, close the reader, so that it saves its position.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    output = ConfirmedOutput() if command is None else None
    for message in islice(_messages(reader, follow), max_records and min(max_records, sys.maxsize)):
        fields = message.offset, message.timestamp_ms, message.key, message.value, message.headers
        line = render(message.partition, [Record(*fields)])
        if output is not None:
            output.write(line)  # the message counts as done once we ask for the next
        elif command is not None and (status := _run(command, line)):
            reader.reject(message)
            place = f"offset {message.offset} of {message.topic}-{message.partition}"
            cause = f"exit status {status}" if status > 0 else f"ended by signal {-status}"
            warn(f"rejected {place} on try {message.retries + 1}: {cause}")


def _check_command(command: str) -> None:
    """Refuse a command that is empty or invalid. It would accept, or reject, every record."""
    import subprocess

    if not command.strip():
        raise click.UsageError("--exec needs a command")
    parsed = subprocess.run(
        ["/bin/sh", "-n", "-c", command], input=b"", capture_output=True, check=False
    )
    if parsed.returncode:
        reason = parsed.stderr.decode(errors="replace").strip()
        raise click.UsageError(f"the shell cannot read the command of --exec: {reason}")


def _messages(reader: "Reader", follow: bool) -> Iterator["Received"]:
    yield from reader
    while follow:
        pause()
        yield from reader


def _run(command: str, line: bytes) -> int:
    import subprocess

    status = subprocess.run(command, shell=True, input=line, check=False).returncode
    if status in _SHELL_FAILURES:  # otherwise a typo would reject every message
        raise click.ClickException(f"the shell cannot run {command!r} (exit status {status})")
    return status
