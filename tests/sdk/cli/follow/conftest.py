import subprocess
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "app.log"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def birth_times(tmp_path):
    if sys.platform == "linux" and not int(subprocess.check_output(["stat", "-c%W", tmp_path])):
        pytest.skip("the file system keeps no birth times")


@pytest.fixture
def age(monkeypatch):
    """Make every file look as if it last changed so many seconds ago. At first that is 0."""
    ages = SimpleNamespace(seconds=0.0)
    for module in ("rotation", "tracker", "job"):
        monkeypatch.setattr(f"sdk.cli.follow.{module}.quiet_seconds", lambda _: ages.seconds)
    return lambda seconds: setattr(ages, "seconds", seconds)
