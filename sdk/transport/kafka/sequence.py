"""The numbers that let a broker drop a repeated batch and refuse one that is out of order.

A broker keeps a producer's epoch and sequence per partition, so each partition has its own here.

Only a batch's own acknowledgement shows that it is stored. A broker that has forgotten a producer
takes any sequence, so it may hold a later batch and not an earlier one. It then refuses the earlier
as out of order. After a restart it refuses true repeats in the same words, all but the last. The
two cannot be told apart, so such a batch is sent again in a new epoch, even if that doubles it.
"""

from attrs import define

from .protocol import ProducerId

SEQUENCES = 2**31
LAST_EPOCH = 2**15 - 1


def next_epoch(producer: ProducerId) -> ProducerId | None:
    """A new epoch restarts the sequence and fences the old one. None if a new id is needed."""
    return ProducerId(producer.id, producer.epoch + 1) if producer.epoch < LAST_EPOCH else None


@define(eq=False)
class Stamp:
    """A batch keeps its stamp for as long as the epoch lasts, so that a retry is a repeat."""

    producer: ProducerId
    sequence: int


class Sequencer:
    """Stamps one partition's batches, which it must be shown in their order."""

    def __init__(self) -> None:
        self.producer: ProducerId | None = None
        #: An id whose epochs are used up here.
        self.spent_id: int | None = None
        self._next = 0
        self._unconfirmed: Stamp | None = None  # the newest stamp, until its batch is stored
        self._lost = False
        self._single_file = True

    def admits(self, stamp: Stamp | None, flying: int) -> bool:
        """Whether the next batch may leave. If not, and none is flying, `producer` is needed.

        An epoch's first batch goes alone: a broker lets a producer that it does not know start
        anywhere, so the second could overtake it. A retry goes alone too, so that later batches
        cannot push it out of the five that the broker remembers.
        """
        is_retry = stamp is not None and stamp.producer == self.producer
        if flying:
            return not (is_retry or self._single_file or self._lost)
        # A new batch behind an unconfirmed one means that one has expired or was refused for good.
        if self.producer and (self._lost or (self._unconfirmed and not is_retry)):
            self.spent_id, self.producer = self.producer.id, next_epoch(self.producer)
            self._next, self._unconfirmed, self._lost, self._single_file = 0, None, False, True
        return self.producer is not None

    def stamp(self, stamp: Stamp | None, record_count: int) -> Stamp:
        assert self.producer
        if stamp is not None and stamp.producer == self.producer:
            self._single_file = True
            return stamp
        self._unconfirmed = Stamp(self.producer, self._next)
        self._next = (self._next + record_count) % SEQUENCES
        return self._unconfirmed

    def stored(self, stamp: Stamp) -> None:
        self._single_file = False
        if stamp is self._unconfirmed:
            self._unconfirmed = None

    def lose(self) -> None:
        """The broker refused the oldest batch as out of order, so nothing of this epoch can go."""
        self._lost = True
