"""The journal's file: its size, a full disk, and what power loss may leave in it."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from sdk import BufferFullError, Producer
from storage_local import open_store
from storage_local.io.overwriting import overwrites_in_place
from storage_local.journal import labels
from storage_local.journal.format import BATCH_AT, find_entries, id_in
from storage_local.journal.writer import Journal
from storage_local.records.builder import encode_headers
from tests.support.programs import eventually, run, stored
from tests.support.twins import needs_compiled, python_twin

PAGE = 4096
MOUNTS = ("unshare", "--mount", "--propagation", "private")


def journal_size(path):
    return sum(file.stat().st_size for file in path.glob("journal/*"))


def test_it_grows_with_use_up_to_buffer_memory_and_a_clean_close_removes_it(tmp_path):
    chance = random.Random(0)
    values = [bytes(chance.choice([10, 500, chance.randrange(150_000)])) for _ in range(300)]
    with Producer(tmp_path, buffer_memory=400_000) as producer:
        assert journal_size(tmp_path) == 0
        for _ in range(20):
            producer.send("t", b"x").result(30)
        assert 0 < journal_size(tmp_path) < 20_000
        for value in values:
            producer.send("t", value)
        assert 100_000 < journal_size(tmp_path) <= 400_000
    assert os.listdir(tmp_path / "journal") == []
    assert stored(tmp_path)[20:] == values


def test_room_that_small_batches_have_left_takes_a_large_record(tmp_path):
    with Producer(tmp_path, buffer_memory=1 << 20, when_full="raise", linger_ms=60_000) as producer:
        producer.send("t", bytes(20_000)).result(30)
        with open_store(tmp_path) as store, store.log.locked(), pytest.raises(BufferFullError):
            while True:
                producer.send("t", bytes(1000))
        producer.flush()
        producer.send("t", b"its open batch holds a slot")
        producer.send("other", bytes(200_000))


def test_slots_never_overlap_however_the_file_is_cut_and_joined(tmp_path):
    chance, journal, lent = random.Random(0), Journal(str(tmp_path), 100_000, 0), {}
    for number in range(3000):
        value = b"%04d" % number * chance.choice([1, 200, chance.randrange(4000)])
        if slot := journal.reserve(len(value) + 100, "t", 0, 0):
            assert slot.builder.append(0, None, value, encode_headers([]))
            lent[slot] = bytes(slot.builder.buffer[61 : slot.builder.size])
        else:
            assert len(lent) > 2
            for slot in chance.sample(list(lent), len(lent) // 2):
                journal.release(slot)
                del lent[slot]
            (file,) = tmp_path.glob("journal/*")
            found = find_entries(file.read_bytes(), id_in(file.name))
            assert sorted(entry.records for entry in found) == sorted(lent.values())
    journal.close()


@needs_compiled(labels)
@pytest.mark.parametrize("topic", ["t", "x" * 249], ids=len)
def test_the_twins_label_a_slot_alike(topic):
    seen = []
    for twin in (labels, python_twin(labels)):
        slot = memoryview(bytearray(b"\xaa" * 400))
        checksum = twin.label_slot(slot, 2**62 + 7, 2**40 + 1, 2**63 - 1, 99_999, 3, topic)
        labelled = bytes(slot)
        twin.free_slot(slot)
        seen.append((checksum, labelled, bytes(slot)))
    assert seen[0] == seen[1]


def test_a_half_written_or_damaged_record_never_appears(tmp_path):
    journal = Journal(str(tmp_path), 1 << 20, 0)
    builder = journal.reserve(200, "t", 0, 0).builder
    (file,) = tmp_path.glob("journal/*")

    def records(data):
        return [entry.records for entry in find_entries(bytes(data), id_in(file.name))]

    assert records(file.read_bytes()) == []
    builder.append(0, None, b"whole", encode_headers([]))
    builder.buffer[builder.size : builder.size + 4] = b"half"
    data, whole = file.read_bytes(), bytes(builder.buffer[61 : builder.size])
    journal.close()
    assert records(data) == [whole]
    meaningful = [*range(39), *range(BATCH_AT + 61, BATCH_AT + builder.size)]
    for position in meaningful:
        damaged = bytearray(data)
        damaged[position] ^= 1
        assert records(damaged) == []
        assert records(data[:position]) == []


def test_stale_and_partial_pages_never_become_records_or_duplicates(path):
    """After power loss, each journal page is as it was at some time, and the log is short."""
    chance = random.Random(1)
    sent, journals, logs = [], [], []
    with Producer(path, linger_ms=100_000, batch_size=6000) as producer:
        for moment in range(12):
            for _ in range(chance.randrange(1, 60)):
                sent.append(b"%05d" % len(sent) + chance.randbytes(chance.randrange(200)))
                producer.send("t", sent[-1])
            (file,) = path.glob("journal/*")
            journals.append(file.read_bytes())
            if moment % 3 == 0:
                producer.flush()
                logs.append(shutil.copytree(path, path.with_name(f"at{moment}")))
    recovered = 0
    for _ in range(40):
        copy = path.with_name("copy")
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(chance.choice(logs), copy)
        usual = chance.choice(journals)
        pages = (
            chance.choice([usual] * 3 + [chance.choice(journals), b""])[at : at + PAGE]
            for at in range(0, len(journals[-1]), PAGE)
        )
        mixed = b"".join(page.ljust(PAGE, b"\0") for page in pages)
        (copy / "journal" / file.name).write_bytes(mixed)
        with open_store(copy) as store:
            recovered += store.finish_journals()
        values = stored(copy)
        assert values == sorted(set(values) & set(sent))
    assert recovered


FILL_THE_DISK = """
        producer = Producer(path, batch_size=100_000, num_partitions=64, retry_backoff_max_ms=10)
        producer.send("t", b"first", partition=0).result()
        refuse()
        accepted = 0
        try:
            while True:
                producer.send("t", b"more", partition=accepted % 64)
                accepted += 1
        except TargetError as error:
            print(error)
        relent()
        producer.send("t", b"again", partition=63)
        producer.close()
        assert producer.metrics()["record-send-total"] == accepted + 2
"""


def test_a_file_size_limit_is_an_error_and_sending_resumes(tmp_path):
    limits = """
        from resource import *
        refuse = lambda: setrlimit(RLIMIT_FSIZE, (300_000, RLIM_INFINITY))
        relent = lambda: setrlimit(RLIMIT_FSIZE, (RLIM_INFINITY, RLIM_INFINITY))
    """
    done = run(limits + FILL_THE_DISK, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "File too large" in done.stdout


def test_a_full_disk_is_an_error_and_never_sigbus(tmp_path):
    probe = [*MOUNTS, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    mounts = """
        from subprocess import check_call
        check_call(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", path])
        refuse = lambda: check_call(["mount", "-o", "remount,size=1m", path])
        relent = lambda: check_call(["mount", "-o", "remount,size=16m", path])
    """
    done = run(mounts + FILL_THE_DISK, tmp_path, under=MOUNTS)
    assert done.returncode == 0, done.stderr
    assert "No space left on device" in done.stdout


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_a_closed_producer_keeps_none_of_it_mapped(tmp_path):
    with Producer(tmp_path, compression_type="lz4") as producer:
        for _ in range(100):
            producer.send("t", bytes(20_000))
    eventually(lambda: f"{tmp_path}/journal" not in Path("/proc/self/maps").read_text())


def test_an_abandoned_journal_closes_though_it_has_erased_a_slot(tmp_path):
    journal = Journal(str(tmp_path), 1 << 20, 0)
    journal.reserve(100, "t", 0, 0)
    journal.reserve(100, "t", 0, 0).disown()
    journal.abandon()
    journal.close()
    assert os.path.exists(journal.path)


def test_room_made_ahead_is_enough_and_none_is_made_after_closing(tmp_path):
    journal = Journal(str(tmp_path), 1 << 20, 0)
    for capacity in (100, 16_384, 100, 70_000, 16_384, 300_000):
        journal.make_room(capacity)
        size = os.path.getsize(journal.path)
        assert journal.has_room(capacity) and journal.reserve(capacity, "t", 0, 0)
        assert os.path.getsize(journal.path) == size or not overwrites_in_place(str(tmp_path))
    journal.close()

    unused = Journal(str(tmp_path), 1 << 20, 0)
    unused.close()
    unused.make_room(100)
    assert len(os.listdir(tmp_path / "journal")) == 1
