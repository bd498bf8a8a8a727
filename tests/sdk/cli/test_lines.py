import bz2
import codecs
import gzip
import lzma
import os
import sys
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import lz4.frame
import pytest
import zstandard

from sdk.cli import lines as lines_module
from sdk.cli.lines import BadLineError, read_lines

TEXT = "first\n\n  é 😀\t\nlast\n"
CLEAN = TEXT.encode()
WINDOWS = TEXT.replace("\n", "\r\n")
COMPRESS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "lz4": lz4.frame.compress,
    "zstd": zstandard.compress,
}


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
    "utf-32-be": codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    **{name: compress(CLEAN) for name, compress in COMPRESS.items()},
    **{f"joined {name}": pack(CLEAN[:3]) + pack(CLEAN[3:]) for name, pack in COMPRESS.items()},
    "truncated while open": bytes(1000) + CLEAN,
    "gzip of one truncated while open": gzip.compress(bytes(50) + CLEAN),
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
        (b"ab\0\nc\n\0\0d\xef\xbb\xbf\n", [b"ab\0", b"c", b"\0\0d\xef\xbb\xbf"]),
        (codecs.BOM_UTF16_LE, []),
        (bz2.compress(b""), []),
        (b"BZh9 is text\n", [b"BZh9 is text"]),
        (b"MZ\n%PDF\n", [b"MZ", b"%PDF"]),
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
        (gzip.compress(b"a\n") + b"junk", [b"a"], ":2: the gzip data cannot be read"),
        (gzip.compress(b"a\n")[:-8] + bytes(8), [b"a"], ":2: the gzip data cannot be read: CRC"),
        ("a\n".encode("utf-16") + b"\0\xdcb\0", [b"a"], ":2: this is not valid UTF-16"),
        ("café\n".encode("utf-16-le"), [], ":1: this is UTF-16 or UTF-32 with no byte-order mark"),
        ("a\n".encode("utf-32-be"), [], ":1: this is UTF-16 or UTF-32"),
        ("日本\r\n".encode("utf-16-be"), [], ":1: this is UTF-16"),
        (b"first\r\n" + "b\r\n".encode("utf-16-le"), [b"first"], ":2: this is UTF-16"),
        ("a\r\n".encode("utf-16") + b"even\r\n", [b"a"], ":2: UTF-16LE gives way to another"),
        ("a\r\n".encode("utf-16") + b"odd\r\n" * 2, [b"a"], ":2: UTF-16LE gives way to another"),
        ("a\r\n".encode("utf-16") + b"odd\r\n", [b"a"], ":2: this is not valid UTF-16"),
        (bytes(500), [], ":1: the first 500 bytes are all NULs"),
        (b"7z\xbc\xaf\x27\x1c\0\4a\n", [], ":1: this is 7z, RAR"),
        (b"PAR1\x15\x04\n", [], ":1: this is a Parquet file"),
        ("日本\n".encode("utf-16-le"), [], ":1: this is UTF-16"),
        ("a\rb\r".encode("utf-16-be"), [], ":1: this is UTF-16"),
        (gzip.compress(lzma.compress(CLEAN)), [], ":1: this is compressed twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line_and_follows_the_lines_before_it(read, content, before, complaint):
    found, said = read(content)
    assert found == before
    assert said.startswith(complaint)


@pytest.mark.parametrize("name", COMPRESS)
def test_an_archive_that_is_cut_anywhere_is_refused(read, name):
    first, second = COMPRESS[name](b"a\n"), COMPRESS[name](b"b\n")
    for size in range(1, len(second)):
        found, said = read(first + second[:size])
        assert found in ([b"a"], [b"a", b"b"])
        assert said.startswith(f":{len(found) + 1}: the {name} data ")


@pytest.mark.parametrize("name", COMPRESS)
def test_a_damaged_later_stream_is_not_taken_for_the_end(read, any_chunk_size, name):
    found, said = read(COMPRESS[name](b"a\n") + b"?" + COMPRESS[name](b"b\n")[1:])
    assert found == [b"a"]
    assert said.startswith(f":2: the {name} data ")


def test_a_python_without_a_module_says_so(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "lzma", None)
    assert read(SAVED["xz"])[1].startswith(":1: the xz data cannot be read: import of lzma")


def flushed_gzip(lines):
    stream = zlib.compressobj(wbits=31)
    return [stream.compress(line) + stream.flush(zlib.Z_SYNC_FLUSH) for line in lines]


PIPED = {
    "plain": [b"\n", b"a\n"],
    "utf-16": ["\n".encode("utf-16"), "a\n".encode("utf-16")[2:]],
    "flushed gzip": flushed_gzip([b"\n", b"a\n"]),
    **{name: [compress(b"\n"), compress(b"a\n")] for name, compress in COMPRESS.items()},
}


@pytest.mark.parametrize("way", PIPED)
def test_a_pipes_line_does_not_wait_for_more(way):
    reader, writer = os.pipe()
    blocks = read_lines(f"/dev/fd/{reader}", 100)
    with open(reader), ThreadPoolExecutor() as pool, open(writer, "wb", 0) as pipe:
        for data, block in zip(PIPED[way], [(1, [b""]), (2, [b"a"])], strict=True):
            pipe.write(data)
            assert pool.submit(next, blocks).result(30) == block


@pytest.mark.parametrize("name", COMPRESS)
def test_streams_that_arrive_together_do_not_wait_for_more(name):
    reader, writer = os.pipe()
    lines = (line for _, block in read_lines(f"/dev/fd/{reader}", 100) for line in block)
    with open(reader), ThreadPoolExecutor() as pool, open(writer, "wb", 0) as pipe:
        pipe.write(COMPRESS[name](b"a\n") + COMPRESS[name](b"b\n"))
        assert [pool.submit(next, lines).result(30) for _ in "ab"] == [b"a", b"b"]


@pytest.mark.parametrize("name", COMPRESS)
def test_an_endless_line_is_refused_in_bounded_memory(read, name):
    bomb = COMPRESS[name](b"a\n" + b"x" * (24 << 20))
    tracemalloc.start()
    try:
        found, said = read(bomb, max_size=1 << 20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (found, said[:4]) == ([b"a"], ":2: ")
    assert peak < 16 << 20  # xz's dictionary takes 8 MiB


def test_endless_nuls_are_refused():
    with pytest.raises(BadLineError, match="bytes are all NULs"):
        list(read_lines("/dev/zero", 1 << 20))
