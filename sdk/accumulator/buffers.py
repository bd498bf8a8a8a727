"""Where batches are built: the journal if the target has one, or else plain memory."""

from typing import Any, Protocol

from storage_local.records.builder import BatchBuilder

_MOST_KEPT_BYTES = 8 << 20


class Slot(Protocol):
    """The room for one batch."""

    builder: BatchBuilder
    #: From 0 to 3. The embedded store keeps it in the batch's attributes.
    mark: int

    def disown(self) -> None:
        """Its records were reported as failed, so nobody may ever store them from here."""


class Buffers(Protocol):
    def reserve(
        self, capacity: int, topic: str, partition: int, timestamp_ms: int, mark: int = 0
    ) -> Slot | None:
        """None means that there is no room until every slot has been released."""

    def release(self, slot: Any) -> None: ...


class HeapSlot:
    __slots__ = ("builder", "mark")

    def __init__(self, builder: BatchBuilder, mark: int = 0) -> None:
        self.builder = builder
        self.mark = mark

    def disown(self) -> None:
        pass


class HeapBuffers:
    """Keeps a few buffers of the latest size, because fresh pages cost more than filling them."""

    def __init__(self, limit: int) -> None:
        self._most_kept_bytes = min(_MOST_KEPT_BYTES, limit // 4)
        self._kept_size = self._missed_size = 0
        self._kept: list[memoryview] = []

    def reserve(
        self, capacity: int, topic: str, partition: int, timestamp_ms: int, mark: int = 0
    ) -> HeapSlot:
        if capacity == self._kept_size and self._kept:
            return HeapSlot(BatchBuilder(self._kept.pop(), timestamp_ms), mark)
        if capacity == self._missed_size:  # twice in a row, so it is not one large record's
            self._kept_size, self._kept = capacity, []
        self._missed_size = capacity
        return HeapSlot(BatchBuilder(memoryview(bytearray(capacity)), timestamp_ms), mark)

    def release(self, slot: HeapSlot) -> None:
        size = len(slot.builder.buffer)
        kept_bytes = (len(self._kept) + 1) * max(size, 1024)
        if size == self._kept_size and kept_bytes <= self._most_kept_bytes:
            self._kept.append(slot.builder.buffer)
