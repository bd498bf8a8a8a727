import datetime
import gc
import json
import logging
import math
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from sdk import AsyncProducer, LogHandler, Producer, ProducerError, UndeliveredError
from sdk.testing import MemoryTarget
from storage_local import open_store
from tests.support.programs import ROOT, eventually, stored
from tests.support.rocketmq_fake import FakeCluster
from tests.support.target import ScriptedTarget


@pytest.fixture
def target():
    with MemoryTarget() as target:
        yield target


def logger_for(handler):
    logger = logging.Logger("app")
    logger.addHandler(handler)
    return logger


def run_script(source, directory, status=0):
    """Return its standard error, and the values that the topic `logs` then has."""
    program = f"import logging, os, sys\nif True:{source}"
    ended = subprocess.run(  # from 3.12 on, Python warns of any fork among threads
        [sys.executable, "-W", "ignore:This process", "-c", program, directory],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == status, ended.stderr
    Producer(directory).close()  # finishes a dead writer's journal
    with open_store(directory) as store:
        return ended.stderr, [record.value.decode() for record in store.read("logs", 0)]


def test_text_follows_the_formatter_level_and_filters(target):
    handler = LogHandler(target, "logs", level="INFO")
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    handler.addFilter(lambda record: "secret" not in record.msg)
    log = logger_for(handler)
    log.debug("too low")
    log.info("a secret")
    log.info("caf%s \udcff", "é")
    log.error("failed", exc_info=KeyError("k"))
    handler.flush()
    assert target.values() == ["INFO café \\udcff".encode(), b"ERROR failed\nKeyError: 'k'"]


def test_json_has_the_time_extra_fields_and_the_exception_on_one_line(target):
    handler = LogHandler(target, "logs", json=True)
    handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    fields = {"name": "app", "levelname": "ERROR", "msg": 'a "%s"\n\udcff', "args": ("é",)}
    fields |= {"created": 1_700_000_000.25, "exc_info": (KeyError, KeyError("k"), None)}
    handler.handle(logging.makeLogRecord(fields | {"stack_info": "here", "user": {"id": 7}}))
    handler.close()
    (record,) = target.records()
    assert (record.timestamp_ms, b"\n" in record.value) == (1_700_000_000_250, False)
    assert json.loads(record.value.decode()) == {
        "time": "2023-11-14T22:13:20.250Z",
        "level": "ERROR",
        "logger": "app",
        "message": 'a "é"\n\udcff',
        "user": {"id": 7},
        "exception": "KeyError: 'k'",
        "stack": "here",
    }


def test_odd_extra_fields_still_give_valid_json(target):
    class Hostile:
        def __repr__(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    extra = {"level": 3, "nan": math.nan, "day": datetime.date(2026, 1, 2), "loop": loop}
    handler = LogHandler(target, "logs", json=True)
    logger_for(handler).info("x", extra=extra | {"hostile": Hostile(), "yes": True})
    handler.close()
    line = json.loads(target.values()[0])
    del line["time"]
    assert line == {
        "level": "INFO",
        "logger": "app",
        "message": "x",
        "extra_level": 3,
        "nan": "nan",
        "day": "2026-01-02",
        "loop": "[[...]]",
        "hostile": "<Hostile that cannot be shown>",
        "yes": True,
    }


def test_a_full_buffer_drops_without_waiting_and_every_record_is_accounted_for(target, capsys):
    producer = Producer(target, buffer_memory=4096, batch_size=1000, when_full="block")
    handler = LogHandler(producer, "logs")
    log = logger_for(handler)
    target.take_down()
    for _ in range(500):
        log.info("x" * 100)
    assert target.now_ms == 0  # a wait would have moved it
    assert 400 < handler.dropped == producer.metrics()["record-drop-total"]
    target.bring_up()
    producer.flush()
    assert len(target.records()) + handler.dropped == 500

    handler.close()
    handler.close()
    errors = capsys.readouterr().err
    assert errors.count(f"{handler.dropped} x dropped") == 1 and "buffer_memory was full" in errors


def test_whatever_cannot_be_sent_is_counted_and_never_raised(target, capsys):
    producer = Producer(target)
    handler = LogHandler(producer, "logs")
    log = logger_for(handler)
    log.info("x" * (2 << 20))
    log.info("%d", "not a number")
    producer.close()
    log.info("too late")
    handler.close()
    assert (handler.dropped, target.records()) == (3, [])
    assert capsys.readouterr().err.count("--- Logging error ---") == 1


def test_a_shared_producer_keeps_its_serializer_its_errors_and_its_life(target):
    with Producer(target, value_serializer=json.dumps) as producer:
        target.fail_next(retriable=False)
        producer.send("events", {"a": 1})
        target.advance(ms=5)
        handler = LogHandler(producer, "logs")
        logger_for(handler).info("plain")
        handler.flush()
        handler.close()
        assert target.values() == [b"plain"]
        with pytest.raises(UndeliveredError):
            producer.flush()
        assert producer.send("events", {"a": 2}).result().offset == 0


def test_a_line_starts_an_async_producer_that_has_not_started(target):
    producer = AsyncProducer(target)
    handler = LogHandler(producer, "logs")
    log = logger_for(handler)

    async def main():
        async with producer:
            log.info("in time")

    log.info("early")
    anyio.run(main)
    handler.close()
    assert (target.values(), handler.dropped) == ([b"early", b"in time"], 0)


def test_a_selector_that_logs_does_not_recurse(target):
    def chatty(queues, message, arg):
        log.info("choosing")
        return queues[0]

    handler = LogHandler(target, "logs", selector=chatty)
    log = logger_for(handler)
    log.info("once")
    handler.close()
    assert (target.values(), handler.dropped) == ([b"once", b"choosing"], 1)


def test_threads_lose_nothing(target):
    handler = LogHandler(target, "logs")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(logger_for(handler).info, range(2000)))
    handler.close()
    assert sorted(map(int, target.values())) == list(range(2000))


def test_mistakes_are_raised_when_the_handler_is_made(target):
    with pytest.raises(ProducerError, match="a/b"):
        LogHandler(target, "a/b")
    with pytest.raises(ProducerError, match="linger_ms"):
        LogHandler(target, "logs", linger_sm=5)
    with pytest.raises(ProducerError, match="give linger_ms to the producer"):
        LogHandler(Producer(target), "logs", linger_ms=5)


def test_dictconfig_on_the_root_logger_through_a_reconfiguration_a_fork_and_exit(tmp_path):
    source = """
        import atexit, logging.config
        handler = {"class": "sdk.LogHandler", "producer": sys.argv[1], "topic": "logs",
                   "linger_ms": 60_000, "formatter": "short"}
        logging.config.dictConfig({
            "version": 1,
            "formatters": {"short": {"format": "%(name)s %(message)s"}},
            "handlers": {"store": handler},
            "root": {"level": "DEBUG", "handlers": ["store"]},
        })
        logging.debug("first")
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        logging.debug("parent")
        if os.fork():
            os.wait()
            atexit.register(logging.debug, "at exit")
        else:
            logging.debug("child")
    """
    errors, values = run_script(source, tmp_path)
    assert errors == ""
    assert sorted(values) == ["root at exit", "root child", "root first", "root parent"]


def test_the_very_first_record_survives_kill_9(tmp_path):
    source = """
        import sdk
        logging.root.addHandler(sdk.LogHandler(sys.argv[1], "logs", linger_ms=60_000))
        logging.error("last words")
        os.kill(os.getpid(), 9)
    """
    assert run_script(source, tmp_path, status=-9)[1] == ["last words"]


def test_the_producers_own_warnings_neither_feed_it_nor_deadlock_a_shutdown(target, capsys):
    handler = LogHandler(target, "logs")
    target.take_down()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.root, "handlers", [handler])
        logging.error("only this")
        with handler.lock:  # as logging.shutdown does, while the sender warns of its retries
            handler.flush()
            handler.close()
    assert {record.value for batch in target.attempts() for record in batch.records} == {
        b"only this"
    }
    errors = capsys.readouterr().err
    assert "still retrying" in errors and "1 line(s) still on their way" in errors


def test_lines_that_close_could_not_wait_for_still_arrive():
    target = ScriptedTarget()
    target.is_up = False
    handler = LogHandler(target, "logs")
    logger_for(handler).error("kept")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdk.log_handler._SECONDS_TO_FLUSH", 0.01)
        handler.close()
    target.is_up = True
    assert target.closed.wait(30)
    assert not handler.dropped and target.logs[0] == [b"kept"]


def test_a_line_from_a_signal_handler_that_interrupts_a_shared_producer_arrives(tmp_path):
    with Producer(tmp_path) as producer:
        handler = LogHandler(producer, "logs")
        with producer._handle.engine.lock:
            logger_for(handler).error("interrupted")
        eventually(lambda: producer.metrics()["record-send-total"])
    assert (stored(tmp_path, "logs"), handler.dropped) == ([b"interrupted"], 0)


def test_the_very_first_record_on_a_shared_producer_survives_kill_9(tmp_path):
    source = """
        import sdk
        logging.root.addHandler(sdk.LogHandler(sdk.Producer(sys.argv[1]), "logs"))
        logging.error("last words")
        os.kill(os.getpid(), 9)
    """
    assert run_script(source, tmp_path, status=-9)[1] == ["last words"]


@pytest.mark.parametrize("name", ["forebay", "forebay.store", "forebay.spool"])
def test_each_own_logger_is_shown_once_and_never_sent(target, capsys, monkeypatch, name):
    handlers = [LogHandler(target, "logs"), LogHandler(target, "other")]
    monkeypatch.setattr(logging.root, "handlers", handlers)
    logging.getLogger(name).warning("ours")
    logging.getLogger("forebay_app").warning("theirs")
    for handler in handlers:
        handler.close()
    assert (target.values(), capsys.readouterr().err) == ([b"theirs"] * 2, "ours\n")


def test_an_own_warning_that_another_handler_shows_is_not_repeated(target, capsys, monkeypatch):
    sources = [*ROOT.glob("sdk/**/*.py"), *ROOT.glob("storage_local/**/*.py")]
    text = "".join(path.read_text() for path in sources)
    names = set(re.findall(r'getLogger\("(forebay[\w.]*)"\)', text))
    assert "forebay.spool" in names
    handler = LogHandler(target, "logs")
    monkeypatch.setattr(logging.root, "handlers", [handler])
    for name in names:
        with monkeypatch.context() as patch:
            patch.setattr(logging.getLogger(name), "handlers", [logging.StreamHandler()])
            logging.getLogger(name).warning(name)
        assert capsys.readouterr().err == f"{name}\n"
    handler.close()


def test_a_forked_childs_first_record_survives_its_sudden_end(tmp_path):
    source = """
        import sdk
        logging.root.addHandler(sdk.LogHandler(sys.argv[1], "logs", linger_ms=60_000))
        if not os.fork():
            logging.error("last words")
            os._exit(0)
        os.wait()
    """
    assert run_script(source, tmp_path) == ("", ["last words"])


def test_the_last_exit_handler_can_log_and_what_comes_later_is_counted(tmp_path):
    source = """
        import atexit
        atexit.register(logging.error, "registered before the import")
        import sdk
        logging.root.addHandler(sdk.LogHandler(sys.argv[1], "logs", linger_ms=60_000))
        class Late:
            def __del__(self, log=logging.root.error):
                log("too late")
        late = Late()
        logging.error("first")
    """
    errors, values = run_script(source, tmp_path)
    assert values == ["first", "registered before the import"]
    assert errors == (
        "forebay: 1 record was not delivered: 1 x dropped by the LogHandler of 'logs', "
        "last because the program is ending\n"
    )


def test_a_reconfiguration_does_not_stall_a_sender_that_warns(target, capsys):
    handler = LogHandler(target, "logs")
    target.fail_next(6)  # long enough for "still retrying"
    logger_for(handler).error("kept")
    logging.root.setLevel(logging.root.level)  # this empties the loggers' caches
    gc.collect()  # a handler that the sender collected would take the lock
    with logging._lock:  # as dictConfig does while it closes the old handlers
        handler.close()
    assert target.values() == [b"kept"]


def test_a_reconfiguration_does_not_stall_a_sender_that_cuts_a_torn_tail(tmp_path, capsys):
    with Producer(tmp_path) as producer:
        producer.send("logs", b"before the crash")
    with next(tmp_path.glob("logs-0/*.log")).open("ab") as segment:
        segment.write(b"\0\0\0\0\0\0\0\1\0\0")
    handler = LogHandler(tmp_path, "logs", linger_ms=60_000)
    logger_for(handler).error("after it")
    gc.collect()
    with logging._lock:
        handler.close()
    assert "not delivered" not in capsys.readouterr().err


def test_rocketmq_takes_lines_and_an_empty_one_is_counted(capsys):
    with FakeCluster() as cluster:
        cluster.create_topic("logs")
        handler = LogHandler(cluster.target, "logs")
        logger_for(handler).info("a line")
        logger_for(handler).info("")
        handler.close()
        assert [message.body for message in cluster.read("logs")] == [b"a line"]
    assert "1 x dropped" in (errors := capsys.readouterr().err) and "empty body" in errors


def test_threads_that_reopen_it_at_once_share_one_producer(target):
    def open_together():
        producer = open_one()
        together.wait(30)
        return producer

    handler = LogHandler(target, "logs")
    handler.close()
    open_one, handler._open_own, together = handler._open_own, open_together, threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(logger_for(handler).info, range(4)))
    handler.close()
    assert [len(batch.records) for batch in target.batches()] == [4]


@pytest.mark.parametrize("given", ["logs", "commitlog:logs", Path("logs")])
def test_it_reopens_the_same_directory_after_a_chdir(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    logger = logger_for(handler := LogHandler(given, "t"))
    logger.error("one")
    handler.close()  # as dictConfig does
    monkeypatch.chdir(tmp_path / "logs")
    logger.error("two")
    handler.close()
    assert stored(tmp_path / "logs") == [b"one", b"two"]


def test_it_reopens_the_same_spool_after_a_chdir(tmp_path, monkeypatch, fake):
    monkeypatch.chdir(tmp_path)
    logger = logger_for(handler := LogHandler(fake.target, "t", spool="spool"))
    handler.close()
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    logger.error("one")
    handler.close()
    assert (handler.dropped, list(Path().iterdir())) == (0, [])
