"""The place a record goes to, and the signature of whatever chooses it."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import field, frozen

from ..message import Message


@frozen(cache_hash=True)
class Queue:
    """A Kafka partition or a RocketMQ message queue.

    A queue that is down stays in its topic's list with `available=False`. Removing it would
    shift the others, and keys would land on a different queue.
    """

    id: int
    broker: str
    available: bool = field(default=True, eq=False)


#: A selector returns this to leave the choice to the producer, which fills one queue at a time.
ANY_QUEUE = Queue(-1, "")

Selector = Callable[[Sequence[Queue], Message, Any], Queue]
