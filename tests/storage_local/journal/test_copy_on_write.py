"""Where any write may need free space, the journal is written and not mapped."""

import errno
import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from crc32c import crc32c

from sdk import Producer, TargetError
from storage_local import open_store
from storage_local.journal import file as journal_file
from storage_local.journal import writer
from storage_local.journal.writer import Journal
from storage_local.records import builder
from storage_local.records.builder import encode_headers
from storage_local.records.decoder import decode_batch
from tests.support.programs import run, stored
from tests.support.twins import python_twin

MOUNTS = ("unshare", "--mount", "--propagation", "private")


@pytest.fixture
def disk(monkeypatch):
    """Any file system, taken for one that copies on write. Set `full` to refuse the writes."""
    real = writer.write_cached

    def write(*arguments):
        if write.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(*arguments)

    write.full = False
    monkeypatch.setattr(journal_file, "overwrites_in_place", lambda _: False)
    monkeypatch.setattr(journal_file, "write_cached", write)
    monkeypatch.setattr(writer, "write_cached", write)
    return write


def test_a_refused_record_is_a_typed_error_and_leaves_no_trace(path, disk):
    with Producer(path, linger_ms=60_000, num_partitions=1) as producer:
        producer.send("t", b"0")
        producer.flush()
        for value in (b"1", b"2"):  # in a new batch, and in an open one
            disk.full = True
            with pytest.raises(TargetError, match=r"journal cannot take .* No space"):
                producer.send("t", b"refused")
            disk.full = False
            producer.send("t", value)
        killed = shutil.copytree(path, path.with_name("killed"))
    with open_store(killed) as store:
        assert store.finish_journals() == 2
    assert stored(killed) == stored(path) == [b"0", b"1", b"2"]
    assert os.listdir(path / "journal") == []


def test_a_failed_record_is_not_replayed_though_its_slot_cannot_be_freed(tmp_path, disk):
    journal = Journal(str(tmp_path), 1 << 20, 0)
    slots = {value: journal.reserve(200, "t", 0, 0) for value in (b"failed", b"kept")}
    for value, slot in slots.items():
        slot.builder.append(0, None, value, encode_headers([]))
    disk.full = True
    slots[b"failed"].disown()
    journal.close()
    with open_store(tmp_path) as store:
        store.finish_journals()
    assert stored(tmp_path) == [b"kept"]
    assert os.listdir(tmp_path / "journal") == []


ON_BTRFS = """
    from subprocess import check_call
    from storage_local import open_store

    top, layout, snapshot = sys.argv[1:]
    check_call(["mount", "-o", "loop", f"{top}/image", f"{top}/disk"])
    path = f"{top}/disk/store"
    with open_store(path, layout=layout), Producer(path) as producer:
        producer.send("spare", b"x")

    def fill_the_disk():
        if snapshot:
            check_call(["btrfs", "-q", "subvolume", "snapshot", f"{top}/disk", f"{top}/disk/old"])
        fd = os.open(f"{top}/disk/filler", os.O_WRONLY | os.O_CREAT)
        for size in (1 << 20, 4096, 4096):
            check_call(["sync", "-f", path])  # a page that has been written out is copied next time
            try:
                while True:
                    os.write(fd, bytes(size))
            except OSError:
                pass
        os.close(fd)

    accepted, report = os.pipe()
    if not os.fork():
        producer = Producer(path, linger_ms=60_000)
        producer.send("t", b"0")
        producer.flush()
        producer.send("t", b"1")
        fill_the_disk()
        try:
            for count in range(2, 100_000):
                producer.send("t", b"%d" % count + b" " * 1000)
        except TargetError as error:
            print(error, flush=True)
        os.write(report, b"%d" % count)
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitstatus_to_exitcode(status := os.wait()[1]) == -signal.SIGKILL, status
    with open_store(path) as store:
        assert store.sync("spare", 0) == 1  # it takes the lock, as retention and forwarding do
        os.remove(f"{top}/disk/filler")
        check_call(["sync", "-f", path])
        store.finish_journals()
        assert [int(r.value) for r in store.read("t", 0)] == list(range(int(os.read(accepted, 9))))
"""


@pytest.mark.parametrize(("layout", "snapshot"), [("partitioned", ""), ("commitlog", "yes")])
def test_a_full_btrfs_is_an_error_and_accepted_records_survive_a_kill(tmp_path, layout, snapshot):
    if not (shutil.which("mkfs.btrfs") and shutil.which("unshare")):
        pytest.skip("needs btrfs-progs and unshare")
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    with image.open("wb") as file:
        file.truncate(200 << 20)
    try:
        subprocess.run(["mkfs.btrfs", "-q", image], check=True, capture_output=True)
        probe = [*MOUNTS, "mount", "-o", "loop", image, disk]
        if subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("needs the right to mount Btrfs")
        done = run(ON_BTRFS, tmp_path, layout, snapshot, under=MOUNTS)
    finally:
        image.unlink()
    assert done.returncode == 0, done.stderr
    assert "No space left on device" in done.stdout


@pytest.mark.parametrize("interpreted", [False, True])
def test_a_record_counts_only_once_it_has_been_copied(interpreted):
    twin, copied = python_twin(builder) if interpreted else builder, []

    def copy(start, end):
        copied.append((start, end))
        if len(copied) == 2:
            raise TargetError("full")

    progress = memoryview(bytearray(8))
    batch = twin.BatchBuilder(memoryview(bytearray(200)), 0, progress, 0, copy)
    for value in (b"a", b"refused", b"b"):
        with suppress(TargetError):
            batch.append(0, None, value, encode_headers([]))
    assert [record.value for record in decode_batch(batch.seal(-1, -1, -1))] == [b"a", b"b"]
    assert copied == [(61, 69), (69, 83), (69, 77)]
    assert progress[4:] == crc32c(batch.buffer[61:77]).to_bytes(4, "little")
