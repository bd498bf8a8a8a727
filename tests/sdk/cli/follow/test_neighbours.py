"""A log of its own is not taken for another's copy, even if both start with the same lines."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest

from sdk.cli.follow.source import Source
from tests.support.following import append, compress, following, numbered, rotate, run_once, values

BANNER = b"2026-12-31 09:00:01 INFO server started on port 80"


def pass_a_tick(path):
    """Wait until the clock of the file system is clearly past a file's last change."""
    while time.time_ns() < path.stat().st_ctime_ns + 30 * 10**6:
        time.sleep(0.005)


@pytest.fixture
def follow(data):
    """Return a function that starts a follower. What that returns catches up, or runs anew."""
    with ExitStack() as stack:

        def start(files, is_down):
            catch_up = stack.enter_context(following(data, files))
            if is_down:
                stack.close()
                return lambda: run_once(data, files)
            return catch_up

        yield start


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("name", ["app-audit.log", "app-2.log", "app.log.audit"])
@pytest.mark.parametrize(
    "lines",
    [[b"2026-12-31 09:00:07 audit on"], [BANNER], [BANNER, b"secret"]],
    ids=["shorter", "same", "longer"],
)
def test_a_neighbour_is_not_the_copy_of_a_truncated_log(
    log, data, follow, capsys, is_down, name, lines
):
    append(log, [BANNER])
    append(other := log.with_name(name), lines)
    pass_a_tick(other)
    catch_up = follow(log, is_down)
    log.write_bytes(b"")
    catch_up()
    assert "any lines written after line 1 are lost" in capsys.readouterr().err
    append(other, [b"secret"])
    append(log, [b"next"])
    catch_up()
    assert values(data) == [BANNER, b"next"]


@pytest.mark.parametrize("name", ["app-audit.log", "app2.log", "app-audit.log.1", "app-2.log.1"])
def test_a_new_neighbour_whose_name_is_not_that_of_a_copy(log, data, name):
    append(log, [BANNER])
    run_once(data, log)
    append(log.with_name(name), [BANNER, b"secret"])
    log.write_bytes(b"next\n")
    run_once(data, log)
    assert values(data) == [BANNER, b"next"]


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("name", ["app.log.Mon", "app.log_archive", "app_1.log"])
def test_a_new_copy_under_an_odd_name_is_read(log, data, name):
    append(log, [BANNER])
    run_once(data, log)
    append(log, [b"unread"])
    shutil.copyfile(log, log.with_name(name))
    log.write_bytes(b"next\n")
    run_once(data, log)
    assert values(data) == [BANNER, b"unread", b"next"]


def test_a_new_neighbour_that_was_written_after_the_truncation(log, data):
    append(log, [BANNER])
    run_once(data, log)
    append(other := log.with_name("app-2.log"), [BANNER])
    log.write_bytes(b"")
    pass_a_tick(log)
    append(other, [b"secret"])
    run_once(data, log)
    assert values(data) == [BANNER]


@pytest.mark.usefixtures("birth_times")
def test_a_new_neighbour_that_was_written_over_a_long_time(log, data, monkeypatch):
    monkeypatch.setattr("sdk.cli.follow.rotation.QUIET_SECONDS", 0.01)
    append(log, [BANNER])
    run_once(data, log)
    append(other := log.with_name("app-2.log"), [BANNER])
    pass_a_tick(other)
    append(other, [b"secret"])
    log.write_bytes(b"")
    run_once(data, log)
    assert values(data) == [BANNER]


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("is_down", [False, True])
def test_a_supposed_copy_that_grows_is_given_up(log, data, follow, capsys, is_down):
    append(log, [BANNER])
    catch_up = follow(log, is_down)
    append(other := log.with_name("app-2.log"), [BANNER])
    log.write_bytes(b"")
    for path in (other, log.with_name("app-3.log"), other):
        catch_up()
        append(path, [b"secret"])
    catch_up()
    assert values(data) == [BANNER]
    assert capsys.readouterr().err.count("is not its copy but another log") == 1


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("name", ["other.log", "app.2.log"])
def test_a_neighbour_that_gets_the_inode_of_a_deleted_log(log, data, monkeypatch, name):
    files = log.with_name("*.log") if name == "app.2.log" else log
    first = log.with_name("app.1.log") if name == "app.2.log" else log
    append(first, [BANNER])
    run_once(data, files)
    first.rename(log.with_name(name))
    monkeypatch.setattr("sdk.cli.follow.names.birth_ns", lambda path, status: 1)
    append(log.with_name(name), [b"more"])
    run_once(data, files)
    assert values(data) == ([BANNER] if files == log else [BANNER, BANNER, b"more"])


@pytest.mark.usefixtures("birth_times")
@pytest.mark.parametrize("is_down", [False, True])
def test_a_learned_name_does_not_take_in_a_neighbour(log, data, follow, is_down):
    append(log, [b"0"])
    append(other := log.with_name("app_70.log"), [b"secret"])
    pass_a_tick(other)
    catch_up = follow(log, is_down)
    for number in (1, 2):
        log.rename(log.with_name(f"app_{number}.log"))
        append(log, [b"%d" % number])
        append(other, [b"secret"])
        catch_up()
    assert values(data) == [b"0", b"1", b"2"]


@pytest.mark.parametrize("name", ["app.log.bak", "app-backup.log", "app.log~"])
def test_a_backup_that_is_overwritten_at_each_rotation_is_read(log, data, capsys, name):
    append(backup := log.with_name(name), [b"from before the first run"])
    append(log, numbered(0, 1))
    pass_a_tick(backup)
    run_once(data, log)
    append(log, numbered(1, 5))
    for first, end in (5, 20), (20, 21):
        shutil.copyfile(log, backup)
        log.write_bytes(b"")
        append(log, numbered(first, first + 1))
        run_once(data, log)
        append(log, numbered(first + 1, end))
    assert values(data) == numbered(0, 21)
    assert "lost" not in capsys.readouterr().err


@pytest.mark.usefixtures("birth_times")
def test_a_position_without_the_times_of_its_files(log, data, monkeypatch):
    append(log, [BANNER])
    append(other := log.with_name("app-2.log"), [BANNER, b"secret"])
    pass_a_tick(other)
    saved, newer = Source.saved, ("born_ns", "live_ns", "is_copy")
    with monkeypatch.context() as patch:
        patch.setattr(
            Source, "saved", lambda s: {k: v for k, v in saved(s).items() if k not in newer}
        )
        run_once(data, log)
    log.write_bytes(b"next\n")
    run_once(data, log)
    assert values(data) == [BANNER, b"next"]


WORKERS = [
    ("web.{}.log", "*.log"),
    ("10.0.0.{}.log", "*.log"),
    ("web-2026-01-0{}.log", "*.log"),
    ("web.log.{}", "*"),
]


@pytest.mark.parametrize(("form", "pattern"), WORKERS)
@pytest.mark.parametrize("event", ["grows", "is deleted"])
def test_workers_with_one_banner_are_each_sent(log, data, form, pattern, event):
    first, second = (log.with_name(form.format(number)) for number in (1, 2))
    append(first, [b"boot"])
    run_once(data, files := log.with_name(pattern))
    append(second, [b"boot"])
    os.utime(second, (1, 1))
    append(first, [b"one"]) if event == "grows" else first.unlink()
    run_once(data, files)
    assert values(data).count(b"boot") == 2
    append(second, [b"two"])
    run_once(data, files)
    assert sorted(values(data)) == [b"boot", b"boot", *[b"one"] * (event == "grows"), b"two"]


def test_a_worker_that_is_compressed_before_it_is_seen(log, data):
    append(first := log.with_name("web.1.log"), [b"boot"])
    run_once(data, files := log.with_name("*.log"))
    append(second := log.with_name("web.2.log"), [b"boot"])
    os.utime(second, (1, 1))
    compress(second)
    append(first, [b"one"])
    run_once(data, files)
    assert sorted(values(data)) == [b"boot", b"boot", b"one"]


def test_a_worker_that_begins_again_beside_its_archive(log, data):
    append(worker := log.with_name("web.1.log"), [b"boot"])
    run_once(data, files := log.with_name("*.log"))
    compress(worker)
    run_once(data, files)
    append(worker, [b"boot", b"one"])
    run_once(data, files)
    assert values(data) == [b"boot", b"boot", b"one"]


def test_a_worker_that_is_truncated_and_writes_its_banner_again(log, data):
    append(worker := log.with_name("web.1.log"), [b"boot", b"one"])
    with following(data, log.with_name("*.log")) as catch_up:
        worker.write_bytes(b"boot\n")
        catch_up()
    assert values(data) == [b"boot", b"one", b"boot"]


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_worker_with_the_banner_of_a_log_that_has_no_number(log, data, age, is_rotated):
    append(log, [b"boot", b"one"])
    with following(data, log.with_name("*.log")) as catch_up:
        append(log.with_name("app.2.log"), [b"boot"])
        catch_up()
        if is_rotated:
            rotate(log)
        age(10)
        catch_up()
    assert values(data) == [b"boot", b"one", b"boot"]


def test_a_named_file_that_was_taken_for_a_copy_is_sent_whole_once_it_grows(log, data):
    append(log, [b"boot"])
    run_once(data, files := log.with_name("*"))
    append(worker := log.with_name("app.2.log"), [b"boot"])
    log.write_bytes(b"")
    run_once(data, files)
    append(worker, [b"two"])
    run_once(data, files)
    assert values(data) == [b"boot", b"boot", b"two"]


def test_a_copy_under_a_workers_name_is_not_sent_if_the_log_is_then_truncated(log, data, age):
    append(log, numbered(0, 5))
    with following(data, log.with_name("*.log")) as catch_up:
        shutil.copyfile(log, log.with_name("app.1.log"))
        append(log, numbered(5, 7))
        catch_up()
        log.write_bytes(b"")
        catch_up()
        age(10)
        catch_up()
    assert values(data) == numbered(0, 7)


@pytest.mark.usefixtures("birth_times")
def test_a_new_archive_with_a_word_in_its_name_is_read(log, data):
    append(log, numbered(0, 2))
    run_once(data, log)
    append(log, numbered(2, 4))
    compress(log.rename(log.with_name("app-web1-2026-Dec-01.log")))
    append(log, numbered(4, 6))
    run_once(data, log)
    assert values(data) == numbered(0, 6)


def test_more_than_a_banner_shows_a_copy_under_any_name(log, data):
    append(copy := log.with_name("app-monday.log"), [b"last week"])
    append(log, numbered(0, 2000))
    run_once(data, log)
    append(log, numbered(2000, 2002))
    shutil.copyfile(log, copy)
    log.write_bytes(b"")
    run_once(data, log)
    assert values(data) == numbered(0, 2002)


def test_a_dated_copy_is_not_sent_however_long_the_log_goes_on(log, data, age):
    append(log, numbered(0, 2))
    with following(data, log.with_name("*.log")) as catch_up:
        shutil.copyfile(log, log.with_name("app-2026-01-31.log"))
        age(10)
        catch_up()
    assert values(data) == numbered(0, 2)


def test_a_rotated_file_is_found_in_a_copy_of_itself_while_there_is_no_log(log, data):
    append(log, numbered(0, 2))
    with following(data, log.with_name("*.log")) as catch_up:
        staged = log.rename(log.with_name("app.log.tmp"))
        catch_up()
        shutil.copyfile(staged, log.with_name("app.1.log"))
        staged.unlink()
        catch_up()
    assert values(data) == numbered(0, 2)
