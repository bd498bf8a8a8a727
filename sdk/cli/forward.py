"""`forebay forward`: ship a store or a spool to Kafka."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from storage_local import StoreError

from ..config.build import build_config
from ..transport.kafka.settings import make_settings
from ..transport.spool.backlog import Backlog
from ..transport.spool.directory import SpoolDirectory
from ..transport.spool.service import ForwardingService, check_forwardable
from ..transport.targets import parse_addresses
from .options import connection_options, resolve_options
from .progress import progress_bar
from .reporting import printable, warn
from .stores import counted, open_directory

_LOOK_EVERY = 0.05
_ORPHANS_EVERY = 2.0
_PATIENCE_WHEN_REFUSED = 1.0  # other partitions may still be flowing


@click.command(short_help="Send a store or a spool to Kafka.")
@click.argument("directory", metavar="DIR")
@click.argument("target")
@click.option("-f", "--follow", is_flag=True, help="Keep forwarding new records until interrupted.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
@connection_options
def forward(directory: str, target: str, follow: bool, quiet: bool, **given: Any) -> None:
    """Send the store or spool in DIR to TARGET, which is kafka://host:port.

    Each record goes to the topic and partition that it has in DIR, in order. A later run resumes
    where this one stops. A spool deletes what has been forwarded; any other store keeps it.
    """
    if not target.startswith("kafka://"):
        raise click.UsageError("TARGET must be kafka://host:port")
    config = build_config(resolve_options(**given))
    settings = make_settings(parse_addresses(target.removeprefix("kafka://")), config)
    check_forwardable(settings)
    started = time.monotonic()
    with open_directory(directory) as store:
        spool = SpoolDirectory(store)
        spool.create()
        store.finish_journals()
        refused_before = spool.refused_count()
        watch = _Watch(spool)
        service = ForwardingService(str(store.path), settings, config, warn)
        try:
            with progress_bar(None if follow else watch.total, not quiet, " records") as advance:
                if follow:
                    watch.for_ever(advance)
                watch.until_done(advance, service, config.delivery_timeout)
        finally:
            service.stop(timeout=1 if watch.left else None)
        refused = spool.refused_count() - refused_before
    if not quiet:
        records = counted(service.stored_records, "record")
        seconds = time.monotonic() - started
        summary = f"forwarded {records} to {printable(target)} in {seconds:.2f} s"
        if watch.total and not service.has_forwarded:
            summary = f"another process forwarded the backlog in {seconds:.2f} s"
        click.echo(summary)
    if refused:
        records = counted(refused, "record")
        raise click.ClickException(f"Kafka refused {records}, now in {spool.refused_path}")


class _Watch:
    """Reads progress from disk, so it also shows that of a forwarder in another process."""

    def __init__(self, spool: SpoolDirectory) -> None:
        self._store = spool.store
        self._backlog = Backlog(spool)
        self._goal = self._backlog.goal()
        self.total = self.left = self._backlog.records_before(self._goal)

    def until_done(
        self, advance: Callable[[int], object], service: ForwardingService, patience: float
    ) -> None:
        progressed = time.monotonic()
        while self.left or self._backlog.has_gap(self._goal):
            if self._look(advance):
                progressed = time.monotonic()
            troubles = sorted(service.troubles, key=lambda trouble: trouble.retriable)
            is_refused = bool(troubles) and not troubles[0].retriable
            if time.monotonic() - progressed > (_PATIENCE_WHEN_REFUSED if is_refused else patience):
                why = troubles[0].reason if troubles else "no progress within delivery_timeout_ms"
                records = counted(self.left, "record")
                raise click.ClickException(f"{why}; {records} left to forward")

    def for_ever(self, advance: Callable[[int], object]) -> None:
        while True:
            for _ in range(round(_ORPHANS_EVERY / _LOOK_EVERY)):
                with suppress(StoreError):  # the forwarder meets it too, and reports it
                    self._look(advance)
                    if not self.left:
                        self._extend_goal()
            try:
                self._store.finish_journals()
            except StoreError as error:
                warn(f"cannot finish a dead writer's journal yet: {error}")

    def _extend_goal(self) -> None:
        old, self._goal = self._goal, self._backlog.goal()
        self.left = max(sum(self._goal.values()) - sum(old.values()), 0)

    def _look(self, advance: Callable[[int], object]) -> int:
        """Returns the records forwarded since the last look."""
        time.sleep(_LOOK_EVERY)
        before, self.left = self.left, self._backlog.records_before(self._goal)
        advance(max(before - self.left, 0))
        return before - self.left
