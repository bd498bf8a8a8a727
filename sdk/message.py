"""A record as selectors and transports see it: already serialized."""

from attrs import frozen

Header = tuple[str, bytes | None]


@frozen
class Message:
    topic: str
    value: bytes | None
    key: bytes | None
    headers: tuple[Header, ...]
    timestamp_ms: int
    partition: int | None = None
    tag: str | None = None


@frozen
class Delay:
    """Keep a message from readers for this long."""

    delay_ms: int
    #: False if the sender gave none, so that a target may stamp the message as it releases it.
    keeps_timestamp: bool = False


@frozen
class Half:
    """Keep a message from readers until its transaction commits."""

    transaction_id: str
