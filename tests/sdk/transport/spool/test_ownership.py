"""A spool has a directory of its own and belongs to one cluster. Its refusals are raised once."""

import os
import stat

import pytest

from sdk import Producer
from sdk.errors import TargetError, UndeliveredError
from storage_local import open_store
from tests.support.command import forebay
from tests.support.kafka_fake import QUICK, FakeKafka


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def leave_a_record(fake, spool):
    fake.down()
    with Producer(fake.target, spool=spool, **QUICK) as producer:
        producer.send("t", b"waiting")


def test_another_cluster_is_refused_by_name_and_another_address_is_not(fake, tmp_path):
    with FakeKafka() as other, Producer(fake.target, spool=tmp_path) as first:
        first.send("t", b"0")
        first.wait_forwarded(60)
        with pytest.raises(TargetError, match=f"belongs to the cluster {fake.id}.*{other.id}"):
            Producer(other.target, spool=tmp_path)
        other.down()
        with pytest.raises(TargetError, match=r"may be another .*Connection refused"):
            Producer(other.target, spool=tmp_path)
        with Producer(fake.target.replace("127.0.0.1", "localhost"), spool=tmp_path) as second:
            second.send("t", b"1")
    assert fake.values("t") == [b"0", b"1"]


def test_records_for_a_cluster_that_never_answered_move_only_when_told_to(fake, tmp_path):
    leave_a_record(fake, tmp_path)
    with FakeKafka() as other:
        assert "--rebind" in forebay("forward", tmp_path, other.target, status=1)[1]
        assert not other.produced
        forebay("forward", tmp_path, other.target, "--rebind")
        assert other.values("t") == [b"waiting"]


def test_a_wrong_address_can_be_put_right_while_nothing_has_been_sent(fake, tmp_path):
    with FakeKafka() as mistaken:
        mistaken.down()
        Producer(mistaken.target, spool=tmp_path).close()
    with Producer(fake.target, spool=tmp_path) as producer:
        producer.send("t", b"v")
    assert fake.values("t") == [b"v"]


def test_a_spool_follows_a_new_cluster_at_its_address(any_fake, tmp_path):
    with Producer(any_fake.target, spool=tmp_path, **QUICK) as producer:
        for value in (b"old", b"new"):
            any_fake.wipe()
            producer.send("t", value)
            producer.wait_forwarded(60)
            assert any_fake.values("t") == [value]


def test_records_sent_to_another_address_do_not_follow_a_new_cluster(fake, tmp_path):
    alias = fake.target.replace("127.0.0.1", "localhost")
    with Producer(fake.target, spool=tmp_path, **QUICK) as first:
        first.send("t", b"0")
        first.wait_forwarded(60)
        with Producer(alias, spool=tmp_path, **QUICK) as second:
            fake.down()
            second.send("t", b"for localhost")
    fake.wipe()
    assert "is now the cluster" in forebay("forward", tmp_path, fake.target, status=1)[1]
    assert fake.values("t") == []


def test_a_store_does_not_become_a_spool(fake, tmp_path):
    with Producer(tmp_path) as producer:
        producer.send("mine", b"v")
    before = files(tmp_path)
    with pytest.raises(TargetError, match=r"'mine'.*a directory of its own"):
        Producer(fake.target, spool=tmp_path)
    assert files(tmp_path) == before and not fake.produced


def test_a_spool_does_not_become_a_store(fake, tmp_path):
    Producer(fake.target, spool=tmp_path).close()
    with pytest.raises(TargetError, match="is a spool"):
        Producer(tmp_path)


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, 0o700), (0o755, 0o700), (0o775, 0o770), (0o777, 0o700), (0o2777, 0o2770)],
)
def test_a_new_spool_is_closed_to_other_users(fake, tmp_path, before, after):
    spool = tmp_path / "spool"
    if before:
        spool.mkdir()
        spool.chmod(before)
    Producer(fake.target, spool=spool).close()
    assert stat.S_IMODE(os.stat(spool).st_mode) == after


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(directory):
    return {path.name: path.stat().st_mode & 0o777 for path in directory.iterdir()}


@pytest.mark.usefixtures("open_umask")
@pytest.mark.parametrize(
    ("mode", "allowed"), [(0o755, 0o700), (0o1777, 0o700), (0o775, 0o770), (0o2777, 0o770)]
)
def test_beside_other_files_only_the_spools_own_are_closed(fake, tmp_path, mode, allowed):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "notes").touch()
    tmp_path.chmod(mode)
    theirs = modes(tmp_path)
    leave_a_record(fake, tmp_path)
    with open_store(tmp_path) as store:  # as `forebay topics` does, which knows of no spool
        store.ensure_topic("later", 1)
    found = modes(tmp_path)
    assert {name: found.pop(name) for name in theirs} == theirs
    assert stat.S_IMODE(tmp_path.stat().st_mode) == mode
    assert {"t-0", "later-0", "journal", "forebay.lock"} <= found.keys()
    assert set(found.values()) == {allowed, allowed & 0o666}


@pytest.mark.usefixtures("open_umask")
def test_a_spool_is_private_in_an_empty_directory_of_another_user(fake, tmp_path, monkeypatch):
    def chmod(path, mode, real=os.chmod):
        if os.path.samefile(path, tmp_path):
            raise PermissionError
        real(path, mode)

    tmp_path.chmod(0o777)
    monkeypatch.setattr(os, "chmod", chmod)
    leave_a_record(fake, tmp_path)
    assert set(modes(tmp_path).values()) == {0o700, 0o600}


@pytest.mark.usefixtures("open_umask")
def test_a_store_without_topics_becomes_a_private_spool(fake, tmp_path):
    tmp_path.chmod(0o755)
    with open_store(tmp_path) as store:
        store.ensure_topic("gone", 1)
        store.delete_topic("gone")
    leave_a_record(fake, tmp_path)
    assert set(modes(tmp_path).values()) == {0o700, 0o600}


@pytest.mark.usefixtures("open_umask")
@pytest.mark.parametrize("name", ["spool", "journal"])
def test_a_spool_neither_uses_nor_closes_an_open_directory_of_the_users(fake, tmp_path, name):
    tmp_path.chmod(0o755)
    (tmp_path / name).mkdir(0o755)
    with pytest.raises(TargetError, match=f"{name}, which other users can open"):
        Producer(fake.target, spool=tmp_path)
    assert modes(tmp_path) == {name: 0o755}


def test_close_raises_a_refusal_once_even_if_it_came_before_a_restart(fake, tmp_path):
    fake.compacted.add("t")
    producer = Producer(fake.target, spool=tmp_path)
    producer.send("t", b"keyless")
    with pytest.raises(UndeliveredError, match="1 record was"):
        producer.close()
    leave_a_record(fake, tmp_path)
    fake.up()
    with pytest.raises(UndeliveredError, match="1 record was"):
        Producer(fake.target, spool=tmp_path).close()
    Producer(fake.target, spool=tmp_path).close()


def test_produce_tells_forwarded_from_refused_and_waiting(fake, tmp_path):
    (lines := tmp_path / "lines").write_text("a\nb\n")
    command = "produce", fake.target, "t", lines, "-X", f"spool={tmp_path / 'spool'}"
    assert b"2 forwarded, 0 refused, 0 waiting" in forebay(*command)[0]
    fake.compacted.add("t")
    assert b"0 forwarded, 2 refused, 0 waiting" in forebay(*command, status=1)[0]
    fake.down()
    assert b"0 forwarded, 0 refused, 2 waiting" in forebay(*command)[0]
