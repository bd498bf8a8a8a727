"""Forked children that are meant to die. They start far faster than a new interpreter."""

import mmap
import os
import signal
import sys
import threading
import traceback
import warnings

_TRACED = (
    "storage_local",
    "sdk.transport.local",
    "sdk.transport.appending",
    "sdk.transport.deferred",
)


def fork(work):
    with warnings.catch_warnings(action="ignore"):  # other tests' idle threads
        pid = os.fork()
    if pid:
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def was_killed(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def counters(count):
    """Integers that a child's death does not take with it."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


def die_at_line(number):
    """Die before the `number`th line from now of the store or the local target, on any thread."""
    left = [number]

    def count_lines(frame, event, _):
        left[0] -= event == "line"
        if left[0] <= 0:
            die()
        return count_lines

    def enter(frame, event, _):
        name = frame.f_globals.get("__name__", "")
        return count_lines if name.startswith(_TRACED) else None

    threading.settrace(enter)
    sys.settrace(enter)
