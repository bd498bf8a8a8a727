import bz2
import codecs
import gzip
import lzma
import tracemalloc

import pytest

from sdk.cli import lines as lines_module
from sdk.cli.lines import BadLineError, read_lines

TEXT = "first\n\n  é 😀\t\nlast\n"
CLEAN = TEXT.encode()
WINDOWS = TEXT.replace("\n", "\r\n")


@pytest.fixture
def read(tmp_path):
    """Return the lines, and the complaint that followed them if there was one."""

    def read(content, max_size=100):
        path = tmp_path / "input"
        path.write_bytes(content)
        found = []
        try:
            for number, block in read_lines(str(path), max_size):
                assert number == len(found) + 1
                found += block
        except BadLineError as error:
            return found, str(error).removeprefix(str(path))
        return found, None

    return read


@pytest.fixture(params=[1, 3, 1 << 18])
def any_chunk_size(request, monkeypatch):
    monkeypatch.setattr(lines_module, "_CHUNK", request.param)


SAVED = {
    "clean": CLEAN,
    "crlf": WINDOWS.encode(),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "no final newline": CLEAN[:-1],
    "bom": WINDOWS.encode("utf-8-sig"),
    "crlf twice": TEXT.replace("\n", "\r\r\n").encode(),
    "bom twice": ("\ufeff" + TEXT).encode("utf-8-sig"),
    "joined with boms": b"".join(part.encode("utf-8-sig") for part in (TEXT[:7], TEXT[7:], "")),
    "joined utf-16": TEXT[:7].encode("utf-16") + TEXT[7:].encode("utf-16"),
    "utf-16": WINDOWS.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(CLEAN),
    "gzip of utf-16": gzip.compress(WINDOWS.encode("utf-16")),
    "gzip members": gzip.compress(CLEAN[:3]) + bytes(5) + gzip.compress(CLEAN[3:]),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_lines(read, any_chunk_size, way):
    assert read(SAVED[way]) == ([b"first", b"", "  é 😀\t".encode(), b"last"], None)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"", []),
        (codecs.BOM_UTF8, []),
        (b"\n", [b""]),
        (b"\xff", [b"\xff"]),
        (b"caf\xe9\0\x0b\x85\na\rb\n", [b"caf\xe9\0\x0b\x85", b"a\rb"]),
        (b"a\0\n\0\0\0b\xef\xbb\xbf\n", [b"a\0", b"\0\0\0b\xef\xbb\xbf"]),
        (b"short\r" * 50, [b"short"] * 50),
    ],
)
def test_odd_bytes_pass_through(read, any_chunk_size, content, lines):
    assert read(content) == (lines, None)


@pytest.mark.parametrize(
    ("content", "before", "complaint"),
    [
        (b"a\nb\n" + b"x" * 500, [b"a", b"b"], ":3: the line is longer than 100 bytes"),
        (gzip.compress(b"a\nb\n")[:-4], [b"a", b"b"], ":3: the gzip data is cut short"),
        (gzip.compress(b"a\n") + b"junk", [b"a"], ":2: the gzip data is damaged"),
        (gzip.compress(b"a\nb\n")[:-8] + bytes(8), [], ":1: the gzip data is damaged"),
        ("a\n".encode("utf-16") + b"\0\xdcb\0", [b"a"], ":2: this is not valid UTF-16"),
        ("café\n".encode("utf-16-le"), [], ":1: this is UTF-16 or UTF-32 with no byte-order mark"),
        ("a\n".encode("utf-32-be"), [], ":1: this is UTF-16 or UTF-32"),
        ("日本\r\n".encode("utf-16-be"), [], ":1: this is UTF-16"),
        (b"first\r\n" + "b\r\n".encode("utf-16-le"), [b"first"], ":2: this is UTF-16"),
        (b"PAR1\x15\x04\n", [], ":1: this is a Parquet file"),
        (bz2.compress(CLEAN), [], ":1: this is bzip2 data"),
        (lzma.compress(CLEAN), [], ":1: this is xz data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line_and_follows_the_lines_before_it(read, content, before, complaint):
    found, said = read(content)
    assert found == before
    assert said.startswith(complaint)


def test_an_endless_line_is_refused_in_bounded_memory(read):
    bomb = gzip.compress(b"a\n") + gzip.compress(b"x" * (1 << 20)) * 500
    tracemalloc.start()
    try:
        found, said = read(bomb, max_size=1 << 20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (found, said[:4]) == ([b"a"], ":2: ")
    assert peak < 8 << 20
