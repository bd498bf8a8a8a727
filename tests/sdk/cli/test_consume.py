import base64
import fcntl
import json
import random
import signal

import pytest

from sdk.cli.output import json_lines
from storage_local import Record, open_store
from tests.support.command import forebay, on_a_terminal, started
from tests.support.records import NOW, encode_batch, random_records


def append(path, partition, *values):
    records = [Record(offset, NOW, None, value) for offset, value in enumerate(values)]
    with open_store(path) as store:
        store.append("t", partition, encode_batch(records))


@pytest.fixture
def data(tmp_path):
    append(tmp_path, 0, b"a", None, b"\xff\x1b[2J\tb")
    append(tmp_path, 2, b"c", b"d")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "output"),
    [
        ("", b"a\n\n\xff\x1b[2J\tb\nc\nd\n"),
        ("--partition 2", b"c\nd\n"),
        ("--from-offset 2", b"\xff\x1b[2J\tb\n"),
        ("--follow --from-offset 1 --max-records 3", b"\n\xff\x1b[2J\tb\nd\n"),
        (
            "--json --partition 2 -n 1",
            b'{"partition":2,"offset":0,"timestamp_ms":%d,"key":null,"value":"c","headers":[]}\n'
            % NOW,
        ),
    ],
)
def test_the_flags_choose_the_records(data, flags, output):
    assert forebay("consume", data, "t", *flags.split()) == (output, "")


def test_a_terminal_gets_no_control_characters(data):
    assert "\\xff\\x1b[2J\tb\r\n" in on_a_terminal("stdout", "consume", data, "t")


def test_json_loses_nothing():
    def data(field):
        if isinstance(field, dict):
            return base64.b64decode(field["base64"])
        return None if field is None else field.encode()

    records = random_records(random.Random(8), 200)
    records.append(Record(200, NOW, b'{"base64":"AA=="}', 'é\n"\\\x7f\x9b\u2028'.encode()))
    lines = json_lines(0, records).decode().splitlines()
    assert all(line.isprintable() for line in lines)
    for row, record in zip(map(json.loads, lines), records, strict=True):
        headers = [(name, data(value)) for name, value in row["headers"]]
        fields = row["offset"], row["timestamp_ms"], data(row["key"]), data(row["value"]), headers
        assert Record(*fields) == record


def test_follow_waits_for_the_store_then_sees_new_records_and_partitions(tmp_path):
    path = tmp_path / "later"
    with started("consume", path, "t", "--follow") as process:
        assert b"waiting for topic 't'" in process.stderr.readline()
        for partition, value in ((0, b"a"), (1, b"b"), (0, b"c")):
            append(path, partition, value)
            assert process.stdout.readline() == value + b"\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")


@pytest.mark.parametrize(("more", "flags"), [(2_000_000, []), (0, ["--follow"])])
def test_a_closed_pipe_ends_it_quietly(tmp_path, more, flags):
    append(tmp_path, 0, b"a", bytes(more))
    with started("consume", tmp_path, "t", *flags) as process:
        assert process.stdout.readline() == b"a\n"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_records_that_come_after_the_start_are_left_out(tmp_path):
    append(tmp_path, 0, b"a", bytes(2_000_000))  # more than a pipe holds, so it waits for us
    append(tmp_path, 1, b"b")
    with started("consume", tmp_path, "t") as process:
        assert process.stdout.readline() == b"a\n"
        append(tmp_path, 0, b"late")
        append(tmp_path, 1, b"late")
        assert process.stdout.read().lstrip(b"\0") == b"\nb\n"


@pytest.mark.skipif(not hasattr(fcntl, "F_SETPIPE_SZ"), reason="only Linux can tell")
@pytest.mark.parametrize("taken", [0, 1, 3])
def test_a_group_keeps_the_records_that_a_closed_pipe_did_not_take(tmp_path, taken):
    append(tmp_path, 0, b"a", b"b", b"c")
    with started("consume", tmp_path, "t", "--group", "g", bufsize=0) as process:
        first = b"".join(process.stdout.read(2) for _ in range(taken))
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")
    assert first + forebay("consume", tmp_path, "t", "--group", "g")[0] == b"a\nb\nc\n"


@pytest.mark.parametrize(
    ("directory", "rest", "complaint"),
    [
        ("absent\x1b", "t", r"absent\x1b: no such directory"),
        (".", "other", "no topic 'other'"),
        (".", "t --partition 3", "no partition 3"),
    ],
)
def test_what_is_missing_is_named_and_not_created(data, directory, rest, complaint):
    before = sorted(data.rglob("*"))
    _, errors = forebay("consume", data / directory, *rest.split(), status=1)
    assert complaint in errors
    assert sorted(data.rglob("*")) == before
