"""A drain's batches, sealed for the embedded store."""

from collections.abc import Sequence
from typing import Any

from storage_local.journal.writer import Journal
from storage_local.writer import Entry

from .base import Shipment


def seal_all(shipments: Sequence[Shipment], journal: Journal | None) -> list[Entry]:
    entries: list[Entry] = []
    for topic, queue, batches in shipments:
        sealed = []
        for batch in batches:
            if journal is None:
                sealed.append(batch.seal())
            else:
                slot: Any = batch.slot
                producer_id, epoch, sequence = slot.stamp()
                sealed.append(batch.seal(producer_id, epoch, sequence))
        entries.append((topic, queue.id, sealed))
    if journal is not None:
        journal.sync_disowned()
    return entries
