"""Options that only a Kafka target reads."""

from attrs import frozen


@frozen(kw_only=True)
class KafkaOptions:
    pass
