"""`forebay consume`: print the records of a topic in a local store.

A source yields runs of records, each from one partition, and a format turns a run into lines.
"""

import select
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from storage_local import Cursor, Record, Store, UnknownTopicError

from .formats import escaped_values, json_lines, raw_values
from .reporting import warn
from .stores import NoStoreError, open_directory

Runs = Iterator[tuple[int, list[Record]]]

_PAUSE_MS = 50
_NUMBER = click.IntRange(min=0)


@click.command()
@click.argument("directory", metavar="DIR")
@click.argument("topic")
@click.option("--partition", type=_NUMBER, metavar="N", help="Read only this partition.")
@click.option(
    "--from-offset", type=_NUMBER, default=0, metavar="N", help="Start here in each partition."
)
@click.option("-n", "--max-records", type=_NUMBER, metavar="N", help="Stop after this many.")
@click.option("-f", "--follow", is_flag=True, help="Wait for more records, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print whole records as JSON Lines.")
def consume(
    directory: str,
    topic: str,
    partition: int | None,
    from_offset: int,
    max_records: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print the values of a topic in a local store, one a line, from every partition."""
    if sys.stdout is None:
        raise click.ClickException("standard output is closed")
    render = json_lines if as_json else escaped_values if sys.stdout.isatty() else raw_values
    if follow:
        _wait_for_topic(directory, topic)
    with open_directory(directory) as store:
        runs = (_follow if follow else _read)(store, topic, partition, from_offset)
        for number, records in runs if max_records is None else _first(max_records, runs):
            if records:
                sys.stdout.buffer.write(render(number, records))


def _partitions(store: Store, topic: str, only: int | None) -> range:
    return range(store.topic(topic).num_partitions) if only is None else range(only, only + 1)


def _read(store: Store, topic: str, only: int | None, start: int) -> Runs:
    """One partition after another."""
    for partition in _partitions(store, topic, only):
        for batch in store.read_batches(topic, partition, start):
            yield partition, batch.records(start)


def _follow(store: Store, topic: str, only: int | None, start: int) -> Runs:
    """The partitions in turn, so that a busy one holds up no other. New ones join in."""
    cursors: dict[int, Cursor] = {}
    while True:
        idle = True
        for partition in _partitions(store, topic, only):
            if partition not in cursors:
                cursors[partition] = store.cursor(topic, partition, start)
            for batch in cursors[partition].poll():
                idle = False
                yield partition, batch.records(start)
        sys.stdout.buffer.flush()
        if idle:
            _pause()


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
            _pause()


def _pause() -> None:
    """Sleep, but end as soon as our reader does, as after `--follow | head`."""
    output = select.poll()
    output.register(sys.stdout, select.POLLERR)
    if output.poll(_PAUSE_MS):
        raise BrokenPipeError
