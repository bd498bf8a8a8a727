"""Every public name, argument, option and flag. A line of surface.txt may be added, never removed.

`python -m tests.released.test_surface` prints today's.
"""

import enum
import importlib
import inspect
from pathlib import Path

from sdk import Producer, cli
from sdk.config.build import OPTIONS
from sdk.testing import MemoryTarget

MODULES = (
    "sdk", "sdk.prometheus", "sdk.routing", "sdk.testing", "sdk.transport.rocketmq",
    "storage_local",
)  # fmt: skip


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("sdk", "storage_local")


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    shown = [
        parameter.replace(annotation=parameter.empty, default=plain(parameter.default))
        for parameter in parameters
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return str(inspect.Signature(shown))


def plain(default):
    is_literal = default is None or isinstance(default, int | float | str | tuple)
    return default if is_literal or default is inspect.Parameter.empty else ...


def members(name, cls):
    errors = (base.__name__ for base in cls.__mro__[1:] if issubclass(base, Exception))
    bases = [base for base in errors if base not in ("Exception", "InvalidValueError")]
    yield f"{name} is a {', '.join(bases)}" if bases else name
    made_by_users = name.endswith(("Producer", "Handler", "Collector", "Target", "Cluster"))
    if made_by_users or (".routing." in name and "__init__" in vars(cls)):
        yield name + arguments(cls.__init__)
    for member in dir(cls):
        owner = next((base for base in cls.__mro__ if member in vars(base)), cls)
        if not member.startswith("_") and is_ours(owner) and (owner is cls or not bases):
            value = getattr(cls, member)
            is_method = callable(value) and not isinstance(value, enum.Enum)
            yield f"{name}.{member}{arguments(value) if is_method else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(full_name, value)
            else:
                yield full_name + (arguments(value) if callable(value) else "")
    for name, option in OPTIONS.items():
        yield f"option {name}={option.default!r}"
    with Producer(MemoryTarget()) as producer:
        yield from (f"metric {name}" for name in producer.metrics())
    for name in cli.forebay.list_commands(None):
        for parameter in cli.forebay.get_command(None, name).params:
            is_flag = parameter.param_type_name == "option"
            spellings = parameter.opts if is_flag else [parameter.name.upper()]
            yield " ".join(["forebay", name, *spellings])


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
