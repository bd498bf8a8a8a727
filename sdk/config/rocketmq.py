"""Options that only a RocketMQ target reads.

They are checked against each other when the transport is made.
"""

from attrs import frozen

from .checks import flag, milliseconds, number, text


@frozen(kw_only=True)
class RocketMQOptions:
    producer_group: str | None = text()
    route_refresh_ms: float = milliseconds(30_000, 1)
    compression_threshold_bytes: int = number(4096, 0)
    use_delay_levels: bool = flag(False)

    access_key: str | None = text()
    secret_key: str | None = text(secret=True)
    security_token: str | None = text(secret=True)
