"""How every command ends, and how it shows text that came from a user.

A command just raises ProducerError, StoreError, OSError or click.ClickException. The user gets
one line on standard error and exit status 1 (2 for wrong usage, 130 after Ctrl-C).
"""

import io
import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

import click

from storage_local.errors import StoreError

from ..errors import ProducerError

_INTERRUPTED = 130


def printable(text: str | bytes | bytearray | os.PathLike[str]) -> str:
    """Escape whatever could move the cursor, break the line or fail to encode."""
    if isinstance(text, bytes | bytearray):
        text = text.decode("utf-8", "surrogateescape")
    text = os.fspath(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # stands for a byte that is not UTF-8
        return f"\\x{ord(char) & 0xFF:02x}"
    return char.encode("unicode_escape").decode()


def warn(message: str) -> None:
    click.echo(f"forebay: {printable(message)}", err=True)


class _Warnings(logging.Handler):
    """The libraries' warnings name users' paths and quote brokers, so they need escaping too."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a closed standard error must not fail the thread that logs
            warn(self.format(record))


def describe(error: BaseException) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def run(command: click.Command) -> NoReturn:
    logging.lastResort = _Warnings(logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a record's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    status = _invoke(command)
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        if not status and not isinstance(error, BrokenPipeError):
            warn(describe(error))
            status = 1
        _discard_output()
    sys.exit(status)


def _invoke(command: click.Command) -> int:
    # Not `command.main`, which takes a closed pipe for a failure and prints "Aborted!".
    try:
        with command.make_context("forebay", sys.argv[1:]) as context:
            command.invoke(context)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except BrokenPipeError:
        return 0
    except (KeyboardInterrupt, click.Abort):
        _discard_output()  # or a reader that has stalled would hold up the exit
        return _INTERRUPTED
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        hint = f" (see '{error.ctx.command_path} --help')" if error.ctx else ""
        warn(describe(error) + hint)
        return error.exit_code
    except (click.ClickException, ProducerError, StoreError, OSError) as error:
        warn(describe(error))
        return getattr(error, "exit_code", 1)
    return 0


def _discard_output() -> None:
    """The interpreter flushes standard output as it ends; let that succeed at once."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
