"""Sharing the GIL with an application that is busy in Python."""

import shutil
import threading
from contextlib import contextmanager

import pytest

from sdk import Producer
from sdk.engine import assistant
from storage_local import file_writer
from tests.support.programs import eventually, run, stored
from tests.support.twins import needs_compiled


@contextmanager
def a_busy_thread():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("codec", ["none", "lz4", "gzip"])
def test_the_sender_keeps_a_scarce_gil_through_light_drains_only(tmp_path, codec):
    sent = []
    with Producer(tmp_path, compression_type=codec) as producer:

        def is_scarce_after_a_send(words=50):
            sent.append(b"%d " % len(sent) * words)
            producer.send("t", sent[-1]).result()
            return producer._link.engine.reporter.gil_is_scarce

        is_scarce_after_a_send()
        with a_busy_thread():
            eventually(lambda: is_scarce_after_a_send() and is_scarce_after_a_send())
            assert not is_scarce_after_a_send(100_000)  # a heavy drain would stall an event loop
        eventually(lambda: not is_scarce_after_a_send())
    assert stored(tmp_path) == sent


@needs_compiled(file_writer)
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_stalled_write_does_not_keep_the_gil(tmp_path):
    program = """
        import threading
        from storage_local.file_writer import FileWriter
        writer, results = FileWriter(), []
        writer.keeps_gil = True
        write = [(path, 0, [b"late"], True, False)]
        thread = threading.Thread(target=lambda: results.extend(writer.write_files(write)))
        thread.start()
        time.sleep(0.05)
        print(os.path.getsize(path), results)
        thread.join()
        print(os.path.getsize(path), results)
    """
    (tmp_path / "log").touch()
    stall = "strace", "-f", "-o", "/dev/null", "-e", "inject=pwritev,pwritev2:delay_enter=1s"
    assert run(program, tmp_path / "log", under=stall).stdout == "0 []\n4 [None]\n"


@needs_compiled(file_writer)
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_stalled_close_of_the_kept_log_does_not_keep_the_gil(tmp_path):
    program = """
        import threading
        from storage_local.file_writer import FileWriter
        writer, steps = FileWriter(), []
        writer.keep_log_open(True)
        writer.write_files([(path, 0, [b"x"], True, False)])
        sys.setswitchinterval(600)  # so that this thread runs only if the other lets go
        threading.Thread(target=lambda: steps.append(writer.keep_log_open(False))).start()
        print(steps)
    """
    (log := tmp_path / "log").touch()
    stall = "strace", "-f", "-o", "/dev/null", "-P", log, "-e", "inject=close:delay_enter=1s"
    assert run(program, log, under=stall).stdout == "[]\n"


def test_a_caller_steps_aside_with_a_real_sleep(tmp_path, monkeypatch):
    """Where the timer slack is zero, sleep(0) is over before the sender has woken."""
    sleeps, sleep = [], assistant.sleep
    monkeypatch.setattr(assistant, "sleep", lambda time: sleeps.append(time) or sleep(time))
    with Producer(tmp_path) as producer:
        while not sleeps:
            producer.send("t", bytes(1000))
    assert min(sleeps) > 0
