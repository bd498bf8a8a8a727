"""A producer's options on the command line: the common ones as flags, any by -X or --config."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from ..config.build import OPTIONS, options_from_dotted

_Command = TypeVar("_Command", bound=Callable[..., Any])

# A flag is its option's name with `-` for `_`. Each has a placeholder, or None for a switch.
_FLAGS = {
    "linger_ms": ("MS", "How long a batch waits for more records."),
    "batch_size": ("BYTES", "The size at which a batch is full. By default it is fitted."),
    "compression_type": ("CODEC", "none, gzip, lz4, snappy or zstd."),
    "max_request_size": ("BYTES", "The largest record, before compression."),
    "acks": ("0|1|all", "Which of Kafka's replicas must have a record."),
    "num_partitions": ("N", "The partitions of a new local topic."),
    "fsync": (None, "Sync a local store's writes to the disk."),
}


def producer_options(command: _Command) -> _Command:
    """Add the flags. The command passes what they give it, as keywords, to `resolve_options`."""
    command = connection_options(command)
    for name, rest in reversed(_FLAGS.items()):
        command = _flag(name, *rest)(command)
    return command


def connection_options(command: _Command) -> _Command:
    """Add only -X and --config, for a command that builds no batches."""
    added = [
        click.option(
            "-X",
            "settings",
            multiple=True,
            metavar="NAME=VALUE",
            help="Any option of the producer, such as buffer.memory=8000000. May be repeated.",
        ),
        click.option("--config", metavar="FILE", help="Options from a Java producer.properties."),
    ]
    for add in reversed(added):
        command = add(command)
    return command


def resolve_options(config: str | None, settings: Iterable[str], **flags: Any) -> dict[str, Any]:
    """A producer's keywords. A flag wins over -X, and -X over the file."""
    options = {} if config is None else options_from_dotted(config)
    for name, value in split_pairs("-X", settings):
        options |= options_from_dotted({name.strip(): value.strip()})
    return options | options_from_dotted(
        {name: value for name, value in flags.items() if value is not None}
    )


def split_pairs(flag: str, pairs: Iterable[str]) -> list[tuple[str, str]]:
    parts = [pair.partition("=") for pair in pairs]
    if not all(name and equals for name, equals, _ in parts):
        raise click.UsageError(f"{flag} takes NAME=VALUE")  # not quoted: it may be a secret
    return [(name, value) for name, _, value in parts]


def _flag(name: str, placeholder: str | None, purpose: str) -> Callable[[_Command], _Command]:
    flag = "--" + name.replace("_", "-")
    if placeholder is None:
        return click.option(flag, is_flag=True, default=None, help=purpose)
    if (default := OPTIONS[name].default) is not None:
        purpose += f"  [default: {default}]"
    return click.option(flag, metavar=placeholder, help=purpose)
