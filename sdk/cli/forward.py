"""`forebay forward`: send a store or a spool to Kafka or RocketMQ."""

import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import click

from storage_local import Store, StoreError
from storage_local.forwarding import is_spool

from ..transport.configure import configure
from ..transport.kafka.failure import Failure
from ..transport.spool.backlog import Backlog
from ..transport.spool.binding import Binding, WrongClusterError
from ..transport.spool.directory import SpoolDirectory
from ..transport.spool.fence import Fence
from ..transport.spool.refusals import Refusals
from ..transport.spool.service import ForwardingService
from ..transport.spool.upstream import Upstream
from ..transport.spool.upstreams import make_upstream
from ..transport.targets import CLUSTER_SCHEMES, parse_addresses
from .flag_types import NoStoreError, connection_options, open_directory, resolve_options
from .output import counted, printable, progress_bar, warn

_POLL_INTERVAL = 0.05
_STORE_POLL_INTERVAL = 0.2
_PAUSE_FOR_REMOVAL = 0.5  # opening a store would add files to a directory that is being emptied
_ORPHAN_RECOVERY_INTERVAL = 2.0
_TIMEOUT_WHEN_REFUSED = 1.0  # other partitions may still make progress
_WARN_AFTER = 3.0
_WARN_EVERY = 60.0


@click.command(short_help="Send a store or a spool to Kafka or RocketMQ.")
@click.argument("directory", metavar="DIR")
@click.argument("target")
@click.option("-f", "--follow", is_flag=True, help="Keep forwarding new records until interrupted.")
@click.option(
    "--keep-partitions",
    is_flag=True,
    help="Send each record to the partition that it has in DIR, even if the counts differ.",
)
@click.option(
    "--rebind", is_flag=True, help="Move a spool, and the records in it, to another cluster."
)
@click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary.")
@connection_options
def forward(
    directory: str,
    target: str,
    follow: bool,
    keep_partitions: bool,
    rebind: bool,
    quiet: bool,
    **given: Any,
) -> None:
    """Send the store or spool in DIR to TARGET: kafka://host:port or rocketmq://host:port.

    Each record keeps its topic. It keeps its partition too, unless the cluster has another number
    of them: then it is placed by its key. A later run to the same cluster resumes where this one
    stops. A spool deletes what has been forwarded; any other store keeps it.
    """
    if not target.startswith(CLUSTER_SCHEMES):
        raise click.UsageError("TARGET must be kafka://host:port or rocketmq://host:port")
    settled, config = configure(target, resolve_options(**given))
    target = str(settled)  # a bare kafka:// gets its brokers from --config
    scheme, _, addresses = target.partition("://")
    upstream = make_upstream(scheme, parse_addresses(addresses), config)
    if follow and not rebind:
        _wait_for_producer(directory)
    started = time.monotonic()
    while True:  # with --follow, start again if another cluster or another store takes its place
        with open_directory(directory) as store, ExitStack() as stack:
            if was_spool := is_spool(store.path):
                if keep_partitions:
                    raise click.UsageError(
                        "a spool keeps the partitions that were named, by itself"
                    )
            elif rebind:
                raise click.UsageError(
                    "--rebind is for a spool; any other store can go to any cluster"
                )
            spool = _open_spool(store, upstream, math.inf if follow else config.delivery_timeout)
            fence = spool.open_fence()
            stack.callback(fence.release)
            if was_spool:
                binding = Binding(spool, upstream)
                binding.join(rebind)
                stack.callback(binding.leave)
            store.finish_journals()
            progress = _Progress(spool, fence)
            service = ForwardingService(spool, fence, upstream, config, warn, keep_partitions)
            try:
                with progress_bar(
                    None if follow else progress.total, not quiet, " records"
                ) as advance:
                    if follow:
                        progress.wait_until_replaced(advance, service)
                    else:
                        progress.wait_until_done(advance, service, config.delivery_timeout)
            finally:
                service.stop(timeout=1 if progress.left else None)
            if not follow:
                refusals = Refusals(store.path)
                refused = refusals.take_unreported()
                break
        rebind = False  # that was for the old spool
        time.sleep(_PAUSE_FOR_REMOVAL)
        _wait_for_producer(directory, was_spool)
    if not quiet:
        records = counted(service.stored_records, "record")
        seconds = time.monotonic() - started
        summary = f"forwarded {records} to {printable(target)} in {seconds:.2f} s"
        if progress.total and not service.has_forwarded:
            summary = f"another process forwarded the backlog in {seconds:.2f} s"
        click.echo(summary)
    if service.possible_duplicates:
        warn(f"{upstream.name} may have {counted(service.possible_duplicates, 'record')} twice")
    if refused:
        records = counted(refused, "record")
        raise click.ClickException(f"{upstream.name} refused {records}, now in {refusals.path}")


def _wait_for_producer(directory: str, needs_spool: bool = False) -> None:
    """Wait until a producer has set up a store or a spool."""
    if missing := _what_is_missing(directory, needs_spool):
        warn(f"{missing}; waiting for a producer")
        while _what_is_missing(directory, needs_spool):
            time.sleep(_STORE_POLL_INTERVAL)


def _what_is_missing(directory: str, needs_spool: bool = False) -> str | None:
    try:
        with open_directory(directory) as store:
            if os.path.exists(SpoolDirectory(store).cluster_path):
                return None
            if needs_spool:  # what is left of the old one may look like a plain store
                return f"there is no spool in {store.path}"
            # Without a topic, it may be a spool that is half made.
            return None if store.topics() else f"there is no topic in {store.path}"
    except NoStoreError as error:
        return error.message


def _open_spool(store: Store, upstream: Upstream, timeout: float) -> SpoolDirectory:
    """Open the forwarding state. A plain store has one for each cluster, so ask which it is."""
    if is_spool(store.path):
        spool = SpoolDirectory(store)
        spool.create()
        return spool
    deadline, wait = time.monotonic() + timeout, _WARN_AFTER
    while isinstance(
        found := upstream.identify(min(wait, deadline - time.monotonic()), retry=True), Failure
    ):
        if time.monotonic() >= deadline or (not found.retriable and timeout < math.inf):
            raise click.ClickException(f"{found.reason}; nothing was forwarded")
        warn(found.reason)
        time.sleep(0 if found.retriable else _WARN_AFTER)
        wait = _WARN_EVERY
    spool = SpoolDirectory(store, found[0])
    spool.create()
    return spool


class _Progress:
    """Reads progress from disk, so it also shows that of a forwarder in another process."""

    def __init__(self, spool: SpoolDirectory, fence: Fence) -> None:
        self._spool = spool
        self._fence = fence
        self._backlog = Backlog(spool)
        self._goal = self._backlog.goal()
        self.total = self.left = self._backlog.records_before(self._goal)

    def wait_until_done(
        self, advance: Callable[[int], object], service: ForwardingService, timeout: float
    ) -> None:
        progressed, pause = time.monotonic(), _POLL_INTERVAL
        while not self._backlog.is_reached(self._goal) and self._fence.is_intact():
            time.sleep(pause)
            began, before = time.monotonic(), self.left
            self.left = self._backlog.records_before(self._goal)
            now = time.monotonic()
            pause = max(_POLL_INTERVAL, 20 * (now - began))  # many topics make a poll slow
            advance(max(before - self.left, 0))
            if self.left < before:
                progressed = now
            errors = sorted(service.troubles, key=lambda error: error.retriable)
            is_refused = bool(errors) and not errors[0].retriable
            if now - progressed > (_TIMEOUT_WHEN_REFUSED if is_refused else timeout):
                why = errors[0].reason if errors else "no progress within delivery_timeout_ms"
                records = counted(self.left, "record")
                raise click.ClickException(f"{why}; {records} left to forward")
        self._fence.check()  # records that are gone look forwarded
        self.left = 0

    def wait_until_replaced(
        self, advance: Callable[[int], object], service: ForwardingService
    ) -> None:
        """Show progress until the store is gone, or needs another cluster's positions."""
        shown = 0
        while self._spool.cluster_id is None or not any(
            isinstance(error.cause, WrongClusterError) for error in service.troubles
        ):
            for _ in range(round(_ORPHAN_RECOVERY_INTERVAL / _POLL_INTERVAL)):
                if service.has_stopped:
                    return
                time.sleep(_POLL_INTERVAL)
                shown, before = service.stored_records, shown
                advance(shown - before)
            try:
                self._spool.store.finish_journals()
            except StoreError as error:
                warn(f"cannot finish a dead writer's journal yet: {error}")
