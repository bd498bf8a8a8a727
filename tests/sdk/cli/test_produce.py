import gzip
import os
import pty
import re
import resource
import signal

import pytest

from sdk.cli.produce import key_from_json
from sdk.errors import InvalidValueError
from sdk.routing.murmur2 import partition_for_key
from storage_local import open_store
from storage_local.records.codecs import CODEC_NAMES
from storage_local.records.header import CODEC_MASK
from tests.support.command import forebay, on_a_terminal, started
from tests.support.rocketmq_fake import FakeCluster


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def stored(path, partition=0):
    with open_store(path) as store:
        return list(store.read("t", partition))


def test_a_transactional_id_is_refused_before_any_line_is_read(fake):
    errors = forebay("produce", fake.target, "t", "-X", "transactional.id=x", status=2)[1]
    assert "leave out transactional_id" in errors


def test_files_and_standard_input_are_stored_in_order_and_summed_up(tmp_path, data):
    (tmp_path / "a").write_bytes("é\r\n\r\nb".encode("utf-16"))
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"d\n"))
    files = tmp_path / "a", "-", tmp_path / "b.gz"
    output, errors = forebay("produce", data, "t", *files, "--linger-ms=60000", stdin=b"\xffc\n")
    assert [record.value for record in stored(data)] == ["é".encode(), b"", b"b", b"\xffc", b"d"]
    size = (data / "t-0" / f"{0:020}.log").stat().st_size
    assert re.fullmatch(rb"5 records in 1 batch, %d bytes, \S+ s, \S+ records/s\n" % size, output)
    assert errors == ""


def test_flags_and_a_config_file_reach_the_producer(tmp_path, data):
    (tmp_path / "p").write_text("compression.type = lz4\nbootstrap.servers=127.0.0.1:1\n")
    flags = "-q -X num.partitions=3 --partition 2 --key k --header a=b=c --config"
    said = forebay("produce", data, "t", *flags.split(), tmp_path / "p", stdin=b"x" * 999)
    assert said == (b"", "")
    [record] = stored(data, 2)
    assert (record.key, record.headers) == (b"k", [("a", b"b=c")])
    with open_store(data) as store:
        [batch] = store.read_batches("t", 2)
    assert CODEC_NAMES[batch.header.attributes & CODEC_MASK] == "lz4"


def test_keys_from_json_lines_choose_the_partition(data):
    lines = b"".join(b'{"id": %d}\n \n' % number for number in range(20))
    forebay("produce", data, "t", "--key-field=id", "--num-partitions=2", stdin=lines)
    for partition in (0, 1):
        keys = [b"%d" % n for n in range(20) if partition_for_key(b"%d" % n, 2) == partition]
        expected = [(key, b'{"id": %s}' % key) for key in keys]
        assert [(record.key, record.value) for record in stored(data, partition)] == expected


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [(b"{oops", "not JSON"), (b'{"id": "%s"}' % (b"x" * 900), "max_request_size")],
    ids=["malformed", "oversize"],
)
def test_a_bad_line_is_named_and_what_came_before_is_stored(tmp_path, data, bad, complaint):
    (tmp_path / "in").write_bytes(b'{"id": 1}\n\n' + bad + b'\n{"id": 2}\n')
    flags = "--key-field=id", "--max-request-size=1000"
    _, errors = forebay("produce", data, "t", tmp_path / "in", *flags, status=1)
    assert re.fullmatch(f"forebay: .*in:3: .*{complaint}.*; sent 1 record before it\n", errors)
    assert [record.key for record in stored(data)] == [b"1"]


def test_a_line_that_the_target_refuses_is_named():
    with FakeCluster() as cluster:
        cluster.create_topic("t")
        _, errors = forebay("produce", cluster.target, "t", stdin=b"a\n\nb\n", status=1)
    assert re.fullmatch("forebay: <stdin>:2: .*empty body.*; sent 1 record before it\n", errors)


def test_a_refused_line_and_the_loss_of_earlier_ones_are_both_told():
    with FakeCluster(brokers=()) as cluster:
        flags = "-X", "delivery.timeout.ms=500"
        _, errors = forebay("produce", cluster.target, "t", *flags, stdin=b"a\n\n", status=1)
    assert re.search("<stdin>:2: .*empty body.*; before it, 1 record was not delivered", errors)


def test_half_messages_whose_ids_nobody_reads_are_no_success(data):
    with started("produce", data, "t", "--half") as process:
        process.stdout.close()
        process.stdin.write(b"a\nb\n")
        process.stdin.close()
        assert process.wait(60) == 1
        assert b"<stdin>:1: standard output closed" in process.stderr.read()


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("t - absent", "absent: No such file"),
        ("t -X linger.sm=5", "did you mean 'linger.ms'"),
        ("../x", "'../x'"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_input_is_read(data, rest, complaint):
    with started("produce", data, *rest.split()) as process:
        assert process.wait(60) == 1
        assert complaint in process.stderr.read().decode()
    assert not list(data.glob("*/*.log"))


def test_a_file_in_the_place_of_the_topic_is_refused(tmp_path, data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.log", "b.log", "t"):
        (tmp_path / name).write_text("line\n")
    assert "the TOPIC 'a.log' is a file" in forebay("produce", data, "a.log", "b.log", status=2)[1]
    assert not data.exists()
    for rest in ("a.log ./a.log b.log", "a.log", "a.log -", "t b.log"):
        forebay("produce", data, *rest.split(), stdin=b"line\n")
    with open_store(data) as store:
        assert (store.end_offset("a.log", 0), store.end_offset("t", 0)) == (4, 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_slow_pipes_lines_are_sent_as_they_come_until_a_signal(data, stop):
    with started("produce", data, "t") as process, open_store(data) as store:
        records = store.read("t", 0, follow=True)
        for line in (b"a", b"b"):
            process.stdin.write(line + b"\n")
            process.stdin.flush()
            assert next(records).value == line
        process.send_signal(stop)
        assert (process.wait(60), process.stderr.read()) == (
            128 + stop,
            b"forebay: stopped; sent 2 records\n",
        )


def test_an_endless_input_stops_when_records_fail(data):
    flags = "-X", "journal=false", "-X", "delivery.timeout.ms=100"
    with started("produce", data, "t", *flags, bufsize=0) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(BrokenPipeError):
            while True:
                process.stdin.write(b"a line\n" * 10_000)
        assert process.wait(60) == 1
        errors = process.stderr.read().decode()
    sent = re.fullmatch("(?s).*not delivered.*; sent ([0-9,]+) records?\n", errors)[1]
    assert sent == f"{len(stored(data)):,}"


def test_a_terminal_gets_a_progress_bar(tmp_path, data):
    (tmp_path / "in").write_bytes(b"a line\n" * 1000)
    assert "/7.00k" in on_a_terminal("stderr", "produce", data, "t", tmp_path / "in")


def test_json_spread_over_lines_is_stored_with_a_warning(data):
    _, errors = forebay("produce", data, "t", stdin=b'[\n  {"id": 1}\n]\n')
    assert errors.startswith("forebay: <stdin> looks like JSON spread over lines")
    assert len(stored(data)) == 3


def test_quotes_and_comments_in_a_config_are_warned_of_in_printable_lines(tmp_path, data):
    config = tmp_path / "\x1b[2J"
    config.write_text('sasl.password="hunter2"\nclient.id=shop # ours\n')
    _, errors = forebay("produce", data, "t", "--config", config)
    start = rf"forebay: {tmp_path}/\x1b[2J"
    assert errors.splitlines() == [
        f"{start}:1: as in Java, the quotes are part of the value of sasl.password",
        f"{start}:2: as in Java, what looks like a comment is part of client.id",
    ]


def test_reading_from_a_terminal_is_announced(data):
    keyboard, terminal = pty.openpty()
    with (
        open(keyboard, "wb", 0) as keys,
        started("produce", data, "t", stdin=terminal) as process,
    ):
        os.close(terminal)
        assert b"goes to the topic 't'; Ctrl-D ends" in process.stderr.readline()
        keys.write(b"typed\n\x04")
        assert process.wait(60) == 0
    assert [record.value for record in stored(data)] == [b"typed"]


@pytest.mark.parametrize(
    ("line", "field", "key"),
    [
        (rb' {"id": "\u00e9"} ', "id", "é".encode()),
        (b'{"id": "caf\xe9"}', "id", b"caf\xe9"),
        (b'{"id": 12345678901234567890123}', "id", b"12345678901234567890123"),
        (b'{"id": 1.10}', "id", b"1.10"),
        (b'{"id": true}', "id", b"true"),
        (b'{"id": ""}', "id", b""),
        (b'{"id": null}', "id", None),
        (b'{"user": {"id": 7}}', "user.id", b"7"),
        (b'{"user": {"id": 7}, "user.id": 8}', "user.id", b"8"),
    ],
)
def test_the_key_is_the_field_as_it_was_written(line, field, key):
    assert key_from_json(line, field) == key


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"id": 1', "not JSON .* at column 9"),
        (b'{"id": 1},', "not JSON"),
        (b'[{"id": 1}]', "not a JSON object"),
        (b'{"ID": 1, "n": 2}', "no field 'id' .*found 'ID', 'n'"),
        ("{\u201cid\u201d: 1}".encode(), "column 2, which has '\u201c'"),
        (b"{", "ends inside an object.*jq -c . joins"),
        (b'{"id": [1]}', "is an array"),
        (rb'{"id": "\ud83d"}', "half a surrogate pair"),
        (b"[", "unpacks an array"),
        pytest.param(b"[" * 1_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_line_without_a_usable_key_is_refused_by_cause(line, complaint):
    with pytest.raises(InvalidValueError, match=complaint):
        key_from_json(line, "id")
