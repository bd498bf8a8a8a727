"""send()'s arguments become a Draft, or raise an error that names the one at fault."""

import re
from collections.abc import Callable, Iterable, Mapping
from operator import index
from typing import Any

from storage_local.records.builder import encode_headers
from storage_local.records.tags import TAG_HEADER

from ..accumulator.accumulator import largest_batch
from ..accumulator.draft import Draft, new_draft
from ..config.checks import failed_function, wrong_type
from ..config.producer import Config, Serializer
from ..errors import InvalidTypeError, InvalidValueError, ProducerError, RecordTooLargeError
from ..message import Delay, Half, Header, Message
from ..routing.choice import Choice
from ..routing.queue import Selector
from ..transport.base import Transport

Data = bytes | bytearray | memoryview | str | None
Headers = Mapping[str, Data] | Iterable[tuple[str, Data]] | None

_DATA = "bytes-like, str or None"
_NO_HEADERS = encode_headers(())
_LAST_PARTITION = 2**31 - 1
_LAST_TIMESTAMP = 2**63 - 1
_LONGEST_DELAY_MS = 2**53
# The `struct` formats of buffers that hold nothing but data: no addresses, and no padding.
_PLAIN_ITEMS = re.compile(r"[@=<>!]?([bBc?hHiIlLqQnN]|Z?[efd]|[0-9]*s)")


class Drafter:
    def __init__(self, config: Config, transport: Transport) -> None:
        self._config = config
        self._clock = transport.clock
        self._key_serializer = config.key_serializer
        self._value_serializer = config.value_serializer
        self._selector = config.selector
        self._largest = largest_batch(config)
        self._unchecked_value_bytes = transport.limits.unchecked_value_bytes
        self._check_message: Callable[[Message], None] | None = (
            transport.check_message if transport.limits.checks_messages else None
        )

    def draft(
        self,
        topic: str,
        value: Any,
        key: Any,
        headers: Headers,
        partition: int | None,
        timestamp_ms: int | None,
        selector: Selector | None,
        arg: Any,
        tag: str | None,
        until: int | Half | None,
    ) -> Draft:
        """`until` is a delay in milliseconds, or the transaction that the record waits for."""
        if type(topic) is not str:
            topic = _text(topic, "topic")
        value = _serialized(value, self._value_serializer, "value")
        key = _serialized(key, self._key_serializer, "key")
        pairs = None if headers is None and tag is None else _pairs(headers, tag)
        if timestamp_ms is None:
            timestamp = self._clock.wall_ms()
        else:
            timestamp = _number(timestamp_ms, "timestamp_ms", _LAST_TIMESTAMP)
        draft = self._measured(topic, value, key, pairs, timestamp)

        if selector is None:
            selector = self._selector
        elif not callable(selector):
            raise wrong_type("selector", "callable", selector)
        if selector is None and arg is not None:
            raise InvalidValueError("arg is only for a selector, and there is none")
        if partition is not None:
            draft.partition = _number(partition, "partition", _LAST_PARTITION)
            selector = None

        check = self._check_message
        bare = check is not None and key is None and pairs is None and value is not None
        if bare and 0 < len(value) <= self._unchecked_value_bytes:
            check = None
        if selector is not None or until is not None or check is not None:
            message = _message(draft, pairs, tag)
            if check is not None:
                check(message)
            if selector is not None:
                draft.choice = Choice(selector, message, arg)
            if isinstance(until, Half):
                draft.deferral = message, until
            elif until is not None and _number(until, "delay_ms", _LONGEST_DELAY_MS):
                draft.deferral = message, Delay(index(until), timestamp_ms is not None)
        return draft

    def redraft(self, message: Message) -> Draft:
        """For a message that a transport has made."""
        pairs = _pairs(message.headers, message.tag)
        draft = self._measured(
            message.topic, message.value, message.key, pairs, message.timestamp_ms
        )
        if message.partition is not None:
            draft.partition = message.partition
        return draft

    def _measured(
        self,
        topic: str,
        value: bytes | None,
        key: bytes | None,
        pairs: list[Header] | None,
        timestamp_ms: int,
    ) -> Draft:
        try:
            headers = _NO_HEADERS if pairs is None else encode_headers(pairs)
        except UnicodeEncodeError as error:
            raise _not_unicode("a header's name", error) from None
        draft = new_draft(topic, value, key, headers, timestamp_ms)
        if draft.size > self._largest:
            raise self._too_large(draft.size)
        return draft

    def _too_large(self, size: int) -> RecordTooLargeError:
        option = "max_request_size" if size > self._config.max_request_size else "buffer_memory"
        return RecordTooLargeError(
            f"the record needs {size} bytes, too many for {option} "
            f"({getattr(self._config, option)}); the limit is on the uncompressed size"
        )


def _serialized(data: Any, serializer: Serializer | None, name: str) -> bytes | None:
    if data is None:
        return None
    if serializer is None:
        return data if type(data) is bytes else _bytes(data, name)
    try:
        data = serializer(data)
    except ProducerError:
        raise
    except Exception as error:
        raise failed_function(f"{name}_serializer", error) from error
    return data if type(data) is bytes else _bytes(data, f"the result of {name}_serializer")


def _bytes(data: Any, name: str) -> bytes | None:
    if data is None:
        return None
    if isinstance(data, str):
        try:
            return _text(data, name).encode()
        except UnicodeEncodeError as error:
            raise _not_unicode(name, error) from None
    try:
        view = memoryview(data)
    except (TypeError, ValueError, BufferError):
        raise wrong_type(name, _DATA, data) from None
    if not isinstance(data, (bytes, bytearray)):
        # numpy's scalars stand for numbers and dates, but show their memory as a buffer.
        if view.ndim == 0 or getattr(data, "ndim", 1) == 0:
            raise wrong_type(name, _DATA, data)
        if view.format != "B" and not _PLAIN_ITEMS.fullmatch(view.format):
            raise InvalidTypeError(
                f"{wrong_type(name, _DATA, data)} with items of the format {view.format!r:.60}"
            )
    return bytes(view)  # a copy, so that the caller may change it afterwards


def _text(text: Any, name: str) -> str:
    if type(text) is str:
        return text
    if not isinstance(text, str):
        raise wrong_type(name, "a str", text)
    return "".join((text, ""))  # not str(), which gives an Enum's name


def _number(number: Any, name: str, highest: int) -> int:
    if type(number) is not int:
        if isinstance(number, bool):
            raise wrong_type(name, "an integer", number)
        try:
            number = index(number)
        except TypeError:
            raise wrong_type(name, "an integer", number) from None
    if not 0 <= number <= highest:
        raise InvalidValueError(f"{name} must be from 0 to {highest}, not {number}")
    whole: int = number
    return whole


def _pairs(headers: Any, tag: str | None) -> list[Header]:
    if type(headers) is not list and type(headers) is not tuple:
        if headers is None:
            headers = ()
        elif type(headers) is dict or isinstance(headers, Mapping):
            headers = headers.items()
        elif isinstance(headers, str | bytes) or not isinstance(headers, Iterable):
            raise wrong_type("headers", "a mapping or (name, value) pairs", headers)
    pairs = [_header(pair) for pair in headers]
    if tag is not None:
        pairs.append((TAG_HEADER, _tag_bytes(_text(tag, "tag"))))
    return pairs


def _tag_bytes(tag: str) -> bytes | None:
    if not tag or tag == "*" or "||" in tag or tag != tag.strip():
        raise InvalidValueError(
            f"no filter could name the tag {tag!r:.60}: a tag is not empty or '*', "
            "has no '||', and has no space at either end"
        )
    return _bytes(tag, "tag")


def _header(pair: Any) -> Header:
    if not (type(pair) is tuple or isinstance(pair, tuple | list)) or len(pair) != 2:
        raise wrong_type("each of headers", "a (name, value) pair", pair)
    name, value = pair
    if type(name) is str and type(value) is bytes:
        return pair if type(pair) is tuple else (name, value)
    name = _text(name, "a name in headers")
    try:
        return name, _bytes(value, "")
    except ProducerError:  # only now is it worth making the name
        return name, _bytes(value, f"the value of {name!r} in headers")


def _message(draft: Draft, pairs: list[Header] | None, tag: str | None) -> Message:
    headers = () if pairs is None else tuple(pairs if tag is None else pairs[:-1])
    partition = None if draft.partition < 0 else draft.partition
    return Message(draft.topic, draft.value, draft.key, headers, draft.timestamp_ms, partition, tag)


def _not_unicode(name: str, error: UnicodeEncodeError) -> InvalidValueError:
    return InvalidValueError(f"{name} is not valid Unicode: {error.reason} at {error.start}")
