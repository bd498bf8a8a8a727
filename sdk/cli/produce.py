"""`forebay produce`: send each line of some files as a record."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from functools import partial
from itertools import islice
from typing import Any

import click
from attrs import define

from ..config.producer import OPTIONS
from ..errors import InvalidValueError, ProducerError, RecordTooLargeError, UndeliveredError
from ..producer import Producer
from ..record import delay_level
from .flag_types import DURATION, producer_options, resolve_options, split_pairs
from .lines import STDIN, BadLineError, check_input, read_lines, warn_of_spread_json
from .output import counted, progress_bar, warn

# Numbers stay as they were written, so that a key such as 1.10 or a long id does not change.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
_FIELDS_SHOWN = 8
_EXPECTED = "--key-field needs one JSON object a line"
_NOT_AN_OBJECT = f"not a JSON object; {_EXPECTED} (jq -c '.[]' unpacks an array)"


class _NoKeyError(InvalidValueError):
    """A line gives no key for --key-field."""


@click.command(short_help="Send lines from files or standard input as records.")
@click.argument("target")
@click.argument("topic")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option(
    "-f", "--follow", is_flag=True, help="Follow growing and rotating files, from a saved position."
)
@click.option(
    "--skip-bad-lines", is_flag=True, help="With --follow: report a bad line, and do not stop."
)
@click.option("--olddir", metavar="DIR", help="With --follow: where logrotate moves rotated files.")
@click.option(
    "--position-dir", metavar="DIR", help="With --follow to a cluster: where to keep the position."
)
@click.option("--key", metavar="TEXT", help="The key of every record.")
@click.option(
    "--key-field",
    metavar="NAME",
    help="Read JSON Lines, and take each key from this field, such as id or user.id.",
)
@click.option(
    "--header", multiple=True, metavar="NAME=VALUE", help="A header for every record. May repeat."
)
@click.option("--partition", type=int, metavar="N", help="Send every record to this partition.")
@click.option("--tag", metavar="TEXT", help="The tag of every record.")
@click.option("--delay", type=DURATION, help="Keep each record from readers this long, as 30s.")
@click.option(
    "--delay-level", "level", type=click.IntRange(1, 18), metavar="N", help="RocketMQ's delay N."
)
@click.option("--half", is_flag=True, help="Send half messages, and print their transaction ids.")
@producer_options
@click.option("-q", "--quiet", is_flag=True, help="Show no progress bar and no summary.")
def produce(
    target: str,
    topic: str,
    files: tuple[str, ...],
    follow: bool,
    skip_bad_lines: bool,
    olddir: str | None,
    position_dir: str | None,
    key: str | None,
    key_field: str | None,
    header: tuple[str, ...],
    partition: int | None,
    tag: str | None,
    delay: int | None,
    level: int | None,
    half: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Send each line of the files, or of standard input, as a record.

    TARGET is a directory, commitlog:DIRECTORY, kafka://HOST:PORT or rocketmq://HOST:PORT.
    A FILE may be compressed, and - is standard input. With --follow, a FILE may be a quoted
    pattern such as 'logs/*.log', and need not exist yet.
    """
    _check_topic_is_no_file(topic, files)
    if key is not None and key_field is not None:
        raise click.UsageError("give --key or --key-field, not both")
    headers = [(name, os.fsencode(value)) for name, value in split_pairs("--header", header)]
    if (delay is not None) + (level is not None) + half > 1:
        raise click.UsageError("choose one of --delay, --delay-level and --half")
    sender = _LineSender(
        topic, None if key is None else os.fsencode(key), key_field, headers or None, partition,
        tag, delay if level is None else delay_level(level), half,
    )  # fmt: skip
    quiet = quiet or half  # standard output is for the ids
    options = resolve_options(**flags)
    if options.get("transactional_id") is not None:
        raise click.UsageError("produce uses no transactions: leave out transactional_id")
    if follow:
        from .follow.job import Job, run_job

        if half:
            raise click.UsageError("--follow cannot send --half messages")
        job = Job(target, topic, files, options, skip_bad_lines, olddir, position_dir)
        run_job(job, sender.send, lambda *totals: None if quiet else click.echo(_summary(*totals)))
    if skip_bad_lines or olddir is not None or position_dir is not None:
        raise click.UsageError("--skip-bad-lines, --olddir and --position-dir need --follow")
    max_line = options.get("max_request_size", OPTIONS["max_request_size"].default)
    paths = files or (STDIN,)
    sizes = [check_input(path) for path in paths]  # find a wrong name before sending anything
    total = None if None in sizes else sum(filter(None, sizes))
    typing = STDIN in paths and os.isatty(0)

    # On SIGTERM, close the producer, so that the lines that were read are delivered.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    bad_line = producer = None
    started = time.perf_counter()
    try:
        with (
            progress_bar(total, wanted=not (quiet or typing)) as advance,
            Producer(target, **options) as producer,
        ):
            producer.check_topic(topic)  # now, because the first line may come much later
            if typing and not quiet:  # otherwise a forgotten FILE looks like a hang
                warn(f"each line that you type goes to the topic {topic!r}; Ctrl-D ends")
            try:
                _send_files(producer, sender, paths, max_line, advance)
            except BadLineError as error:
                bad_line = error  # report it after close() has delivered the earlier lines
    except UndeliveredError as undelivered:
        problem = f"{bad_line}; before it, {undelivered}" if bad_line else str(undelivered)
        if producer and not options.get("spool"):
            problem += f"; sent {_sent(producer)}"
        elif producer and not quiet:
            click.echo(_spool_summary(producer.metrics(), undelivered))
        raise click.ClickException(problem) from None
    except (KeyboardInterrupt, SystemExit):
        if producer and not quiet:
            warn(f"stopped; sent {_sent(producer)}")
        raise
    metrics = producer.metrics()
    sent, dropped = int(metrics["record-send-total"]), int(metrics["record-drop-total"])
    if bad_line:
        sent = sender.halves_sent if half else sent
        raise click.ClickException(f"{bad_line}; sent {counted(sent, 'record')} before it")
    if dropped:
        raise click.ClickException(
            f"dropped {counted(dropped, 'record')} because the buffer was full; sent {sent:,}"
        )
    if not quiet:
        click.echo(_summary(metrics, time.perf_counter() - started))
        if options.get("spool"):
            click.echo(_spool_summary(metrics, None))


def _check_topic_is_no_file(topic: str, files: tuple[str, ...]) -> None:
    """In `forebay produce ./data *.log`, the first file would be taken for the topic."""
    if not (files and "." in topic and os.path.isfile(topic)) or STDIN in files:
        return
    if not any(fnmatch(topic, os.path.basename(path)) for path in files):
        raise click.UsageError(
            f"the TOPIC {topic!r} is a file, which would not be sent: name a topic before the "
            "files or, if this is the topic, run the command in another directory"
        )


def _summary(metrics: Mapping[str, float], seconds: float) -> str:
    records, batches, size = (
        int(metrics[name]) for name in ("record-send-total", "batch-total", "byte-total")
    )
    return (
        f"{counted(records, 'record')} in {counted(batches, 'batch', 'es')}, "
        f"{counted(size, 'byte')}, {seconds:.2f} s, {records / seconds:,.0f} records/s"
    )


def _sent(producer: Producer) -> str:
    return counted(int(producer.metrics()["record-send-total"]), "record")


def _spool_summary(metrics: Mapping[str, float], undelivered: UndeliveredError | None) -> str:
    """Say how many records the cluster has. A delivery only says that the spool has one."""
    waiting, failed = int(metrics["spool-backlog-records"]), int(metrics["record-error-total"])
    refused = undelivered.count - failed if undelivered else 0
    forwarded = max(int(metrics["record-send-total"]) - waiting - refused, 0)
    return f"{forwarded:,} forwarded, {refused:,} refused, {waiting:,} waiting in the spool"


@define
class _LineSender:
    """Sends lines as records, with the key, headers and other fields that the flags give."""

    topic: str
    key: bytes | None
    key_field: str | None
    headers: list[tuple[str, bytes]] | None
    partition: int | None
    tag: str | None
    delay_ms: int | None
    half: bool
    halves_sent: int = 0

    def send(self, producer: Producer, lines: list[bytes], path: str, first_number: int) -> None:
        send, topic, key, key_field = (
            self._send_function(producer),
            self.topic,
            self.key,
            self.key_field,
        )
        headers, partition = self.headers, self.partition
        if first_number == 1 and key_field is None and lines:
            warn_of_spread_json(path, lines[0])
        for number, line in enumerate(lines, first_number):
            try:
                if key_field is not None:
                    if not line or line.isspace():
                        continue
                    key = key_from_json(line, key_field)
                send(topic, line, key, headers, partition)
            except ProducerError as error:
                # RocketMQ takes no empty message.
                is_skippable = not line or isinstance(error, _NoKeyError | RecordTooLargeError)
                raise BadLineError(path, number, error, is_skippable) from None

    def _send_function(self, producer: Producer) -> Callable[..., object]:
        def send_half(topic: str, line: bytes, key: Any, headers: Any, partition: Any) -> None:
            half = producer.send_half(topic, line, key, headers, partition, tag=self.tag)
            self.halves_sent += 1
            try:
                click.echo(half.transaction_id)
            except BrokenPipeError:  # it would give exit status 0, with input left unsent
                raise ProducerError("standard output closed before its id was printed") from None

        if self.half:
            return send_half
        if self.tag is None and self.delay_ms is None:
            return producer.send
        return partial(producer.send, tag=self.tag, delay_ms=self.delay_ms)


def _send_files(
    producer: Producer,
    sender: _LineSender,
    paths: tuple[str, ...],
    max_line: int,
    advance: Callable[[int], object],
) -> None:
    for path in paths:
        for first_number, lines in read_lines(path, max_line, advance):
            sender.send(producer, lines, path, first_number)
            if producer.metrics()["record-error-total"]:
                return  # the input may be endless, so stop now; close() raises the cause


def key_from_json(line: bytes, field: str) -> bytes | None:
    """Take the key from `field`: a name, or a path such as `user.id`. A null gives no key."""
    try:
        document = _decode_json(line.decode("utf-8", "surrogateescape"))
    except json.JSONDecodeError as error:
        raise _NoKeyError(_why_not_json(error)) from None
    except RecursionError:
        raise _NoKeyError("the JSON is nested too deeply") from None
    if not isinstance(document, dict):
        raise _NoKeyError(_NOT_AN_OBJECT)
    value = document[field] if field in document else _follow_path(document, field)
    if isinstance(value, str):
        try:
            return value.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            raise _NoKeyError(f"the field {field!r} holds half a surrogate pair") from None
    if isinstance(value, dict | list):
        kind = "an object" if isinstance(value, dict) else "an array"
        raise _NoKeyError(f"the field {field!r} is {kind}; a key must be a single value")
    return None if value is None else json.dumps(value).encode()


def _why_not_json(error: json.JSONDecodeError) -> str:
    if error.doc.lstrip().startswith("["):
        return _NOT_AN_OBJECT
    if not (found := error.doc[error.pos : error.pos + 1]):
        return (
            f"not JSON (the line ends inside an object, at column {error.colno}); {_EXPECTED} "
            "(jq -c . joins one that is spread over lines)"
        )
    reason = error.msg.removesuffix(" at")
    return f"not JSON ({reason} at column {error.colno}, which has {found!r}); {_EXPECTED}"


def _follow_path(value: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise _NoKeyError(f"there is no field {path!r} to take the key from{_fields_of(value)}")
        value = value[name]
    return value


def _fields_of(value: Any) -> str:
    if not (isinstance(value, dict) and value):
        return ""
    names = ", ".join(repr(name[:40]) for name in islice(value, _FIELDS_SHOWN))
    return f" (found {names}{', ...' if len(value) > _FIELDS_SHOWN else ''})"
