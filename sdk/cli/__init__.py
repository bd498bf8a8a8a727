"""The `forebay` command. Each subcommand is a module that is imported only when it is needed."""

from importlib import import_module

import click

from .reporting import run

# The command `name` is the click command `name` in the module `name`.
_COMMANDS: list[str] = [
    "produce",
    "consume",
    "query",
    "release",
    "transactions",
    "dump",
    "topics",
    "verify",
    "tune",
    "forward",
]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f".{cmd_name}", __name__), cmd_name)
        return command


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    from importlib.metadata import PackageNotFoundError, version
    from importlib.util import find_spec

    try:
        number = version("forebay")
    except PackageNotFoundError:
        number = "from source"
    intake = find_spec("..intake.blocking", __name__)
    compiled = intake is not None and not str(intake.origin).endswith(".py")
    click.echo(f"forebay {number} ({'compiled' if compiled else 'interpreted'})")
    ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and whether the compiled or the interpreted path is in use.",
)
def forebay() -> None:
    """Send records to an embedded log, Kafka or RocketMQ, and look inside the log."""


def main() -> None:
    run(forebay)
