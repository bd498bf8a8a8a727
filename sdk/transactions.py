"""Transactional messages: a half message is stored first, and readers see it only after commit."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from types import TracebackType
from typing import Self

from .accumulator.draft import Draft
from .engine.admission import admit
from .engine.link import Link
from .errors import InvalidValueError, ProducerError
from .message import Half
from .waiting import Wait, Wake


def new_half() -> Half:
    return Half(os.urandom(16).hex())


def store_half(link: Link, half: Half, draft: Draft, wake: Wake) -> Wait["HalfMessage"]:
    """Wait for the target: work that began before the half was stored could lose its message."""
    engine = link.engine
    delivery = yield from admit(engine, draft, link.drafter.redraft, wake)
    if engine.transport.limits.routes_are_local:  # elsewhere it travels alone, and at once
        with engine.lock:
            engine.accumulator.flush()
        engine.gate.wake_sender()
    yield from delivery._wait(wake, inf)  # delivery_timeout_ms bounds this
    receipt = delivery.result()

    def settle(commit: bool) -> None:
        live = link.live_engine()
        live.check_accepting()
        live.transport.settle(half, receipt, commit)

    return HalfMessage(half.transaction_id, settle)


class HalfMessage:
    """A stored message that waits for `commit` or `rollback`.

    A `with` block commits when it ends, and rolls back if it raises an Exception. After an
    interrupt nobody knows how far the block came, so that is left to `check_transaction`.
    """

    def __init__(self, transaction_id: str, settle: Callable[[bool], None]) -> None:
        #: What `check_transaction` is given. Save it with the work that the message reports.
        self.transaction_id = transaction_id
        self._settle = settle
        self._lock = threading.Lock()
        self._decision: bool | None = None
        self._confirmed = False

    def commit(self) -> None:
        """Show the message to readers. If this raises, it may be called again."""
        self._decide(True)

    def rollback(self) -> None:
        """Make sure that no reader ever sees the message."""
        self._decide(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._decision is not None:
            return
        if error is None:
            self.commit()
        elif isinstance(error, Exception):
            with suppress(ProducerError):  # it stays invisible, and the block's error goes on
                self.rollback()

    def __repr__(self) -> str:
        state = {None: "open", True: "committed", False: "rolled back"}[self._decision]
        doubt = "" if self._confirmed or self._decision is None else ", unconfirmed"
        return f"<HalfMessage {self.transaction_id}: {state}{doubt}>"

    def _decide(self, commit: bool) -> None:
        with self._lock:
            if self._decision not in (None, commit):
                earlier = "commit()" if self._decision else "rollback()"
                raise InvalidValueError(
                    f"transaction {self.transaction_id} has already had its {earlier}"
                )
            self._decision = commit
            if not self._confirmed:
                self._settle(commit)
                self._confirmed = True
