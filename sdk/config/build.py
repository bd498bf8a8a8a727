"""Turn the user's flat options into a Config."""

from collections.abc import Mapping
from typing import Any

from attrs import fields, fields_dict

from ..errors import InvalidValueError, UnknownOptionError
from .checks import wrong_type
from .kafka import KafkaOptions
from .producer import Config
from .rocketmq import RocketMQOptions
from .store import StoreOptions

_GROUPS: dict[str, Any] = {
    "store": StoreOptions,
    "kafka": KafkaOptions,
    "rocketmq": RocketMQOptions,
}

OPTIONS = {
    field.name: field
    for group in (Config, *_GROUPS.values())
    for field in fields(group)
    if field.name not in _GROUPS
}


def build_config(options: Mapping[str, Any]) -> Config:
    for name in options:
        if name not in OPTIONS:
            raise _unknown(name)
    rest = dict(options)
    groups = {
        group_name: group(**{name: rest.pop(name) for name in fields_dict(group) if name in rest})
        for group_name, group in _GROUPS.items()
    }
    return Config(**rest, **groups)


def options_from_dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Translate Kafka's spelling, `{"linger.ms": "5"}`, into keyword options."""
    if not isinstance(settings, Mapping):
        raise wrong_type("config", "a mapping", settings)
    options = {}
    for dotted, value in settings.items():
        name = str(dotted).replace(".", "_")
        if name not in OPTIONS:
            raise _unknown(str(dotted))
        if name in options:
            raise InvalidValueError(f"{dotted} is given twice, in different spellings")
        from_text = OPTIONS[name].metadata["from_text"]
        options[name] = from_text(value) if isinstance(value, str) else value
    return options


def _unknown(given: str) -> UnknownOptionError:
    from difflib import get_close_matches

    close = get_close_matches(given.replace(".", "_").lower(), OPTIONS, n=1)
    if not close:
        return UnknownOptionError(f"unknown option {given!r}")
    meant = close[0].replace("_", ".") if "." in given else close[0]
    return UnknownOptionError(f"unknown option {given!r}; did you mean {meant!r}?")
