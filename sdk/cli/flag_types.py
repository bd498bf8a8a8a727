"""Durations, moments and tag filters as flags take them."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from math import ceil
from typing import Any

import click

from storage_local.records.tags import parse_tags

from .reporting import warn

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_PART = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?(ms|s|m|h|d) ?")
# Seconds, and dates from 2026 to 202601310930. As milliseconds they would all fall in the 1970s.
_NOT_MILLISECONDS = re.compile(r"[0-9]{8}|[0-9]{10}|20[0-9]{2}([0-9]{2}|[0-9]{8})?")
_DIGITS_OF_NOW = 13
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def duration_ms(text: str) -> int:
    text = text.strip()
    if not text or _PART.sub("", text):
        raise ValueError(f"{text!r} is not a duration such as 250ms, 30s, 5m, 1h30m or 2d")
    return ceil(sum(Decimal(number) * _UNITS_MS[unit] for number, unit in _PART.findall(text)))


def moment_ms(text: str) -> int:
    text = text.strip()
    if re.fullmatch("[0-9]+", text):
        if len(text) > _DIGITS_OF_NOW or _NOT_MILLISECONDS.fullmatch(text):
            raise ValueError(
                f"{text} looks like a date, or a time in another unit: give milliseconds since "
                "1970, or write 2026-01-31"
            )
        return int(text)
    if _PART.match(text):
        return time.time_ns() // 1_000_000 - duration_ms(text.removesuffix("ago"))
    try:
        return (datetime.fromisoformat(text).astimezone(UTC) - _EPOCH) // _MILLISECOND
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time such as 2026-01-31T09:30, 15m ago or 1769851800000"
        ) from None


def shown_moment(timestamp_ms: int) -> str:
    """In local time, as a flag would take it."""
    try:
        return (_EPOCH + timestamp_ms * _MILLISECOND).astimezone().isoformat(timespec="seconds")
    except (ValueError, OverflowError):
        return str(timestamp_ms)


def _durations_ms(text: str) -> list[int]:
    return [] if text == "none" else [duration_ms(part) for part in text.split(",")]


def _checked_tags(text: str) -> str:
    # Such a tag is legal. But if a list was meant, a group would pass over every record unawares.
    for tag in sorted(parse_tags(text) or ()):
        if "," in tag or "|" in tag:
            warn(f"{tag!r} is taken as one tag; join several with ||")
    return text


class _Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic in newer click
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = _Parsed("duration", duration_ms)
DURATIONS = _Parsed("durations", _durations_ms)
TIME = _Parsed("time", moment_ms)
FILTER = _Parsed("filter", _checked_tags)
