import pytest

from tests.support.kafka_fake import FakeKafka


@pytest.fixture
def fake():
    with FakeKafka() as fake:
        yield fake
