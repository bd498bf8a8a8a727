"""Read a Java .properties file as people keep them. Errors name the line and never quote it."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import InvalidValueError

_LARGEST_FILE = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ENTRY = re.compile(r"((?:[^\\=:\s]|\\.)*)\s*[=:]?\s*(.*)", re.DOTALL)
_NAME = re.compile(r"[A-Za-z][\w.-]*")
_ESCAPE = re.compile(r"\\(u.{0,4}|.)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


class Property(NamedTuple):
    place: str  # "file:line"
    name: str
    value: str


def read_properties(path: str | os.PathLike[str]) -> list[Property]:
    """The file's entries. As in Java, the last of a name wins; as in Kafka, values are trimmed."""
    file_name = os.fspath(path)
    found = {}
    for number, line in _logical_lines(_read_text(file_name)):
        place = f"{file_name}:{number}"
        name, value = (_unescape(part, place) for part in _ENTRY.findall(line)[0])
        # The rest of a password or a key that has strayed onto its own line must not be quoted.
        is_bare = not (value.strip("=") or "." in name)
        if is_bare and _NAME.fullmatch(name) and line.endswith("="):
            raise InvalidValueError(f"{place}: there is no value after =; give one, or remove it")
        if is_bare or not _NAME.fullmatch(name):
            raise InvalidValueError(
                f"{place}: this line is not name=value; start a comment with #, "
                "and end a line with a backslash to continue it"
            )
        found[name] = Property(place, name, value.strip())
    return list(found.values())


def _read_text(file_name: str) -> str:
    try:
        with open(file_name, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        # Someone may have passed the settings themselves, secrets and all, in place of a path.
        shown = "the config file" if "=" in file_name else file_name
        reason = getattr(error, "strerror", None) or "not a file name"
        raise InvalidValueError(f"cannot read {shown}: {reason}") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidValueError(f"{file_name}: a properties file may have at most 1 MiB")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")  # Java's own default
    if "\0" in text:
        raise InvalidValueError(
            f"{file_name}: not text, or UTF-16 that is cut short or has no byte-order mark; "
            "save it as UTF-8"
        )
    return text


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Drop comments and join continued lines. Each result has the number of its first line."""
    joined, first = "", 0
    for number, physical in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        # Java lets a space after the backslash cancel it. Nobody means that, so we don't.
        line = physical.lstrip("\ufeff").strip()
        if not joined:
            if line.startswith(("#", "!")):
                continue
            first = number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            joined += line[:-1]
        elif joined or line:
            yield first, joined + line
            joined = ""
    if joined:
        yield first, joined


def _unescape(text: str, place: str) -> str:
    def replace(match: re.Match[str]) -> str:
        escape = match[1]
        if not escape.startswith("u"):
            return _CONTROLS.get(escape, escape)
        if not re.fullmatch(r"u[0-9a-fA-F]{4}", escape):
            raise InvalidValueError(
                rf"{place}: \u needs four hex digits; write a backslash itself as \\"
            )
        return chr(int(escape[1:], 16))

    # Java writes a character beyond U+FFFF as two escapes; the round trip makes them one.
    return _ESCAPE.sub(replace, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
