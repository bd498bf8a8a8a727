"""A log record as one line of JSON."""

import json
import logging
import time
from functools import lru_cache
from json.encoder import encode_basestring as quoted

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"asctime", "message"}
_OURS = frozenset(("time", "level", "logger", "exception", "stack"))

_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=str
).encode


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        second, millisecond = divmod(int(record.created * 1000), 1000)
        line = (
            f'{{"time":"{_utc(second)}.{millisecond:03}Z","level":{quoted(record.levelname)},'
            f'"logger":{quoted(str(record.name))},"message":{quoted(record.getMessage())}'
        )
        if not _STANDARD.issuperset(record.__dict__):
            for name, value in record.__dict__.items():
                if name not in _STANDARD:
                    free_name = f"extra_{name}" if name in _OURS else str(name)
                    line += f",{quoted(free_name)}:{_as_json(value)}"
        if record.exc_info and record.exc_info[0] and not record.exc_text:
            record.exc_text = self.formatException(record.exc_info)
        if record.exc_text:
            line += f',"exception":{quoted(record.exc_text)}'
        if record.stack_info:
            line += f',"stack":{quoted(record.stack_info)}'
        return line + "}"


@lru_cache(maxsize=2)
def _utc(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _as_json(value: object) -> str:
    """One odd field, such as NaN or a list that holds itself, must not cost the whole record."""
    try:
        return str(value) if type(value) is int else _encode(value)
    except Exception:
        try:
            return quoted(repr(value))
        except Exception:
            return quoted(f"<{type(value).__name__} that cannot be shown>")
