"""What the process's exit and fork() mean for the producers in it."""

import atexit
import os
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import UndeliveredError, WaitTimeoutError
from ..runtime.waiting import block_on

if TYPE_CHECKING:
    from .engine import Engine

_PATIENCE_WHEN_INTERRUPTED = 1.0
# At exit we drain for as long as records keep arriving, and give up after this long without one.
_PATIENCE_AT_EXIT = 10.0

_engines: dict["Engine", None] = {}
_worker_exit: Any = None
#: True once the producers are being closed because the process is ending.
exiting = False


def register(engine: "Engine") -> None:
    _engines[engine] = None
    workers = sys.modules.get("multiprocessing.util")
    if workers is not None:
        _close_at_worker_exit(engine)
        # A fork server's child imports the program first, and only then becomes a worker.
        workers.register_after_fork(engine, _close_at_worker_exit)


def unregister(engine: "Engine") -> None:
    _engines.pop(engine, None)


def patience_after(error: BaseException | None) -> float | None:
    """The timeout for the close() that ends a `with` block. After Ctrl-C, it is short."""
    return _PATIENCE_WHEN_INTERRUPTED if isinstance(error, KeyboardInterrupt) else None


def report_loss(error: UndeliveredError | None) -> None:
    """Where there is no caller to raise to. Not by logging, which may be what has just closed."""
    if error is not None and sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(f"forebay: {error}", file=sys.stderr, flush=True)


def _close_all() -> None:
    global exiting
    exiting = True
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    # Newest first: its callbacks may still send through an older one.
    for engine in reversed(list(_engines)):
        engine.gate.accepting = False  # or a daemon thread could send for ever
        try:
            if not interrupted:
                _drain_while_it_flows(engine)
        except KeyboardInterrupt:
            interrupted = True
        try:
            timeout = _PATIENCE_WHEN_INTERRUPTED if interrupted else 0
            block_on(partial(engine.close, timeout=timeout))
        except UndeliveredError as error:
            report_loss(error)


def _drain_while_it_flows(engine: "Engine") -> None:
    tally, stored = engine.accumulator.tally, -1
    while tally.records > stored:
        stored = tally.records
        try:
            block_on(partial(engine.flush, timeout=_PATIENCE_AT_EXIT))
        except WaitTimeoutError:
            continue
        except UndeliveredError as error:
            report_loss(error)
        return


def _close_at_worker_exit(_: "Engine") -> None:
    """A worker of `multiprocessing` ends with os._exit(), which skips atexit."""
    from multiprocessing import parent_process
    from multiprocessing.util import Finalize

    global _worker_exit
    if parent_process() is not None and not (_worker_exit and _worker_exit.still_active()):
        _worker_exit = Finalize(None, _close_all, exitpriority=0)


def _abandon_all() -> None:
    for engine in _engines:
        engine.abandon()
    _engines.clear()


# At import, so that it runs after any handler that the program registers, which may still send.
atexit.register(_close_all)
os.register_at_fork(after_in_child=_abandon_all)
