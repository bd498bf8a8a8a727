"""One partition's batches on their way to its leader."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Protocol, TypeVar

from attrs import evolve

from storage_local.records.header import Bytes

from .connection import Connection
from .failure import Failure
from .protocol import PartitionResult


class Parcel(Protocol):
    @property
    def size(self) -> int: ...


P = TypeVar("P", bound=Parcel)


class Lane(ABC, Generic[P]):
    """The client moves batches from `waiting` to the wire; a subclass numbers and settles them."""

    def __init__(self, topic: str, partition: int) -> None:
        self.topic = topic
        self.partition = partition
        self.waiting: deque[P] = deque()
        self.flying = 0
        #: Where the flying batches are. Sending the next one elsewhere could overtake them.
        self.connection: Connection | None = None

    def __str__(self) -> str:
        return f"{self.topic}-{self.partition}"

    @abstractmethod
    def may_send(self) -> bool:
        """Whether there is a waiting batch, and the first may leave now."""

    @abstractmethod
    def pack(self, batch: P) -> Bytes:
        """The batch as it goes on the wire. `flying` does not count it yet."""

    @abstractmethod
    def stored(self, batch: P, result: PartitionResult) -> None: ...

    @abstractmethod
    def failed(self, batch: P, failure: Failure) -> None:
        """A batch that left has failed."""

    @abstractmethod
    def returned(self, batches: list[P], failure: Failure) -> None:
        """These cannot leave."""

    def return_waiting(self, failure: Failure) -> None:
        if batches := list(self.waiting):
            self.waiting.clear()
            self.returned(batches, evolve(failure, may_be_written=False))
