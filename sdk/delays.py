"""RocketMQ's delay levels, for those who know their delays by number."""

from storage_local.messaging.levels import ROCKETMQ_LEVELS_MS

from .config.checks import wrong_type
from .errors import InvalidValueError


def delay_level(level: int) -> int:
    """The `delay_ms` of a level from 1 to 18: 1s 5s 10s 30s, 1m to 10m, 20m 30m 1h 2h."""
    if isinstance(level, bool) or not isinstance(level, int):
        raise wrong_type("level", "an integer", level)
    if not 1 <= level <= len(ROCKETMQ_LEVELS_MS):
        raise InvalidValueError(f"level must be from 1 to {len(ROCKETMQ_LEVELS_MS)}, not {level}")
    return ROCKETMQ_LEVELS_MS[level - 1]
