"""Take a record's key from a field of a JSON line."""

import json
from itertools import islice
from typing import Any

from ..errors import InvalidValueError

# Numbers stay as they were written, so 1.10 and long ids are the keys that the user sees.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
_FIELDS_SHOWN = 8
_EXPECTED = "--key-field needs one JSON object a line"
_NOT_AN_OBJECT = f"not a JSON object; {_EXPECTED} (jq -c '.[]' unpacks an array)"


def key_from_json(line: bytes, field: str) -> bytes | None:
    """`field` is a name, or a path such as `user.id`. JSON's null gives no key."""
    try:
        document = _decode(line.decode("utf-8", "surrogateescape"))
    except json.JSONDecodeError as error:
        raise InvalidValueError(_why_not_json(error)) from None
    except RecursionError:
        raise InvalidValueError("the JSON is nested too deeply") from None
    if not isinstance(document, dict):
        raise InvalidValueError(_NOT_AN_OBJECT)
    value = document[field] if field in document else _follow_path(document, field)
    if isinstance(value, str):
        try:
            return value.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            raise InvalidValueError(f"the field {field!r} holds half a surrogate pair") from None
    if isinstance(value, dict | list):
        kind = "an object" if isinstance(value, dict) else "an array"
        raise InvalidValueError(f"the field {field!r} is {kind}; a key must be a single value")
    return None if value is None else json.dumps(value).encode()


def _why_not_json(error: json.JSONDecodeError) -> str:
    if error.doc.lstrip().startswith("["):
        return _NOT_AN_OBJECT
    if not (found := error.doc[error.pos : error.pos + 1]):
        return (
            f"not JSON (the line ends inside an object, at column {error.colno}); {_EXPECTED} "
            "(jq -c . joins one that is spread over lines)"
        )
    reason = error.msg.removesuffix(" at")
    return f"not JSON ({reason} at column {error.colno}, which has {found!r}); {_EXPECTED}"


def _follow_path(value: Any, path: str) -> Any:
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise InvalidValueError(
                f"there is no field {path!r} to take the key from{_fields_of(value)}"
            )
        value = value[name]
    return value


def _fields_of(value: Any) -> str:
    if not (isinstance(value, dict) and value):
        return ""
    names = ", ".join(repr(name[:40]) for name in islice(value, _FIELDS_SHOWN))
    return f" (found {names}{', ...' if len(value) > _FIELDS_SHOWN else ''})"
