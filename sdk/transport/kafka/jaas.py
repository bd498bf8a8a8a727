"""Reads the login in a `sasl_jaas_config`, with the quoting and comments that Java allows."""

import re

from ...errors import InvalidValueError

_COMMENT = r"/\*.*?\*/|//[^\n]*"
_GAP = rf"(?:\s|{_COMMENT})*+"
_MODULE = re.compile(
    rf"{_GAP}[\w.]*\.(?:Plain|Scram)LoginModule\s{_GAP}"
    r"(?i:required|requisite|sufficient|optional)?",
    re.DOTALL,
)
_OPTION = re.compile(
    rf"""{_GAP}([\w.$-]+)\s*=\s*(?:"((?:\\.|[^"\\])*+)"|'((?:\\.|[^'\\])*+)'|([^\s;"'][^\s;]*))""",
    re.DOTALL,
)
_END = re.compile(rf"{_GAP};?{_GAP}", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|(.))", re.DOTALL)
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))

_USED = "username", "password", "tokenauth"
# Often copied into a client's line, where they mean nothing. `user_NAME` is a broker's account.
_UNUSED = re.compile(r"serviceName|debug|user_.*")


def read_jaas(text: str) -> dict[str, str]:
    """The options of the one login module. One that we would not act on is refused."""
    if not (found := _MODULE.match(text)):
        raise InvalidValueError("sasl_jaas_config must name PlainLoginModule or ScramLoginModule")
    options, at = {}, found.end()
    while found := _OPTION.match(text, at):
        name, double_quoted, single_quoted, bare = found.groups("")
        options[name] = _ESCAPE.sub(_unescape, double_quoted + single_quoted + bare)
        at = found.end()
    if not _END.fullmatch(text, at):  # the text is not shown, because it holds the password
        raise InvalidValueError(
            f"sasl_jaas_config cannot be read after character {at}: "
            'it must be one login module, with options such as name="value"'
        )
    for name in options:
        if name not in _USED and not _UNUSED.fullmatch(name):
            raise InvalidValueError(
                f"sasl_jaas_config has the option {name!r}, which is not supported; "
                "a login takes username, password and tokenauth"
            )
    return options


def _unescape(escape: re.Match[str]) -> str:
    octal, letter = escape.groups()
    return chr(int(octal, 8)) if octal else _CONTROLS.get(letter, letter)
