"""The contract between a Store and an arrangement of files.

The Store checks arguments, keeps topics' settings, takes the lock and turns OSError into
DiskError. A layout gets only topics and partitions that exist.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from attrs import frozen

from .errors import DamageError, InvalidBatchError, StoreError
from .fs import FileSystem
from .records.decoder import decode_body
from .records.header import BatchHeader
from .records.record import Record
from .topics import Topic

Buffers = Sequence[bytearray | memoryview]
#: For a topic's name and a partition: the first offset that retention must keep, if any.
Hold = Callable[[str, int], int | None]


class StoredBatch(NamedTuple):
    """A batch whose CRC was right, and where it was found."""

    header: BatchHeader
    data: memoryview
    path: str
    position: int

    def records(self, from_offset: int = 0, control: bool = False) -> list[Record]:
        """Transaction markers are left out unless `control` is set."""
        try:
            return decode_body(self.header, self.data, from_offset, control)
        except InvalidBatchError as error:
            raise DamageError(self.path, self.position, str(error)) from None


class Cursor(ABC):
    """A place in one partition. It holds no open file, so thousands can be polled in turn."""

    #: The next offset wanted. The first batch may begin before it.
    offset: int

    @abstractmethod
    def poll(self) -> list[StoredBatch]:
        """The next few batches, or none at the log's present end. Raises only StoreError."""


@frozen
class Finding:
    """Something wrong with a file, and what a repair did about it."""

    path: str
    position: int
    problem: str
    remedy: str = ""


@frozen
class Site:
    """What a layout is given to work with."""

    root: str
    fs: FileSystem
    fsync: bool
    hold: Hold


class Layout(ABC):
    name: ClassVar[str]

    def __init__(self, site: Site) -> None:
        """Touches no file."""
        self.site = site

    # Reading: any thread, no lock, and nothing on disk changes.

    def discover(self) -> dict[str, int]:
        """Partition counts by topic as the files show them, for topics with no settings file."""
        return {}

    @abstractmethod
    def cursor(self, topic: Topic, partition: int, offset: int) -> Cursor:
        """Offset 0 means the log's start. Polling any other deleted one is an OffsetGoneError."""

    @abstractmethod
    def start_offset(self, topic: Topic, partition: int) -> int: ...

    @abstractmethod
    def end_offset(self, topic: Topic, partition: int) -> int: ...

    @abstractmethod
    def offset_for_time(self, topic: Topic, partition: int, timestamp_ms: int) -> int | None: ...

    @abstractmethod
    def size(self, topic: Topic, partition: int) -> int:
        """The bytes that a partition's batches take."""

    @abstractmethod
    def sync(self, topic: Topic, partition: int, from_offset: int) -> None:
        """Make what is written from this offset on survive power loss."""

    # Writing: the lock is held.

    @abstractmethod
    def append(self, entries: Sequence[tuple[Topic, int, Buffers]]) -> list[int | StoreError]:
        """As `Store.append_many`. No entry is empty, and no partition comes twice."""

    @abstractmethod
    def others_wrote(self, only_appends: bool) -> None:
        """Catch up before the next append. Appends include rolls and retention."""

    @abstractmethod
    def create_partitions(self, topic: Topic, partitions: range) -> None:
        """The settings are saved first, so after a crash this may never have run."""

    @abstractmethod
    def delete_topic(self, name: str) -> None:
        """Runs again if a crash interrupts it."""

    @abstractmethod
    def apply_retention(self, topics: Sequence[Topic], now_ms: int) -> int:
        """Delete what has expired and is not held. Returns the number of segments deleted."""

    @abstractmethod
    def flush(self) -> None:
        """The store is closing: write out the index entries that were put off."""
