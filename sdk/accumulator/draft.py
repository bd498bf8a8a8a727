"""A record on its way into a batch: checked, serialized and measured."""

from storage_local.records.builder import lone_batch_size

from ..message import Delay, Half, Message
from ..routing import hints
from ..routing.choice import Choice

try:
    import cython
except ImportError:
    from ..runtime import uncompiled as cython


@cython.no_gc
@cython.freelist(16)
@cython.cclass
class Draft:
    __slots__ = (
        "alone", "choice", "deferral", "headers", "key", "mark", "partition", "size",
        "timestamp_ms", "topic", "value",
    )  # fmt: skip

    def _fill(
        self, topic: str, value: bytes | None, key: bytes | None, headers: bytes, timestamp_ms: int
    ) -> "Draft":
        self.topic = topic
        self.value = value
        self.key = key
        self.headers = headers
        self.timestamp_ms = timestamp_ms
        #: The size of a batch that holds only this record.
        self.size = lone_batch_size(key, value, headers)
        #: Below zero unless the caller named one.
        self.partition = -1
        self.choice: Choice | None = None
        #: It must have a batch to itself.
        self.alone = False
        #: Set if the transport must first turn it into a record that readers do not see yet.
        self.deferral: tuple[Message, Delay | Half] | None = None
        #: For a spool: how it is placed. A batch holds records of one mark.
        self.mark = 0
        return self

    def add_hint(self, hint: bytes) -> None:
        self.headers = hints.appended(self.headers, hint)
        self.size = lone_batch_size(self.key, self.value, self.headers)
        self.mark = hints.HINTED


def new_draft(
    topic: str, value: bytes | None, key: bytes | None, headers: bytes, timestamp_ms: int
) -> Draft:
    draft = Draft.__new__(Draft)  # compiled, this is far cheaper than calling the class
    return draft._fill(topic, value, key, headers, timestamp_ms)
