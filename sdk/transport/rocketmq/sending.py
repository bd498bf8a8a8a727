"""A batch becomes a request, and its reply an event.

A batch too large for one request goes as several, one after another, and each gives its own
records their outcome. How far that has got is noted on the batch, so a retry sends only the rest,
under the same message ids. A request that is refused for its size or for one of its messages is
halved, so that a message that the broker cannot take fails alone.
"""

import re
import time
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING

from storage_local.records.parsing import parse_records
from storage_local.records.record import Record

from ...receipt import Ack
from ...routing.queue import Queue
from ..base import Delivered, Event, Failed, PartDelivered, PartFailed
from ..network.channel import Broken
from .connection import REQUEST_WEIGHT, Call, Connection
from .entries import CODEC_FLAGS, PREPARED, MessageIds, compress, encode_properties
from .packing import pack_batch
from .receipt import RequestAck, SendStatus
from .refusals import Refusal, classify
from .remoting import Ask, Code, Command, Fields
from .routes import send_fields
from .rules import LARGEST_BODY
from .settings import Settings

if TYPE_CHECKING:
    from ...accumulator.batch import ProducerBatch

_STATUSES: dict[int, SendStatus] = {
    Code.SUCCESS: SendStatus.SEND_OK,
    Code.FLUSH_DISK_TIMEOUT: SendStatus.FLUSH_DISK_TIMEOUT,
    Code.SLAVE_NOT_AVAILABLE: SendStatus.SLAVE_NOT_AVAILABLE,
    Code.FLUSH_SLAVE_TIMEOUT: SendStatus.FLUSH_SLAVE_TIMEOUT,
}
# The most that a broker adds to a message as it stores it. A batch must fit 4 MiB in that form.
_STORED_OVERHEAD = 300
_MEMBER_OVERHEAD = 22  # what a message takes in a batch request, besides its body and properties
_OFFSET_ID = re.compile(rb"[0-9A-Fa-f]{16,}")  # it ends in the position that a commit must name
_HALF = b"\x02TRAN_MSG\x01"
_DELAYS = b"\x02TIMER_DELAY_MS\x01", b"\x02DELAY\x01"


class Outbox:
    """What all the sends of one producer share."""

    def __init__(self, settings: Settings, events: list[Event]) -> None:
        self.settings = settings
        self.events = events
        self.ids = MessageIds()
        #: By broker name, the largest batch request to send to one that has refused a larger.
        self.request_limits: dict[str, int] = {}


class Destination:
    def __init__(
        self, outbox: Outbox, topic: str, queue: Queue, partition: int, connection: Connection
    ) -> None:
        self.outbox = outbox
        self.queue = queue
        self.partition = partition
        self.connection = connection
        self.fields = send_fields(outbox.settings.group, topic, queue.broker, queue.id)


class _Progress:
    """A batch's `note`. It outlives an attempt."""

    def __init__(self, id_format: bytes, first_id: int) -> None:
        self.id_format = id_format
        self.first_id = first_id
        self.done = 0


class Send(Call):
    """One attempt at one batch."""

    def __init__(self, batch: "ProducerBatch", to: Destination) -> None:
        Call.__init__(self)
        self._batch = batch
        self._to = to
        if batch.note is None:
            ids = self._to.outbox.ids
            batch.note = _Progress(*ids.take(batch.record_count, time.time()))
        self._progress: _Progress = batch.note
        self._records: list[Record] | None = None  # parsed once, when the first request leaves
        # For the next request. It doubles after each part, so few records are encoded in vain.
        self._most_messages = batch.record_count

    def request(self) -> tuple[int, Fields, bytes] | None:
        batch, settings = self._batch, self._to.outbox.settings
        if batch.finished:
            self._fail("the batch expired before it could be sent", retriable=False)
            return None
        bodies, properties, born_ms = self._next_messages()
        flags = PREPARED if self._half else 0
        if settings.codec:
            bodies, flags = _compressed(bodies, flags, settings)
        fields = {**self._to.fields, b"f": b"%d" % flags, b"g": b"%d" % born_ms}
        self._count = len(bodies)
        self.weight = REQUEST_WEIGHT + self._count + (sum(map(len, bodies)) >> 10)
        self.one_way = settings.one_way and not self._half  # a commit needs the reply
        batch.on_the_wire = True
        wait = b"WAIT\x01true" if settings.wait_for_store else b"WAIT\x01false"
        if self._count == 1:
            fields[b"i"] = properties[0] + b"\x02" + wait
            return Ask.SEND, fields, bodies[0]
        fields[b"i"] = wait
        fields[b"m"] = b"true"
        body = pack_batch(bodies, properties)
        self._size = len(body)
        return Ask.SEND_BATCH, fields, body

    def _next_messages(self) -> tuple[list[bytes], list[bytes], int]:
        """The bodies, properties and born time of as many records as one request can hold."""
        batch, progress = self._batch, self._progress
        if self._records is None:
            data = batch.records()
            count = batch.record_count
            self._records = parse_records(data, count, 0, batch.base_timestamp, len(data))
        records = self._records[progress.done : progress.done + self._most_messages]
        born_ms = records[0].timestamp_ms
        first_id = progress.first_id + progress.done
        properties = encode_properties(records, progress.id_format, first_id, born_ms)
        first = properties[0]
        self._half = _HALF in first
        self._delayed = _DELAYS[0] in first or _DELAYS[1] in first
        if self._half:
            # A broker times its check-backs from the born time, and drops a half that looks old.
            born_ms = int(time.time() * 1000)
            properties = encode_properties(records, progress.id_format, first_id, born_ms)
        bodies = [record.value or b"" for record in records]
        limit = self._to.outbox.request_limits.get(self._to.queue.broker)
        if limit or batch.size + len(records) * 2 * _STORED_OVERHEAD > LARGEST_BODY:
            fitting = _count_fitting(bodies, properties, _STORED_OVERHEAD, LARGEST_BODY)
            if limit:
                fitting = min(fitting, _count_fitting(bodies, properties, _MEMBER_OVERHEAD, limit))
            del bodies[fitting:], properties[fitting:]
        return bodies, properties, born_ms

    def answered(self, reply: Command | None) -> None:
        to, progress = self._to, self._progress
        first_id = progress.first_id + progress.done
        ack = RequestAck(None, self._count, to.queue, to.partition, progress.id_format, first_id)
        if reply is not None:
            if (status := _STATUSES.get(reply.code)) is None:
                return self._refused(reply)
            if status is not SendStatus.SEND_OK and to.outbox.settings.wait_for_store:
                # The broker has appended it, so another attempt would only add a copy.
                return self._fail_request(f"did not confirm its flush or replica: {status}", True)
            try:
                offset = int(reply.fields[b"queueOffset"])
                ack.offset_ids = reply.fields[b"msgId"]
            except (KeyError, ValueError):
                return self._fail_at_broker("sent a reply with no offset or id", True, True)
            if self._half and not _OFFSET_ID.fullmatch(ack.offset_ids):
                return self._fail_at_broker("sent a reply with a malformed id", True, True)
            ack.status = status
            if self._half:
                ack.half_offset = offset
            elif not self._delayed:
                ack.base_offset = offset
        batch = self._batch
        if self._count == batch.record_count:
            return to.outbox.events.append(Delivered((batch,), ack))
        return self._settle_part(PartDelivered(batch, self._indexes(), to.queue, ack))

    def failed(self, error: Broken, sent: bool) -> None:
        self._fail_at_broker(str(error), error.retriable, sent, error.__cause__)

    def _refused(self, reply: Command) -> None:
        refusal, what = classify(reply), f"refused the send: {reply.explain()}"
        if refusal is Refusal.NO_SUCH_QUEUE and self._to.queue.id and not self._batch.pinned:
            self._move_to_first_queue()
        elif refusal not in (Refusal.TOO_LARGE, Refusal.ILLEGAL_MESSAGE):
            retriable = refusal in (Refusal.TEMPORARY, Refusal.UNCERTAIN)
            self._fail_at_broker(what, retriable, refusal is Refusal.UNCERTAIN)
        elif self._count == 1:
            self._fail_request(what, False)
        else:
            self._halve(refusal)

    def _halve(self, refusal: Refusal) -> None:
        to = self._to
        self._most_messages = self._count // 2
        if refusal is Refusal.TOO_LARGE:
            limits, broker = to.outbox.request_limits, to.queue.broker
            limits[broker] = min(self._size // 2, limits.get(broker, LARGEST_BODY))
        self._ask_again()

    def _move_to_first_queue(self) -> None:
        to = self._to
        queue, partition = Queue(0, to.queue.broker), to.partition - to.queue.id
        self._to = Destination(to.outbox, self._batch.topic, queue, partition, to.connection)
        self._ask_again()

    def _ask_again(self) -> None:
        self._batch.on_the_wire = False
        self._to.connection.ask(self)

    def _indexes(self) -> range:
        """Those of the latest request's records, in the batch."""
        return range(self._progress.done, self._progress.done + self._count)

    def _settle_part(self, outcome: PartDelivered | PartFailed) -> None:
        """Report the latest request's outcome, and go on with the rest of the batch."""
        events = self._to.outbox.events
        events.append(outcome)
        self._progress.done += self._count
        if self._progress.done < self._batch.record_count:
            self._most_messages = 2 * self._count
            self._ask_again()
        else:
            events.append(Delivered((self._batch,), Ack(None)))  # no record is left for it

    def _fail_request(self, what: str, uncertain: bool) -> None:
        """Fail the latest request's records for good, and no others."""
        batch = self._batch
        if self._count == batch.record_count:
            self._fail_at_broker(what, False, uncertain)
        else:
            uncertain = uncertain or batch.in_doubt
            self._settle_part(PartFailed(batch, self._indexes(), self._explain(what), uncertain))

    def _fail_at_broker(
        self, what: str, retriable: bool, uncertain: bool, cause: BaseException | None = None
    ) -> None:
        self._fail(self._explain(what), retriable, uncertain, cause)

    def _explain(self, what: str) -> str:
        return f"RocketMQ broker {self._to.queue.broker} at {self._to.connection.address} {what}"

    def _fail(
        self,
        reason: str,
        retriable: bool,
        uncertain: bool = False,
        cause: BaseException | None = None,
    ) -> None:
        self._to.outbox.events.append(Failed((self._batch,), reason, retriable, uncertain, cause))


def _count_fitting(bodies: list[bytes], properties: list[bytes], overhead: int, limit: int) -> int:
    """How many of the first messages stay within `limit` bytes; at least one."""
    pairs = zip(bodies, properties, strict=True)
    totals = accumulate(overhead + len(body) + len(own) for body, own in pairs)
    return max(1, bisect_right(list(totals), limit))


def _compressed(bodies: list[bytes], flags: int, settings: Settings) -> tuple[list[bytes], int]:
    """Consumers inflate each body alone, and a request has one set of flags: all or none."""
    assert settings.codec
    size = sum(map(len, bodies))
    if size >= settings.compression_threshold * len(bodies):
        packed = [compress(settings.codec, settings.compression_level, body) for body in bodies]
        if sum(map(len, packed)) < size:
            return packed, flags | CODEC_FLAGS[settings.codec]
    return bodies, flags
