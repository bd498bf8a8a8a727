"""A log that the follower has never seen with text is rotated to a name of an unknown form."""

import os
import shutil

import pytest

from sdk.cli.follow.names import regular_status
from tests.support.following import append, compress, following, numbered, rotate, run_once, values


def rotate_unseen(log, data):
    """Let a follower see the log empty. Then write five lines, and rename it. Return its path."""
    log.touch()
    run_once(data, log)
    append(log, numbered(0, 5))
    return log.rename(log.with_name("app_1.log"))


def disguise(monkeypatch, path, **fields):
    """Have the follower's listings show other numbers for a file."""

    def status_of(name):
        status = regular_status(name)
        if name != str(path) or status is None:
            return status
        real = {each: getattr(status, each) for each in dir(status) if each.startswith("st_")}
        return type("Status", (), real | fields)

    monkeypatch.setattr("sdk.cli.follow.names.regular_status", status_of)


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("form", ["app_{}.log", "app-{}.log", "app ({}).log", "app.log.v{}.bak"])
@pytest.mark.parametrize("is_down", [False, True])
def test_it_is_found_again_by_its_inode(log, data, capsys, form, is_down):
    def write_and_rotate():
        for number in (1, 2):
            append(log, numbered(5 * number - 5, 5 * number))
            os.utime(log, ns=(0, log.stat().st_mtime_ns + number))
            log.rename(log.with_name(form.format(number)))
        append(log, numbered(10, 15))

    append(old := log.with_name(form.format(0)), [b"from before the first run"])
    os.utime(old, (1, 1))
    log.touch()
    with following(data, log) as catch_up:
        if not is_down:
            write_and_rotate()
            catch_up()
    if is_down:
        write_and_rotate()
    run_once(data, log)
    assert values(data) == numbered(0, 15)
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("birth_times")
def test_it_is_found_by_a_job_with_other_files_though_no_new_log_has_begun(log, data):
    rotate_unseen(log, data)
    run_once(data, log, log.with_name("other.log"))
    assert values(data) == numbered(0, 5)


@pytest.mark.usefixtures("birth_times")
def test_it_is_found_on_a_volume_that_is_mounted_late(log, data):
    rotate_unseen(log, data)
    append(log, numbered(5, 10))
    volume = log.parent.rename(log.parent.with_name("volume"))
    with following(data, log) as catch_up:
        volume.rename(log.parent)
        catch_up()
    assert values(data) == numbered(0, 10)


@pytest.mark.parametrize("how", ["copied", "compressed", "never seen", "no number"])
def test_a_file_that_may_be_another_log_is_named_and_not_sent(log, data, capsys, how):
    rotated = log.with_name("app_old.log" if how == "no number" else "app_1.log")
    if how != "never seen":
        log.touch()
    run_once(data, log)
    append(log, numbered(0, 5))
    (shutil.copyfile if how == "copied" else os.rename)(log, rotated)
    log.write_bytes(b"next\n")
    if how == "compressed":
        compress(rotated)
    run_once(data, log)
    assert values(data) == [b"next"]
    assert f"lines may be lost: it may have been rotated to {rotated}" in capsys.readouterr().err
    run_once(data, log)
    assert capsys.readouterr().err == ""


def test_it_says_when_the_log_was_moved_out_of_sight(log, data, tmp_path, capsys):
    log.touch()
    run_once(data, log)
    append(log, numbered(0, 5))
    log.rename(tmp_path / "elsewhere")
    append(log, [b"next"])
    run_once(data, log)
    assert values(data) == [b"next"]
    assert "any lines written from its start are lost" in capsys.readouterr().err


def test_other_logs_beside_it_are_no_cause_for_a_warning(log, data, capsys):
    log.touch()
    run_once(data, log)
    for name in ("app_error.log", "app2.log", "apple_1.log", "app_1.txt", "app.log"):
        append(log.with_name(name), [name.encode()])
    run_once(data, log)
    assert values(data) == [b"app.log"]
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("name", ["app-2.log", "other.log"])
def test_another_log_that_gets_its_inode_is_not_taken_for_it(log, data, capsys, monkeypatch, name):
    log.touch()
    run_once(data, log)
    before, other = log.stat(), log.with_name(name)
    while not other.exists() or other.stat().st_ctime_ns <= before.st_ctime_ns:
        other.unlink(missing_ok=True)  # until it is born in a later tick
        other.touch()
    append(other, [b"of another log"])
    rotate(log, compresses=True)
    append(log, [b"next"])
    disguise(monkeypatch, other, st_ino=before.st_ino)
    run_once(data, log)
    assert values(data) == [b"next"]
    assert capsys.readouterr().err == ""


def test_without_birth_times_it_is_named_and_not_sent(log, data, capsys, monkeypatch):
    monkeypatch.setattr("sdk.cli.follow.names.birth_ns", lambda path, status: 0)
    rotated = rotate_unseen(log, data)
    run_once(data, log)
    assert values(data) == []
    assert f"it may have been rotated to {rotated}" in capsys.readouterr().err


def test_a_new_device_number_is_no_cause_for_a_warning(log, data, capsys, monkeypatch):
    log.touch()
    disguise(monkeypatch, log, st_dev=log.stat().st_dev + 1)
    run_once(data, log)
    monkeypatch.undo()
    append(log, [b"first"])
    run_once(data, log)
    assert values(data) == [b"first"]
    assert capsys.readouterr().err == ""


def test_a_longer_name_is_not_a_rotated_form_of_one_without_an_extension(log, data, capsys):
    log = log.with_name("worker1")
    log.touch()
    run_once(data, log)
    for name in ("worker10", "worker1"):
        append(log.with_name(name), [name.encode()])
    run_once(data, log)
    assert values(data) == [b"worker1"]
    assert capsys.readouterr().err == ""
