"""A compiled leaf shadows its Python twin on import, so tests load the twin by its path."""

from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest


@cache
def python_twin(module):
    path = Path(module.__file__).with_name(module.__name__.rpartition(".")[2] + ".py")
    spec = spec_from_file_location(module.__name__, path)
    twin = module_from_spec(spec)
    spec.loader.exec_module(twin)
    return twin


def needs_compiled(module):
    return pytest.mark.skipif(module.__file__.endswith(".py"), reason="nothing is compiled")


def each_twin(argument, module):
    """Run a test with the Python twin, and with the compiled one."""
    twins = [
        pytest.param(python_twin(module), id="python"),
        pytest.param(module, id="compiled", marks=needs_compiled(module)),
    ]
    return pytest.mark.parametrize(argument, twins)
