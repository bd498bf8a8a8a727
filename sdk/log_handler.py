"""A logging handler that never waits for its target. What it cannot hand over, it counts."""

import logging
import os
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from attrs import evolve

from storage_local.io import threads

from .accumulator.batch import prepare_record
from .config.build import Settings
from .config.keywords import ProducerOptions
from .config.listing import lists_options
from .engine import admission, closing, process
from .engine.handle import EngineHandle
from .engine.send import RecordValidator
from .errors import (
    InvalidTypeError,
    InvalidValueError,
    ProducerClosedError,
    ProducerError,
    ReentryError,
    UndeliveredError,
    wrong_type,
)
from .producer import Producer
from .runtime.primitives import Waker
from .runtime.waiting import Wait, Wake, block_on, deadline_after, excusing_pauses
from .transport.configure import from_settings
from .transport.targets import Target, absolute

if TYPE_CHECKING:
    from .aio import AsyncProducer

_OWN_LOGGER = "forebay"
_OWN_LOGGERS_CHILDREN = _OWN_LOGGER + "."
_OWN_LOGGERS = (_OWN_LOGGER, "forebay.serve", "forebay.spool", "forebay.store")
_SECONDS_TO_FLUSH = 5.0
_MOST_POSTPONED = 10_000


class _ThisThread(threads.local):
    is_sending = False
    is_catching_up = False


@lists_options
class LogHandler(logging.Handler):
    """Sends each log record to `topic`, as its formatted text or, with `json=True`, as JSON.

    `producer` is a Producer or an AsyncProducer, which stays the caller's to close. Or it is a
    target, for which the handler opens and closes a producer of its own, with `config` and
    `options` as in `Producer.from_config`. With None, they give the target too.
    """

    def __init__(
        self,
        producer: "Producer | AsyncProducer | Target | None",
        topic: str,
        *,
        level: int | str = logging.NOTSET,
        json: bool = False,
        config: Settings | None = None,
        **options: Unpack[ProducerOptions],
    ) -> None:
        if not isinstance(topic, str):
            raise wrong_type("topic", "a str", topic)
        if not isinstance(json, bool):
            raise wrong_type("json", "True or False", json)
        self._topic = topic
        # Looked up early: getLogger takes a lock that dictConfig holds while it waits for us.
        self._own_loggers = {name: logging.getLogger(name) for name in _OWN_LOGGERS}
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
        #: Lines from a signal handler, a finalizer or a selector that interrupted a send.
        self._postponed: deque[tuple[bytes, int]] = deque()
        self._pid_of_postponed = 0
        self._handle: EngineHandle | None = None
        self._producer: Any = None
        self._open_own: partial[Producer] | None = None
        if not hasattr(producer, "_handle"):
            self._open_own = _opener(producer, {} if config is None else config, options)
        elif given := [*options, *(() if config is None else ["config"])]:
            raise InvalidTypeError(f"give {', '.join(given)} to the producer, not to LogHandler")
        else:
            self._producer = producer
        if self._open_own is not None or self._producer._handle is not None:
            self._connect()
        process.droppers[self] = LogHandler._take_drops
        super().__init__(level)  # last: it registers us to be flushed and closed at exit

    def handle(self, record: logging.LogRecord) -> Any:
        """Filter and emit a record, without the lock that `logging.shutdown` holds to flush."""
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
            if self._postponed:
                self._catch_up()
            self._send(line.encode("utf-8", "backslashreplace"), int(record.created * 1000))
            if self._postponed:
                self._catch_up()
        except Exception as error:
            self._drop(f"it raised {type(error).__name__}")
            self.handleError(record)

    def flush(self) -> None:
        """Wait up to 5 seconds for what was logged so far. Failures are the producer's to raise."""
        self._catch_up()
        if self._handle is not None and self._handle.engine.accepting:
            with suppress(ProducerError):
                block_on(partial(_flush, self._handle))

    def close(self) -> None:
        """Close the producer if it is the handler's own, and report any drops on stderr.

        Like a FileHandler, it opens again if it is still used: `dictConfig` closes every handler,
        even those that it leaves in place.
        """
        self._catch_up()
        self._was_closed = True
        if self._open_own is not None and self._producer is not None:
            producer, self._producer, self._handle = self._producer, None, None
            _close(producer)
        process.report_loss(self._take_drops())
        super().close()

    def _drop(self, cause: str) -> None:
        self.dropped += 1
        self._last_cause = cause
        # No close() is left to report it. A daemon thread would print a line for each.
        if self._was_closed and process.exiting and not threading.current_thread().daemon:
            process.report_loss(self._take_drops())

    def _take_drops(self) -> UndeliveredError | None:
        """Return the drops that have not been reported yet."""
        unreported, self._drops_reported = self.dropped - self._drops_reported, self.dropped
        cause = f"dropped by the LogHandler of {self._topic!r}, last because {self._last_cause}"
        return UndeliveredError({cause: unreported}) if unreported else None

    def _connect(self) -> EngineHandle:
        producer = self._producer
        if self._open_own is not None and (producer is None or _was_closed_at_exit(producer)):
            if self._was_closed and process.exiting:  # nobody would close a new one
                raise ProducerClosedError("the program is ending")
            opened = self._open_own()
            if self._producer in (None, producer):  # or another thread was quicker
                self._producer = opened
            producer = self._producer or opened
        if producer._handle is None:  # an AsyncProducer: programs log before their loop starts
            if producer._closed:
                raise ProducerClosedError("the producer is closed")
            producer._open()
        handle: EngineHandle = producer._handle
        engine = handle.live_engine()
        _refuse_transactions(engine.config.kafka.transactional_id)
        # A line is already text, so a serializer that is meant for other records must not see it.
        self._validator = RecordValidator(
            evolve(engine.config, value_serializer=None), engine.transport
        )
        engine.transport.check_topic(self._topic)
        if engine.accepting:
            only_the_topic = prepare_record(self._topic, None, None, b"", 0)
            # A greenlet must not yield in a log call, where a timeout would lose the line.
            block_on(partial(admission.open_topic, engine, only_the_topic), Waker())
        self._producer, self._handle = producer, handle
        return handle

    def _send(self, value: bytes, timestamp_ms: int) -> None:
        thread = self._thread
        if thread.is_sending:
            self._postpone(value, timestamp_ms)
            return
        try:
            thread.is_sending = True
            handle = self._handle
            if handle is None or not handle.engine.accepting:  # as after a fork
                handle = self._connect()
            record = self._validator.prepare(
                self._topic, value, None, None, None, timestamp_ms, None, None, None, None
            )
            engine = handle.engine
            if engine.try_offer(record) is None and not admission.admit_or_drop(engine, record):
                self._drop("buffer_memory was full")
        except ReentryError:  # the program's own send() on a shared producer was interrupted
            self._postpone(value, timestamp_ms)
            _catch_up_on_a_thread(self)
        except ProducerError as error:
            self._drop(str(error))
        finally:
            thread.is_sending = False

    def _postpone(self, value: bytes, timestamp_ms: int) -> None:
        if self._pid_of_postponed != os.getpid():
            self._pid_of_postponed = os.getpid()
            self._postponed.clear()
        if self._thread.is_catching_up and self._has_selector():
            self._drop("a selector logged it, for a line that was itself logged during a send")
        elif len(self._postponed) >= _MOST_POSTPONED:
            self._drop("too many lines were logged during one send")
        else:
            self._postponed.append((value, timestamp_ms))

    def _has_selector(self) -> bool:
        return self._handle is not None and self._handle.engine.config.selector is not None

    def _catch_up(self) -> None:
        """Send the postponed lines, unless this thread is still inside the producer."""
        thread, handle = self._thread, self._handle
        if thread.is_sending or (handle is not None and handle.engine.lock.held()):
            return
        if self._pid_of_postponed != os.getpid():  # they are the parent's to send
            self._postponed.clear()
        try:
            thread.is_catching_up = True
            with suppress(IndexError):  # another thread was quicker
                for _ in range(len(self._postponed)):
                    self._send(*self._postponed.popleft())
        finally:
            thread.is_catching_up = False


def _opener(target: Any, config: Settings, options: ProducerOptions) -> partial[Producer]:
    target, keywords = from_settings(target, config, options, has_keys=False)
    # Refused before it opens, which would fence the program's own producer of that id.
    _refuse_transactions(keywords.get("transactional_id"))
    # dictConfig closes handlers, so this may open again in another working directory.
    if (spool := keywords.get("spool")) is not None:
        keywords["spool"] = absolute(Path(spool))
    return partial(Producer, absolute(target), **keywords)


def _refuse_transactions(transactional_id: str | None) -> None:
    if transactional_id is not None:
        raise InvalidValueError(
            "LogHandler needs a producer with no transactional_id, since lines are logged outside "
            "transactions too"
        )


def _catch_up_on_a_thread(handler: LogHandler) -> None:
    """Send the postponed lines from a new thread, since no later line may come to do it."""
    if len(handler._postponed) == 1:
        with suppress(RuntimeError):  # no thread can start, as while the interpreter ends
            # Not `threading`, which takes locks that a signal handler must not.
            threads.original("_thread", "start_new_thread")(handler._catch_up, ())


def _flush(handle: EngineHandle, wake: Wake) -> Wait[bool]:
    return excusing_pauses(
        partial(closing.flush_records, handle.engine, wake), deadline_after(_SECONDS_TO_FLUSH)
    )


def _close(producer: Producer) -> None:
    """Close the handler's producer. If its target is slow, it goes on delivering by itself."""
    handle = producer._handle
    try:
        if process.exiting or not handle.engine.accepting or block_on(partial(_flush, handle)):
            producer.close(_SECONDS_TO_FLUSH)
        else:
            handle.close_unattended()
            left = handle.engine.pending_records()
            process.warn(f"a LogHandler was closed with {left} line(s) still on their way")
    except ReentryError:
        handle.close_unattended()
    except UndeliveredError as error:
        process.report_loss(error)


def _was_closed_at_exit(producer: Producer) -> bool:
    """Whether our exit handler has closed it. Older exit handlers run later, and may still log."""
    return process.exiting and not producer._handle.live_engine().accepting


def _show_if_nobody_else_does(record: logging.LogRecord, asker: LogHandler) -> None:
    """Print one of our own warnings, which must not be sent, if no other handler will."""
    logger = asker._own_loggers.get(record.name, asker._own_loggers[_OWN_LOGGER])
    handlers: list[logging.Handler] = []
    while True:
        handlers += [handler for handler in logger.handlers if record.levelno >= handler.level]
        if not (logger.propagate and logger.parent):
            break
        logger = logger.parent
    fallback = logging.lastResort
    alone = all(isinstance(each, LogHandler) for each in handlers) and handlers[:1] in ([], [asker])
    if alone and fallback is not None and record.levelno >= fallback.level:
        fallback.handle(record)
