"""The life of the sender's thread, and the watchdog beside it. sender.py has the turns."""

import logging

from storage_local.io import threads

from ..runtime.aside import SENDER, set_store_warnings_aside
from . import process
from .engine import Engine
from .sender import Sender

_log = logging.getLogger("forebay")

_WATCHDOG_DELAY = 0.05
_LONGEST_PAUSE = 3600.0


class SenderThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sender = Sender(engine)
        self._watchdog_off = threads.Event()

    def start(self) -> None:
        threads.Thread(SENDER, self._run).start()
        threads.Thread("forebay-watchdog", self._watch).start()

    def _run(self) -> None:
        set_store_warnings_aside()
        engine = self._engine
        try:
            try:
                self._sender.run()
            except BaseException as error:
                self._die(error)
            finally:
                self._watchdog_off.set()
                engine.transport.close()
        except Exception:
            _log.exception("cannot close the target")
        finally:
            process.report_loss(engine.sender_ended())
            if engine.is_unattended:
                engine.on_closed()
            engine.stopped.set()
            for idle in engine.idle_waiters:
                idle.set()

    def _die(self, error: BaseException) -> None:
        self._engine.failure, self._engine.accepting = error, False
        traceback = error.__traceback__
        self._engine.abort(f"the sender has died: {error!r}", error)
        _log.error("the sender has died", exc_info=error.with_traceback(traceback))

    def _watch(self) -> None:
        """Enforce `delivery_timeout_ms` even while the sender is stuck, as on a stalled disk."""
        pause = self._engine.config.delivery_timeout
        while not self._watchdog_off.wait(min(pause + _WATCHDOG_DELAY, _LONGEST_PAUSE)):
            pause = self._engine.expire_overdue(_WATCHDOG_DELAY / 2)
