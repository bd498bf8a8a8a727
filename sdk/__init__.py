"""Forebay: a producer for an embedded log, Kafka and RocketMQ."""

from .delivery import Delivery
from .errors import (
    BufferFullError,
    DeliveryError,
    DeliveryTimeoutError,
    Outcome,
    ProducerClosedError,
    ProducerError,
    RecordTooLargeError,
    TargetError,
    UndeliveredError,
    WaitTimeoutError,
)
from .message import Message
from .producer import Producer
from .receipt import Receipt
from .transactions import HalfMessage

__all__ = [
    "BufferFullError",
    "Delivery",
    "DeliveryError",
    "DeliveryTimeoutError",
    "HalfMessage",
    "Message",
    "Outcome",
    "Producer",
    "ProducerClosedError",
    "ProducerError",
    "Receipt",
    "RecordTooLargeError",
    "TargetError",
    "UndeliveredError",
    "WaitTimeoutError",
]
