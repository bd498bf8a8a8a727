"""Options that only a RocketMQ target reads."""

from attrs import frozen


@frozen(kw_only=True)
class RocketMQOptions:
    pass
