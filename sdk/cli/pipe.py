"""Notice what the program that reads our standard output does."""

import fcntl
import os
import select
import stat
import sys
import termios
from contextlib import suppress

_PAUSE_MS = 50


def pause() -> None:
    """Sleep briefly. Raise BrokenPipeError once the output closes, as in `--follow | head`."""
    output = select.poll()
    # macOS reports a hang-up only if asked, and cannot be asked about a terminal or a file.
    is_pipe = stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    output.register(sys.stdout, select.POLLHUP if is_pipe else 0)
    if output.poll(_PAUSE_MS):
        raise BrokenPipeError


class ConfirmedOutput:
    """Writes to standard output. If that is a pipe on Linux, it waits until the bytes are read.

    What a pipe holds when its reader ends is gone, so being written is not enough.
    """

    def __init__(self) -> None:
        self._emptied: select.poll | None = None
        # It fails on macOS, and for anything but a pipe.
        with suppress(AttributeError, OSError):
            fcntl.fcntl(sys.stdout, fcntl.F_SETPIPE_SZ, 1)  # one page has room only when empty
            self._emptied = select.poll()
            self._emptied.register(sys.stdout, select.POLLOUT)

    def write(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        if self._emptied is not None:
            ((_, events),) = self._emptied.poll()
            if events & select.POLLERR and any(fcntl.ioctl(sys.stdout, termios.FIONREAD, bytes(4))):
                raise BrokenPipeError
