"""Step a forwarder on the test's own thread, so that a test can stop it at any point."""

import time
from contextlib import closing

from sdk.config.build import build_config
from sdk.transport.kafka.settings import make_settings
from sdk.transport.spool.backlog import Backlog
from sdk.transport.spool.directory import SpoolDirectory
from sdk.transport.spool.forwarder import Forwarder

from .kafka_fake import QUICK


def forward(store, addresses, until=None, max_bytes=None, **options):
    """Forward everything and stop cleanly, or end as if killed once `until(forwarder)` holds.

    Returns what was reported.
    """
    config, reports = build_config(QUICK | options), []
    directory = SpoolDirectory(store)
    directory.create(max_bytes)
    backlog = Backlog(directory)
    goal = backlog.goal()
    forwarder = Forwarder(directory, make_settings(addresses, config), config, reports.append)
    deadline = time.monotonic() + 120
    with closing(forwarder.client):
        while not (until(forwarder) if until else not backlog.records_before(goal)):
            assert time.monotonic() < deadline, forwarder.troubles
            forwarder.step()
        if not until:
            forwarder.finish()
    return reports


def numbers(values):
    """The offsets that tests.support.store wrote into these values."""
    return [int(value.partition(b":")[0]) for value in values]
