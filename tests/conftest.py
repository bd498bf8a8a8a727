from tests.support.kafka import kafka  # noqa: F401
