"""Do for readers what a running producer would do."""

from typing import TYPE_CHECKING

from .halves import finish_commits
from .timer import Timer

if TYPE_CHECKING:
    from ..store import Store


def release_due(store: "Store", timer: Timer, wait: bool) -> int:
    """As `Store.release_due`, with a timer that keeps its places from call to call."""
    store.finish_journals()  # a dead producer's delayed messages may still be there
    return finish_commits(store) + timer.release(wait)
