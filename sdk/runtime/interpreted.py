"""Says so when the build fell back to interpreted code, because pip hides the build's message."""

import logging

from storage_local.io import threads

from . import budget

_log = logging.getLogger("forebay")
_unsaid = threads.Lock()  # the first caller takes it, and keeps it


def warn_once_if_interpreted() -> None:
    # A build compiles all its modules or none, so any one of them tells.
    if str(budget.__file__).endswith(".py") and _unsaid.acquire(blocking=False):
        _log.warning(
            "Forebay is not compiled, so it runs many times slower. Install a C compiler and "
            "Python's headers, then reinstall it with "
            "`pip install -v --no-cache-dir --force-reinstall`, which shows why a build fails."
        )
