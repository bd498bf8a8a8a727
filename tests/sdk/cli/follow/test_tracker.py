"""Files are found again after every kind of rotation, and no line is sent twice."""

import gzip
import os
import random
import shutil
from contextlib import ExitStack

import pytest

from tests.support.following import append, compress, following, numbered, rotate, run_once, values

HEADER = [b"# the same long header in every file"] * 200


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("compresses", [False, True])
def test_rotations_while_it_runs_and_while_it_is_down(
    log, data, capsys, pattern, copies, compresses
):
    def write_and_rotate(first):
        append(log, numbered(first, first + 300))
        rotate(log, copies, compresses)

    append(log, numbered(0, 10))
    with following(data, f"{log}{pattern}") as catch_up:
        write_and_rotate(10)
        append(log, numbered(310, 320))
        catch_up()
        assert values(data) == numbered(0, 320)
    for first in (320, 620, 920):
        write_and_rotate(first)
    append(log, numbered(1220, 1230))
    run_once(data, f"{log}{pattern}")
    assert values(data) == numbered(0, 1230)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_rotations_and_restarts(log, data, age, capsys, seed):
    rng, written = random.Random(seed), []
    files = f"{log}{'*' * (seed % 2)}"
    log.touch()
    age(10)
    with ExitStack() as stack:
        catch_up = stack.enter_context(following(data, files))
        for _ in range(80):
            match rng.randrange(8):
                case 0 | 1 | 2:
                    lines = numbered(len(written), len(written) + rng.choice([1, 3, 400]))
                    lines = lines if log.stat().st_size or seed < 2 else HEADER + lines
                    append(log, lines)
                    written += lines
                case 3 | 4:
                    rotate(log, rng.random() < 0.5, rng.random() < 0.5, keep=99)
                case 5 | 6 if catch_up:
                    catch_up()
                case 5 | 6:
                    catch_up = stack.enter_context(following(data, files))
                case 7:
                    catch_up = stack.close()
    run_once(data, files)
    assert values(data) == written
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["app.log-20260131", "app.1.log", "app-2026-01-31.log", "app.bak"])
@pytest.mark.parametrize("compresses", [False, True])
def test_other_rotated_names(log, data, name, compresses):
    append(log, numbered(0, 5))
    run_once(data, log)
    append(log, numbered(5, 9))
    log.rename(log.with_name(name))
    if compresses:
        compress(log.with_name(name))
    append(log, numbered(9, 12))
    run_once(data, log)
    run_once(data, log)
    assert values(data) == numbered(0, 12)


@pytest.mark.parametrize("name", ["10.0.0.1.log", "app-2026-01-31.log"])
@pytest.mark.parametrize(("copies", "compresses"), [(True, False), (False, True)])
def test_a_log_whose_own_name_looks_rotated(log, data, capsys, name, copies, compresses):
    log, pattern = log.with_name(name), log.with_name("*.log")
    append(log, numbered(0, 5))
    with following(data, pattern) as catch_up:
        append(log, numbered(5, 10))
        if copies:  # the follower looks between the copy and the truncation
            shutil.copyfile(log, f"{log}.1")
            catch_up()
            log.write_bytes(b"")
        else:
            rotate(log, copies, compresses)
        append(log, numbered(10, 15))
        catch_up()
    rotate(log, copies, compresses)
    append(log, numbered(15, 20))
    run_once(data, pattern)
    assert values(data) == numbered(0, 20)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("has_mount_point", [False, True])
@pytest.mark.parametrize("has_other_log", [False, True])
def test_a_start_before_the_volume_is_mounted(log, data, capsys, has_mount_point, has_other_log):
    volume, other = log.parent, log.parent.with_name("other.log")
    if has_other_log:
        other.touch()
    append(log, numbered(0, 5))
    run_once(data, log, other)
    append(log, numbered(5, 10))
    away = volume.rename(volume.with_name("away"))
    if has_mount_point:
        volume.mkdir()
    run_once(data, log, other)
    assert "unless the files come back" in capsys.readouterr().err
    with following(data, log, other) as catch_up:
        away.rename(volume)
        catch_up()
    assert values(data) == numbered(0, 10)


def test_olddir(log, data):
    append(log, numbered(0, 5))
    (old := log.parent / "old").mkdir()
    run_once(data, log, olddir="old")
    for number, first in (2, 5), (1, 10):
        append(log, numbered(first, first + 5))
        compress(log.rename(old / f"app.log.{number}"))
    append(log, numbered(15, 20))
    run_once(data, log, olddir="old")
    assert values(data) == numbered(0, 20)


def test_the_first_run_sends_old_rotated_files_only_if_they_are_named(log, tmp_path):
    for first in (0, 5):
        append(log, numbered(first, first + 5))
        rotate(log, compresses=not first)
    append(log, numbered(10, 15))
    append(log.with_name("app-worker.log"), [b"another program's"])
    run_once(tmp_path / "all", f"{log}*")
    assert values(tmp_path / "all") == numbered(0, 15)
    run_once(tmp_path / "live", log)
    compress(log.with_name("app.log.1"))
    rotate(log)
    run_once(tmp_path / "live", log)
    assert values(tmp_path / "live") == numbered(10, 15)


def test_a_rotation_while_the_first_run_starts_loses_nothing(log, data, capsys):
    for first in (0, 5):
        append(log, numbered(first, first + 5))
        rotate(log)
    os.utime(f"{log}.2", (1, 1))
    run_once(data, log, started_ns=10**10)
    assert values(data) == numbered(5, 10)
    assert "not sending 1 rotated file from before this first run" in capsys.readouterr().err


def test_a_copy_is_not_sent_while_it_is_made_or_compressed(log, data, age):
    append(log, numbered(0, 1000))
    copy, packed = log.with_name("app.log.1"), log.with_name("app.log.1.gz")
    with following(data, f"{log}*") as catch_up:
        append(log, numbered(1000, 1010))
        text = log.read_bytes()
        for path, whole in (copy, text), (packed, gzip.compress(text)):
            for size in (0, 1, 15, 100, len(whole) // 2, len(whole)):
                path.write_bytes(whole[:size])
                catch_up()
            log.write_bytes(b"")
        copy.unlink()
        catch_up()
        copy.write_bytes(text)  # somebody unpacks it
        catch_up()
        packed.unlink()
        append(log, numbered(1010, 1020))
        age(10)
        catch_up()
    assert values(data) == numbered(0, 1020)


@pytest.mark.parametrize("copied", [2, 1000])
@pytest.mark.parametrize("compresses", [False, True])
def test_lines_that_were_read_between_the_copy_and_the_truncation(
    log, data, capsys, copied, compresses
):
    append(log, numbered(0, copied))
    with following(data, log) as catch_up:
        copy = shutil.copyfile(log, log.with_name("app.log.1"))
        append(log, numbered(copied, copied + 5))
        catch_up()
        log.write_bytes(b"")
        if compresses:
            compress(copy)
        append(log, numbered(copied + 5, copied + 9))
        catch_up()
    rotate(log)
    run_once(data, log)
    assert values(data) == numbered(0, copied + 9)
    assert capsys.readouterr().err == ""


def test_a_writer_that_keeps_its_offset_after_a_truncation(log, data):
    with open(log, "wb", 0) as writer, following(data, log) as catch_up:
        for first in (0, 500, 1000):
            writer.write(b"\n".join(numbered(first, first + 400)) + b"\n")
            catch_up()
            writer.write(b"\n".join(numbered(first + 400, first + 500)) + b"\n")
            rotate(log, copies=True)
        catch_up()
    assert values(data) == numbered(0, 1500)


@pytest.mark.parametrize("compresses", [False, True])
def test_files_with_the_same_lines_are_each_sent(log, data, age, compresses):
    age(10)
    append(log, [b"started"])
    run_once(data, log)
    for _ in range(3):
        rotate(log, compresses=compresses)
        append(log, [b"started"])
    run_once(data, log)
    assert values(data) == [b"started"] * 4


def test_a_deleted_file_that_is_still_open_claims_no_later_archive(log, data, age):
    age(10)
    append(log, [b"started"])
    with following(data, log) as catch_up:
        for _ in range(3):
            rotate(log, compresses=True)
            catch_up()
            append(log, [b"started"])
        catch_up()
    assert values(data) == [b"started"] * 4


def test_a_reused_inode_is_read_from_its_start(log, data, capsys):
    append(log, HEADER + numbered(0, 5))
    run_once(data, log)
    log.write_bytes(b"")
    append(log, HEADER + numbered(5, 50))
    run_once(data, log)
    assert values(data) == HEADER + numbered(0, 5) + HEADER + numbered(5, 50)
    assert "any lines written after line 205 are lost" in capsys.readouterr().err


def test_a_file_that_is_replaced_by_a_longer_one_goes_on(log, data):
    append(log, numbered(0, 5))
    with following(data, log) as catch_up:
        append(log.with_name("draft"), numbered(0, 9))
        log.with_name("draft").rename(log)
        catch_up()
    assert values(data) == numbered(0, 9)


@pytest.mark.parametrize("fate", ["renamed", "compressed", "deleted", "moved away"])
def test_late_lines_in_the_old_file(log, data, age, capsys, fate):
    with open(log, "ab", 0) as writer, following(data, log) as catch_up:
        writer.write(b"one\n")
        catch_up()
        if fate in ("renamed", "compressed"):
            rotate(log, compresses=fate == "compressed")
        else:
            log.unlink() if fate == "deleted" else log.rename(data.with_name("elsewhere"))
        catch_up()
        writer.write(b"two\n")
        append(log, [b"three"])
        catch_up()
        age(100)
        catch_up()
    run_once(data, log)
    assert values(data) == [b"one", b"two", b"three"]
    assert "lost" not in capsys.readouterr().err


def test_a_half_written_line_waits_for_its_end(log, data, age):
    log.write_bytes(b"one\ntw")
    age(100)
    run_once(data, log)
    with following(data, log) as catch_up:
        age(0)
        append(log, [b"o\nthr"], b"")
        rotate(log)
        append(log, [b"five"])
        catch_up()
        assert values(data) == [b"one", b"two"]
        append(log.with_name("app.log.1"), [b"ee\nfour"], b"")
        catch_up()
        age(10)
        catch_up()
    assert values(data) == [b"one", b"two", b"three", b"four", b"five"]


@pytest.mark.parametrize("name", ["app.1.log", "app-2026-01-31.log"])
def test_a_half_written_line_waits_in_a_live_log_whose_name_looks_rotated(log, data, age, name):
    other, pattern = log.with_name(name), log.with_name("*.log")
    other.write_bytes(b"one\ntw")
    append(log, [b"first"])
    age(100)
    run_once(data, pattern)
    with following(data, pattern) as catch_up:
        age(0)
        append(log, [b"second"])
        catch_up()
        assert values(data) == [b"one", b"first", b"second"]
        age(100)
        append(other, [b"o\nthree"], b"")
        catch_up()
        assert values(data)[3:] == [b"two"]
        other.rename(log.with_name("app.2.log"))  # so it was a rotated file after all
        catch_up()
    assert values(data)[3:] == [b"two", b"three"]


@pytest.mark.parametrize("move", [os.rename, shutil.copyfile])
def test_a_last_line_is_sent_from_a_file_that_was_rotated_to_such_a_name(log, data, age, move):
    log.write_bytes(b"one\ntwo")
    age(100)
    run_once(data, log.with_name("*.log"))
    move(log, log.with_name("app.1.log"))
    log.write_bytes(b"three\n")
    run_once(data, log.with_name("*.log"))
    assert values(data) == [b"one", b"two", b"three"]


def test_files_and_directories_that_come_later(tmp_path, data, capsys):
    with following(data, tmp_path / "**" / "*.log", tmp_path / "new" / "x[1]") as catch_up:
        assert "no such file yet" in capsys.readouterr().err
        (tmp_path / "new" / "deep").mkdir(parents=True)
        append(tmp_path / "new" / "deep" / "a.log", [b"same"])
        append(tmp_path / "new" / "b.log", [b"same"])
        os.mkfifo(tmp_path / "new" / "pipe.log")
        catch_up()
        catch_up()  # the store's own segments match the pattern too
    assert values(data) == [b"same", b"same"]


def test_a_link_that_moves_on(log, data):
    first, second = data.with_name("monday"), data.with_name("tuesday")
    append(first, [b"one"])
    log.symlink_to(first)
    with following(data, log) as catch_up:
        append(second, [b"three"])
        append(first, [b"two"])
        log.unlink()
        log.symlink_to(second)
        catch_up()
    run_once(data, log)
    assert values(data) == [b"one", b"two", b"three"]


@pytest.mark.parametrize("was_empty", [False, True])
def test_it_says_when_rotations_have_deleted_unread_lines(log, data, capsys, was_empty):
    append(log, numbered(0, 5))
    with following(data, log) as catch_up:
        if was_empty:
            rotate(log)
            catch_up()
    for first in (5, 10, 15):
        append(log, numbered(first, first + 5))
        rotate(log, keep=2)
    run_once(data, log)
    assert values(data) == numbered(0, 5) + numbered(10, 20)
    assert "lost" in capsys.readouterr().err
    run_once(data, log)
    assert capsys.readouterr().err == ""


def test_it_says_when_a_rotated_file_is_cut_short(log, data, age, capsys):
    log.touch()
    run_once(data, log)
    packed = gzip.compress(b"\n".join(numbered(0, 5000)) + b"\n")
    log.with_name("app.log.1.gz").write_bytes(packed[: len(packed) // 2])
    append(log, [b"next"])
    run_once(data, log)
    assert b"next" not in values(data)
    age(10)
    run_once(data, log)
    *sent, last = values(data)
    assert (sent, last) == (numbered(0, len(sent)), b"next")
    assert f"after line {len(sent):,}: the gzip data is cut short" in capsys.readouterr().err


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("form", ["app_{}.log", "app.log.v{}.bak"])
@pytest.mark.parametrize("move", [os.rename, shutil.copyfile])
@pytest.mark.parametrize("compresses", [False, True])
def test_a_form_of_name_is_learned_from_the_first_rotation(
    log, data, capsys, form, move, compresses
):
    def write_and_rotate(number):
        append(log, numbered(5 * number, 5 * number + 5))
        move(log, rotated := log.with_name(form.format(number)))
        log.write_bytes(b"")
        os.utime(rotated, ns=(0, log.stat().st_mtime_ns + number))
        if compresses:
            compress(rotated)

    append(old := log.with_name(form.format(0)), [b"from before the first run"])
    os.utime(old, (1, 1))
    append(log, numbered(0, 5))
    run_once(data, log)
    for numbers in (1, 2, 3), (4, 5):  # the second time, the follower last saw an empty log
        for number in numbers:
            write_and_rotate(number)
        run_once(data, log)
    with following(data, log) as catch_up:
        for number in (6, 7):
            write_and_rotate(number)
            catch_up()
    assert values(data) == numbered(0, 40)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize(
    "name", ["app.log-31-01-2026", "app.log-2026-35", "app.log.1.old", "app-01-31-2026-1.log"]
)
def test_a_name_that_is_known_without_learning(log, data, name, pattern):
    log.touch()
    run_once(data, f"{log.parent}/{pattern or log.name}")
    append(log.with_name(name), numbered(0, 5))
    append(log, numbered(5, 9))
    with following(data, f"{log.parent}/{pattern or log.name}") as catch_up:
        compress(log.with_name(name))
        catch_up()
    assert values(data) == numbered(0, 9)


@pytest.mark.parametrize("sees_the_rename", [False, True])
def test_renamecopy(log, data, capsys, sees_the_rename):
    (old := log.parent / "old").mkdir()
    append(log, numbered(0, 1000))
    with following(data, log, olddir="old") as catch_up:
        text = log.rename(f"{log}.tmp").read_bytes()
        if sees_the_rename:
            catch_up()
        for size in (len(text) // 2, len(text)):
            (old / "app.log.1").write_bytes(text[:size])
            catch_up()
        os.remove(f"{log}.tmp")
        append(log, numbered(1000, 1005))
        catch_up()
    assert values(data) == numbered(0, 1005)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("count", [5, 1000])
def test_a_file_that_is_being_shredded_is_not_sent(log, data, capsys, count):
    append(log, numbered(0, count))
    with following(data, log) as catch_up:
        text = (rotated := log.rename(f"{log}.1")).read_bytes()
        log.with_name("app.log.1.gz").write_bytes(gzip.compress(text))
        for noise in (random.Random(1).randbytes(len(text)), b"\x92\x49\x24" * len(text)):
            rotated.write_bytes(noise)
            catch_up()
        rotated.unlink()
        append(log, numbered(count, count + 5))
        catch_up()
    assert values(data) == numbered(0, count + 5)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("compresses", [False, True])
def test_a_backup_of_the_log_is_never_sent(log, data, capsys, copies, compresses):
    append(log, numbered(0, 5))
    with following(data, log) as catch_up:
        os.utime(shutil.copyfile(log, f"{log}.old"), (1, 1))
        append(log, numbered(5, 10))
        catch_up()
    for first in (10, 15, 20):  # the file that was copied is deleted in the end
        rotate(log, copies, compresses, keep=2)
        append(log, numbered(first, first + 5))
        run_once(data, log)
    assert values(data) == numbered(0, 25)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("copies", [False, True])
def test_a_backup_is_not_sent_if_the_log_grew_and_was_rotated_while_it_was_down(log, data, copies):
    append(log, numbered(0, 5))
    os.utime(log, (1, 1))
    run_once(data, log)
    os.utime(shutil.copyfile(log, f"{log}.old"), (2, 2))
    append(log, numbered(5, 10))
    rotate(log, copies)
    append(log, numbered(10, 15))
    run_once(data, log)
    assert values(data) == numbered(0, 15)


def test_a_backup_that_was_seen_beside_the_log_is_not_sent_though_the_log_never_grew(log, data):
    append(log, numbered(0, 5))
    with following(data, log) as catch_up:
        shutil.copyfile(log, f"{log}.old")
        catch_up()
        rotate(log)
        append(log, numbered(5, 10))
        catch_up()
    run_once(data, log)
    assert values(data) == numbered(0, 10)


def test_a_later_file_with_the_same_lines_is_sent_though_the_earlier_one_was_touched(log, data):
    append(log, numbered(0, 5))
    os.utime(log, (1, 1))
    run_once(data, log)
    rotate(log)
    append(log, numbered(0, 5))
    os.utime(log, (2, 2))
    rotate(log)
    os.utime(f"{log}.2", (3, 3))
    run_once(data, log)
    assert values(data) == numbered(0, 5) * 2


def test_two_copies_with_the_same_lines_are_both_sent_if_the_log_is_then_truncated(log, data):
    append(log, numbered(0, 5))
    with following(data, log) as catch_up:
        for day in (1, 2):  # between the two, the log was truncated and got the same lines again
            shutil.copyfile(log, f"{log}-2026010{day}")
            catch_up()
        log.write_bytes(b"")
        catch_up()
    assert values(data) == numbered(0, 5) * 2


@pytest.mark.parametrize("name", ["app.log", "web.1.log"])
@pytest.mark.parametrize("is_down", [False, True])
def test_it_says_that_an_edited_file_is_read_from_its_start(log, data, capsys, name, is_down):
    log, pattern = log.with_name(name), log.with_name("*.log")
    append(log, [b"one", b"two", b"three"])
    with ExitStack() as stack:
        catch_up = stack.enter_context(following(data, pattern))
        if is_down:
            stack.close()
        append(draft := log.with_name("draft"), [b"one", b"three"])
        os.utime(draft, (2**32, 2**32))
        draft.rename(log)
        run_once(data, pattern) if is_down else catch_up()
    assert values(data) == [b"one", b"two", b"three", b"one", b"three"]
    assert capsys.readouterr().err.count("the file is read from its start") == 1
