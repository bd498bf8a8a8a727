"""The command itself: its flags, its signals, and kill -9 under real logrotate."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from itertools import count

import pytest
from click import UsageError
from click.testing import CliRunner

from sdk.cli.produce import produce
from sdk.errors import ProducerError
from tests.support.command import forebay, started
from tests.support.following import append, following, numbered, records, run_once, values
from tests.support.kafka_fake import FakeKafka

#: For a longer run, set this to 100.
KILLS = int(os.environ.get("FOLLOW_KILLS", "5"))


def wait_until(condition):
    deadline = time.monotonic() + 60 + 2 * KILLS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stored(data):
    return values(data) if (data / "forebay.json").exists() else []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--follow", "standard input"),
        ("a.log - --follow", "standard input"),
        ("a.log --follow --half", "--half"),
        ("a.log --follow --acks 0", "acks=0"),
        ("a.log --follow -X when_full=drop", "when_full=drop"),
        ("a.log --follow -X transactional.id=x", "transactional_id"),
        ("a.log --follow --position-dir here", "--position-dir is for a cluster"),
        ("a.log --skip-bad-lines", "need --follow"),
    ],
)
def test_flags_that_are_refused(data, arguments, cause):
    with pytest.raises((UsageError, ProducerError), match=cause):
        words = [str(data), "t", *arguments.split()]
        CliRunner().invoke(produce, words, standalone_mode=False, catch_exceptions=False)
    assert not data.exists()


@pytest.mark.parametrize("name", ["app.log", "*.log", "*/app.log"])
def test_files_inside_the_store_are_refused(log, name):
    append(log, numbered(0, 1))
    with pytest.raises(UsageError, match="give the store a directory of its own"):
        run_once(f"commitlog:{log.parent}", log.parent / name)
    assert os.listdir(log.parent) == [log.name]


def test_the_position_may_be_kept_beside_the_logs(log, fake):
    append(log, numbered(0, 5))
    for _ in range(2):
        run_once(fake.target, log.parent / "**", position_dir=str(log.parent))
    assert fake.values("t") == numbered(0, 5)


def test_a_pattern_that_matches_only_directories_is_reported(log, data, capsys):
    run_once(data, log.parent.with_name("l*"))
    assert "there is no such file yet" in capsys.readouterr().err


def test_a_follower_that_reads_its_own_warnings_comes_to_rest(log, data, capsys):
    append(log, [b"not JSON"])
    with following(data, log, key_field="id", skips_bad_lines=True) as catch_up:
        append(log, capsys.readouterr().err.encode().splitlines())
        catch_up()
    assert b"skipped the line" in log.read_bytes()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_the_records_are_those_of_a_plain_produce_and_a_signal_ends_it(log, tmp_path, number):
    append(log, [b'{"id":%d}' % n for n in range(50)], b"\r\n")
    flags = "--key-field id --header a=b --tag x --num-partitions 3 --compression-type lz4"
    forebay("produce", tmp_path / "plain", "t", log, *flags.split())
    with started("produce", tmp_path / "data", "t", log, "--follow", *flags.split()) as process:
        wait_until(lambda: len(stored(tmp_path / "data")) == 50)
        process.send_signal(number)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (128 + number, b"")
    assert output.startswith(b"50 records")
    plain, followed = (
        [[(r.key, r.value, r.headers) for r in each] for each in records(tmp_path / name)]
        for name in ("plain", "data")
    )
    assert followed == plain


def test_a_last_line_without_an_ending_is_reported_at_exit(log, data):
    log.write_bytes(b"one\ntw")
    (other := log.with_name("other.log")).write_bytes(b"thr")
    with started("produce", data, "t", log, other, "--follow") as process:
        wait_until(lambda: stored(data) == [b"one"])
        append(other, [b"ee"])
        wait_until(lambda: stored(data) == [b"one", b"three"])
        process.terminate()
        errors = process.communicate(timeout=60)[1].decode()
    assert errors.splitlines() == [
        f"forebay: {log}: the last line has no ending yet, and waits for the next run"
    ]


@pytest.mark.slow
def test_delayed_lines_are_released(log, data):
    append(log, [b"later"])
    with started("produce", data, "t", log, "--follow", "--delay", "1s"):
        wait_until(lambda: stored(data) == [b"later"])


@pytest.mark.slow
def test_more_files_than_may_be_open(log, data):
    def write(turn):
        for number in range(300):
            append(log.with_name(f"{number}.log"), [b"%d %d" % (turn, number)])

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    write(0)
    with started("produce", data, "t", log.with_name("*.log"), "--follow", preexec_fn=limit):
        wait_until(lambda: len(stored(data)) == 300)
        write(1)
        for number in range(300):
            log.with_name(f"{number}.log").rename(log.with_name(f"{number}.log.1"))
        write(2)
        wait_until(lambda: len(stored(data)) >= 900)
    assert sorted(values(data)) == sorted(b"%d %d" % (t, n) for t in range(3) for n in range(300))


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_dead_cluster(log, data, fake):
    append(log, numbered(0, 1))
    with started("produce", fake.target, "t", log, "-f", "--position-dir", data) as process:
        wait_until(lambda: fake.values("t"))
        fake.holding = True
        append(log, numbered(1, 2))
        time.sleep(1)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM


class RotatedLog(threading.Thread):
    """Writes numbered lines in pieces of any size, and has logrotate rotate them."""

    def __init__(self, log, rules):
        super().__init__()
        self.log, self.rules = log, rules
        self.written = self.rotations = 0
        self.stop = threading.Event()
        self.config = log.parent.parent / "logrotate.conf"
        self.config.write_text(f"{log} {{\nrotate 1000\n{rules.replace(' ', chr(10))}\n}}\n")
        self.config.chmod(0o644)
        log.parent.chmod(0o755)
        log.touch()

    def run(self):
        rng, numbers = random.Random(1), count()
        command = ["logrotate", "-f", "-s", self.config.with_suffix(".state"), self.config]

        def write(file):
            batch = [next(numbers) for _ in range(rng.choice([1, 5, 40]))]
            text = b"".join(b'{"id":%d,"n":%d}\n' % (n % 11, n) for n in batch)
            file.write(text[: (cut := rng.randrange(len(text)))])
            time.sleep(0.02)
            file.write(text[cut:])
            self.written += len(batch)

        while not self.stop.is_set():
            with open(self.log, "ab", 0) as file:
                for _ in range(rng.randrange(1, 100)):
                    write(file)
                with subprocess.Popen(command) as logrotate:
                    # In the other modes, logrotate itself would lose what is written now.
                    while "delaycompress" in self.rules and logrotate.poll() is None:
                        write(file)
            self.rotations += not logrotate.returncode


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("logrotate"), reason="needs logrotate")
@pytest.mark.parametrize(
    ("target", "rules", "pattern"),
    [
        ("store", "create compress delaycompress", ""),
        ("commitlog", "copytruncate compress", "*"),
        ("spool", "nocreate compress delaycompress", "*"),
        ("cluster", "copytruncate", ""),
    ],
)
def test_random_kills_under_logrotate(log, data, target, rules, pattern):
    rng, writer, complaints = random.Random(2), RotatedLog(log, rules), b""
    with FakeKafka(partitions=3) as fake:
        where = {
            "store": [data, "t"],
            "commitlog": [f"commitlog:{data}", "t"],
            "spool": [fake.target, "t", "-X", f"spool={data}", "-X", "segment_bytes=50000"],
            "cluster": [fake.target, "t", "--position-dir", data],
        }[target]
        command = "produce", *where, f"{log}{pattern}", "-f", "--key-field", "id"

        def partitions():
            is_local = target in ("store", "commitlog")
            found = records(data) if is_local else [fake.records("t", n) for n in range(3)]
            return [[json.loads(record.value)["n"] for record in each] for each in found]

        def saves():
            return [path.stat().st_mtime_ns for path in data.glob("**/position")]

        with started(*command, "--num-partitions", 3) as process:
            append(log, [b'{"id":0,"n":-1}'])
            wait_until(lambda: saves() and any(partitions()))
        writer.start()
        try:
            for _ in range(KILLS):
                before = saves()
                with started(*command) as process:
                    wait_until(lambda: saves() != before)  # noqa: B023
                    if rng.random() < 0.5:
                        time.sleep(rng.random() * 0.5)
                    else:  # aim at a commit, which is over in milliseconds
                        deadline = time.monotonic() + 1
                        folder = next(data.glob("**/position")).parent
                        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
                            time.sleep(0.0002)
                        time.sleep(rng.random() * 0.002)
                    assert process.poll() is None, process.stderr.read()
                    process.kill()
                    complaints += process.stderr.read()
        finally:
            writer.stop.set()
            writer.join()
        with started(*command) as process:
            wait_until(lambda: any(writer.written - 1 in each for each in partitions()))
            process.terminate()
            complaints += process.communicate(timeout=60)[1]
        found = partitions()
    print(f"{KILLS} kills, {writer.rotations} rotations, {writer.written} lines", complaints)
    if target == "cluster":
        found = [list(dict.fromkeys(each)) for each in found]
    assert writer.rotations
    assert sorted(n for each in found for n in each) == list(range(-1, writer.written))
    assert all(each == sorted(each) for each in found)
    assert b"are lost" not in complaints
