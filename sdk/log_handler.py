"""A logging handler that never waits for its target. What it cannot hand over, it counts."""

import logging
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from attrs import evolve

from .accumulator.draft import new_draft
from .config.checks import wrong_type
from .engine import admission, process
from .engine.link import Link
from .errors import InvalidTypeError, ProducerClosedError, ProducerError, UndeliveredError
from .intake.drafter import Drafter
from .producer import Producer
from .runtime.waiting import block_on, deadline_after
from .transport.targets import Target

if TYPE_CHECKING:
    from .aio import AsyncProducer

_OWN_LOGGER = "forebay"
_OWN_LOGGERS_CHILDREN = _OWN_LOGGER + "."
_SECONDS_TO_FLUSH = 5.0


class _ThisThread(threading.local):
    is_sending = False


class LogHandler(logging.Handler):
    """Sends each log record to `topic`, as its formatted text or, with `json=True`, as JSON.

    `producer` is a Producer or an AsyncProducer, which stays the caller's to close. Or it is a
    target, for which the handler opens and closes a producer of its own, with `options`.
    """

    def __init__(
        self,
        producer: "Producer | AsyncProducer | Target",
        topic: str,
        *,
        level: int | str = logging.NOTSET,
        json: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(topic, str):
            raise wrong_type("topic", "a str", topic)
        if not isinstance(json, bool):
            raise wrong_type("json", "True or False", json)
        self._topic = topic
        self._json: logging.Formatter | None = None
        if json:
            from .log_json import JsonFormatter

            self._json = JsonFormatter()
        #: Log records that were never handed to the producer, as when its buffer was full.
        self.dropped = 0
        self._drops_reported = 0
        self._last_cause = ""
        self._was_closed = False
        self._thread = _ThisThread()
        self._link: Link | None = None
        self._producer: Any = None
        self._open_own: partial[Producer] | None = None
        if not hasattr(producer, "_link"):
            self._open_own = partial(Producer, producer, **options)
        elif options:
            raise InvalidTypeError(f"give {', '.join(options)} to the producer, not to LogHandler")
        else:
            self._producer = producer
        self._connect()
        super().__init__(level)  # last: it registers us to be flushed and closed at exit

    def handle(self, record: logging.LogRecord) -> Any:
        """As the base class does, without its lock, which `logging.shutdown` holds to flush."""
        verdict: Any = self.filter(record) if self.filters else True
        if verdict:
            self.emit(verdict if isinstance(verdict, logging.LogRecord) else record)
        return verdict

    def emit(self, record: logging.LogRecord) -> None:
        name = record.name or ""
        if name == _OWN_LOGGER or name.startswith(_OWN_LOGGERS_CHILDREN):
            _show_if_nobody_else_does(record, self)
            return
        try:
            line = self.format(record) if self._json is None else self._json.format(record)
            cause = self._send(line.encode("utf-8", "backslashreplace"), int(record.created * 1000))
        except ProducerError as error:
            cause = str(error)
        except Exception as error:
            cause = f"it raised {type(error).__name__}"
            self.handleError(record)
        if cause is not None:
            self.dropped += 1
            self._last_cause = cause
            # No close() is left to report it. A daemon thread would print a line for each.
            if self._was_closed and process.exiting and not threading.current_thread().daemon:
                self._report_drops()

    def flush(self) -> None:
        """Wait up to 5 seconds for what was logged so far. Failures are the producer's to raise."""
        if self._link is not None and self._link.engine.gate.accepting:
            deadline = deadline_after(_SECONDS_TO_FLUSH)
            with suppress(ProducerError):
                block_on(partial(self._link.engine.drain, deadline=deadline))

    def close(self) -> None:
        """Close the producer if it is the handler's own, and report any drops on stderr.

        Like a FileHandler, it opens again if it is still used: `dictConfig` closes every handler,
        even those that it leaves in place.
        """
        self._was_closed = True
        if self._open_own is not None and self._producer is not None:
            producer, self._producer, self._link = self._producer, None, None
            try:
                producer.close(_SECONDS_TO_FLUSH)
            except UndeliveredError as error:
                process.report_loss(error)
        self._report_drops()
        super().close()

    def _report_drops(self) -> None:
        unreported, self._drops_reported = self.dropped - self._drops_reported, self.dropped
        if unreported:
            cause = f"dropped by the LogHandler of {self._topic!r}, last because {self._last_cause}"
            process.report_loss(UndeliveredError({cause: unreported}))

    def _connect(self) -> Link | None:
        """None while an AsyncProducer has not been started."""
        producer = self._producer
        if self._open_own is not None and (producer is None or _was_closed_at_exit(producer)):
            if self._was_closed and process.exiting:  # nobody would close a new one
                raise ProducerClosedError("the program is ending")
            opened = self._open_own()
            if self._producer in (None, producer):  # or another thread was quicker
                self._producer = opened
            producer = self._producer or opened
        link: Link | None = producer._link
        if link is None:
            return None
        engine = link.live_engine()
        # A line is already text, so a serializer that is meant for other records must not see it.
        self._drafter = Drafter(evolve(engine.config, value_serializer=None), engine.transport)
        engine.transport.check_topic(self._topic)
        if self._open_own is not None:
            only_the_topic = new_draft(self._topic, None, None, b"", 0)
            block_on(partial(admission.open_topic, engine, only_the_topic))
        self._producer, self._link = producer, link
        return link

    def _send(self, value: bytes, timestamp_ms: int) -> str | None:
        """Return why the line was dropped, if it was."""
        thread = self._thread
        if thread.is_sending:  # a selector, a finalizer or a signal handler logs
            return "it was logged from inside another line's send"
        try:
            thread.is_sending = True
            link = self._link
            if link is None or not link.engine.gate.accepting:  # as after a fork
                link = self._connect()
            if link is None:
                return "the producer had not been started"
            draft = self._drafter.draft(
                self._topic, value, None, None, None, timestamp_ms, None, None, None, None
            )
            gate = link.engine.gate
            if gate.try_offer(draft) is None:
                if admission.admit_or_drop(link.engine, draft) is None:
                    return "buffer_memory was full"
            elif gate.accumulator.just_filled is not None:
                gate.assistant.help(may_wait=False)
            return None
        finally:
            thread.is_sending = False


def _was_closed_at_exit(producer: Producer) -> bool:
    """Exit handlers that were registered before ours run after it, and may still log."""
    return process.exiting and not producer._link.live_engine().gate.accepting


def _show_if_nobody_else_does(record: logging.LogRecord, asker: LogHandler) -> None:
    """The producer's own warnings must not feed it, nor vanish because it is the only handler."""
    # Not getLogger, which takes a lock that dictConfig holds while it waits for the producer.
    logger = logging.root.manager.loggerDict.get(record.name, logging.root)
    handlers: list[logging.Handler] = []
    while isinstance(logger, logging.Logger):
        handlers += [handler for handler in logger.handlers if record.levelno >= handler.level]
        if not (logger.propagate and logger.parent):
            break
        logger = logger.parent
    fallback = logging.lastResort
    alone = all(isinstance(each, LogHandler) for each in handlers) and handlers[:1] in ([], [asker])
    if alone and fallback is not None and record.levelno >= fallback.level:
        fallback.handle(record)
