"""`forebay consume --group`: a named reader that prints its messages or hands them to a command."""

import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import islice

import click

from storage_local import Reader, Received, Record

from .formats import Format
from .reporting import warn

_SHELL_FAILURES = 126, 127  # not executable, and not found


def consume_as_group(
    reader: Reader,
    render: Format,
    command: str | None,
    max_records: int | None,
    pause: Callable[[], None] | None,
) -> None:
    """`pause` waits for more messages; without one, this ends with the last that is there."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that we save
    for message in islice(_messages(reader, pause), max_records and min(max_records, sys.maxsize)):
        fields = message.offset, message.timestamp_ms, message.key, message.value, message.headers
        line = render(message.partition, [Record(*fields)])
        if command is None:
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()  # it counts as done once we ask for the next
        elif status := _run(command, line):
            reader.reject(message)
            place = f"offset {message.offset} of {message.topic}-{message.partition}"
            cause = f"exit status {status}" if status > 0 else f"ended by signal {-status}"
            warn(f"rejected {place} on try {message.retries + 1}: {cause}")


def check_command(command: str) -> None:
    """An empty one would accept every record, and one that does not parse reject them all."""
    if not command.strip():
        raise click.UsageError("--exec needs a command")
    parsed = subprocess.run(
        ["/bin/sh", "-n", "-c", command], input=b"", capture_output=True, check=False
    )
    if parsed.returncode:
        reason = parsed.stderr.decode(errors="replace").strip()
        raise click.UsageError(f"the shell cannot read the command of --exec: {reason}")


def _messages(reader: Reader, pause: Callable[[], None] | None) -> Iterator[Received]:
    yield from reader
    while pause:
        pause()
        yield from reader


def _run(command: str, line: bytes) -> int:
    status = subprocess.run(command, shell=True, input=line, check=False).returncode
    if status in _SHELL_FAILURES:  # or a typing error would reject every message
        raise click.ClickException(f"the shell cannot run {command!r} (exit status {status})")
    return status
