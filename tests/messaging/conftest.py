from functools import partial

import pytest

from sdk import Producer
from tests.store.conftest import layout, path, reopen, store  # noqa: F401


@pytest.fixture
def target(path, layout):  # noqa: F811
    return f"commitlog:{path}" if layout == "commitlog" else str(path)


@pytest.fixture
def new_producer(target):
    return partial(Producer, target)
