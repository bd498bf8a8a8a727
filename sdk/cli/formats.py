"""How records are printed. A format turns some records of one partition into their lines."""

import binascii
import json
import sys
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring, encode_basestring_ascii

import click

from storage_local.records.record import Record

from .reporting import printable

Format = Callable[[int, Sequence[Record]], bytes]


def output_format(as_json: bool) -> Format:
    """The format for standard output."""
    if sys.stdout is None:
        raise click.ClickException("standard output is closed")
    return json_lines if as_json else escaped_values if sys.stdout.isatty() else raw_values


def raw_values(partition: int, records: Sequence[Record]) -> bytes:
    return b"\n".join([record.value or b"" for record in records]) + b"\n"


def escaped_values(partition: int, records: Sequence[Record]) -> bytes:
    """For a terminal, which would obey the control characters in a value."""
    columns = ((record.value or b"").split(b"\t") for record in records)
    return "".join(["\t".join(map(printable, line)) + "\n" for line in columns]).encode()


def json_lines(partition: int, records: Sequence[Record]) -> bytes:
    """Nothing is lost: null stays null, and bytes that are not UTF-8 become {"base64": ...}."""
    lines = [
        f'{{"partition":{partition},"offset":{record.offset},'
        f'"timestamp_ms":{record.timestamp_ms},"key":{_data(record.key)},'
        f'"value":{_data(record.value)},"headers":[{_headers(record)}]}}\n'
        for record in records
    ]
    return "".join(lines).encode()


def record_fields(record: Record) -> dict[str, object]:
    """What `json_lines` prints of a record that has no place yet."""
    fields: dict[str, object] = json.loads(json_lines(0, [record]))
    del fields["partition"], fields["offset"]
    return fields


def _headers(record: Record) -> str:
    if not (headers := record.headers):
        return ""
    return ",".join([f"[{_text(name)},{_data(value)}]" for name, value in headers])


def _data(data: bytes | None) -> str:
    if data is None:
        return "null"
    try:
        return _text(data.decode())
    except UnicodeDecodeError:
        return f'{{"base64":"{binascii.b2a_base64(data, newline=False).decode()}"}}'


def _text(text: str) -> str:
    # JSON allows some controls and line separators unescaped; terminals and line readers don't.
    if text.isascii() or not text.isprintable():
        return encode_basestring_ascii(text)
    return encode_basestring(text)
