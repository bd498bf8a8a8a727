"""The compiled writes of a drain, and their Python twin."""

import errno
import os
from pathlib import Path

import pytest

from storage_local import file_writer as compiled
from tests.support.files import open_under
from tests.support.twins import each_twin, needs_compiled

twins = each_twin("twin", compiled)


@twins
@pytest.mark.parametrize("keeps_gil", [False, True])
def test_each_write_succeeds_or_fails_alone(twin, tmp_path, keeps_gil):
    writer = twin.FileWriter()
    writer.keeps_gil = keeps_gil
    file, missing = str(tmp_path / "é\udcff"), str(tmp_path / "missing")
    open(file, "x").close()
    pieces = [b"%d" % n for n in range(3000)]
    assert writer.write_files(
        [
            (missing, 0, [b"a"], False, False),
            (file, 1, [b"a"], True, False),
            (file, 0, [b"", *pieces, b""], True, not keeps_gil),
            (file, 0, [bytearray(b"!")], False, False),
            (file, 0, [], False, False),
        ]
    ) == [(twin.OPENING, errno.ENOENT), (twin.OPENING, errno.ESTALE), None, None, None]
    assert Path(file).read_bytes() == b"!" + b"".join(pieces[1:])


def append(writer, path, position, data=b"ab"):
    (failure,) = writer.write_files([(str(path), position, [data], True, False)])
    return failure and failure[1]


def replace_with_a_copy(path):
    path.rename(path.with_name("old"))
    path.write_bytes(b"abab")


def replace_with_a_link(path):
    path.rename(path.with_name("old"))
    path.symlink_to("old")


@twins
@pytest.mark.parametrize(
    ("change", "error"),
    [
        (os.unlink, errno.ENOENT),
        (lambda path: path.parent.rename(path.parent.with_name("moved")), errno.ENOENT),
        (lambda path: os.truncate(path, 1), errno.ESTALE),
        (lambda path: path.write_bytes(b"longer"), errno.ESTALE),
        (replace_with_a_link, errno.ELOOP),
        (replace_with_a_copy, None),
    ],
)
def test_a_log_that_is_kept_open_is_still_found_by_its_path(twin, tmp_path, change, error):
    log = tmp_path / "directory" / "log"
    log.parent.mkdir()
    log.touch()
    writer = twin.FileWriter()
    writer.keep_log_open(True)
    assert [append(writer, log, 0), append(writer, log, 2)] == [None, None]
    change(log)
    assert append(writer, log, 4, b"!") == error
    written = [p for p in tmp_path.rglob("*") if p.is_file() and b"!" in p.read_bytes()]
    assert written == ([] if error else [log])


@needs_compiled(compiled)
def test_only_the_latest_log_is_kept_open_and_only_while_asked(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.touch()
    other.touch()
    writer = compiled.FileWriter()
    append(writer, one, 0)
    assert open_under(tmp_path) == []
    writer.keep_log_open(True)
    append(writer, other, 0)
    append(writer, one, 2)
    assert open_under(tmp_path) == [one]
    writer.keep_log_open(False)
    assert open_under(tmp_path) == []
    assert (one.read_bytes(), other.read_bytes()) == (b"abab", b"ab")
