"""The pytest plugin. Installing the package registers it."""

from collections.abc import Iterator

import pytest

from .targets import MemoryKafka, MemoryTarget


@pytest.fixture
def memory_target() -> Iterator[MemoryTarget]:
    """A fresh sdk.testing.MemoryTarget. Producers left open on it are closed after the test."""
    with MemoryTarget() as target:
        yield target


@pytest.fixture
def memory_kafka() -> Iterator[MemoryKafka]:
    """A fresh sdk.testing.MemoryKafka. Producers left open on it are closed after the test."""
    with MemoryKafka() as target:
        yield target
