"""Opens a producer's engine and starts its sender, and does so again in a forked child."""

import os
import threading
from functools import partial
from types import BuiltinFunctionType

from storage_local.io import greenlets, threads

from ..config.producer import Config
from ..errors import InvalidTypeError, InvalidValueError, ProducerError, wrong_type
from ..runtime.callbacks import Loop, is_async
from ..runtime.failures import FailureHandler
from ..runtime.interpreted import warn_once_if_interpreted
from ..runtime.waiting import Wait, Wake, block_on
from ..transport.base import ProducerContext, Transport
from ..transport.targets import Target, transport_opener
from . import closing, process
from .engine import Engine
from .send import RecordValidator
from .sender_thread import SenderThread
from .serializers import is_async_serializer, serializers_for

_LOOK_AT_LOCK_EVERY = 0.001

_restarting = threads.Lock()


class EngineHandle:
    def __init__(
        self, target: Target | Transport, config: Config, loop: Loop | None = None
    ) -> None:
        """Only an AsyncProducer gives `loop`."""
        if loop is None:
            _refuse_what_needs_a_loop(config)
        serializers_for(config)  # a wrong one raises before anything is opened
        self._open_transport = transport_opener(target, config)
        self.target = target
        self.config = config
        self._loop = loop
        self.engine = self._new_engine()
        self.validator = RecordValidator(config, self.engine.transport)
        warn_once_if_interpreted()

    def live_engine(self) -> Engine:
        """Return this process's engine. After a fork it opens the target again, so it may block."""
        if self.engine.was_open_at_fork:
            if greenlets.is_cooperative():  # a greenlet may have yielded with it, to log
                block_on(_until_nobody_restarts)
            with _restarting:
                if self.engine.was_open_at_fork:
                    self.engine = self._new_engine()
        return self.engine

    def check_topic(self, topic: str) -> None:
        if not isinstance(topic, str):
            raise wrong_type("topic", "a str", topic)
        self.engine.transport.check_topic(topic)

    def close_unattended(self) -> None:
        self.engine.close_unattended()

    def _new_engine(self) -> Engine:
        _refuse_other_green_threads()
        greenlets.attach()
        engine = Engine(self._open_transport(), self.config)
        state = engine.state
        state.callbacks.loop = self._loop
        state.callbacks.is_all_on_loop = self.config.callbacks_on_loop
        sender = SenderThread(engine)
        engine.transport.attach(
            ProducerContext(
                lambda: engine.accepting,
                engine.next_deadline,
                partial(closing.wait_until_idle, engine),
                partial(closing.close, engine, timeout=0),
            )
        )
        process.register(engine)
        if self.config.on_failure is not None:
            state.failure_handler = FailureHandler(
                self.config.on_failure, state.lock, state.budget, state.callbacks
            )
        sender.start()
        return engine


def _until_nobody_restarts(wake: Wake) -> Wait[None]:
    while _restarting.locked():
        yield _LOOK_AT_LOCK_EVERY


def _refuse_other_green_threads() -> None:
    """Our waits would block the whole thread, and so a sender that is a green thread."""
    if not (
        isinstance(threading.get_ident, BuiltinFunctionType) or threads.is_patched("threading")
    ):
        raise ProducerError(
            "the producer needs real threads, but eventlet or a library like it has patched "
            "`threading`; gevent is supported, so use that instead"
        )


def _refuse_what_needs_a_loop(config: Config) -> None:
    if config.callbacks_on_loop:
        raise InvalidValueError("callbacks_on_loop is for AsyncProducer: a Producer has no loop")
    for name, needs_loop in (
        ("on_failure", is_async(config.on_failure)),
        ("key_serializer", is_async_serializer(config.key_serializer)),
        ("value_serializer", is_async_serializer(config.value_serializer)),
    ):
        if needs_loop:
            function = getattr(config, name)
            shown = getattr(function, "__name__", type(function).__name__)
            raise InvalidTypeError(f"{name} ({shown}) is async, so it needs an AsyncProducer")


def _forget_other_threads() -> None:
    global _restarting
    _restarting = threads.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)
