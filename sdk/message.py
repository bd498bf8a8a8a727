"""A record as selectors and transports see it: already serialized."""

from attrs import frozen

from storage_local.records.tags import TAG_HEADER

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


def stored_headers(message: Message) -> tuple[Header, ...]:
    """As a log has them: with the tag."""
    if message.tag is None:
        return message.headers
    return *message.headers, (TAG_HEADER, message.tag.encode())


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
