"""Every public name, argument, option, metric, flag and JSON field.

A line of surface.txt may be added, never removed. `python -m tests.released.test_surface`
prints today's.
"""

import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

from click.testing import CliRunner

from sdk import Producer, cli
from sdk.config.build import OPTIONS
from sdk.prometheus import ProducerCollector
from sdk.testing import plugin
from storage_local.records.header import BatchHeader
from storage_local.topics import SETTINGS
from tests.support.kafka_fake import FakeKafka

MODULES = (
    "sdk", "sdk.prometheus", "sdk.routing", "sdk.testing", "sdk.transport.rocketmq",
    "storage_local",
)  # fmt: skip
PROTOCOLS = ("__enter__", "__aenter__", "__await__", "__iter__")
JSON_OUTPUTS = (
    "consume DIR t", "query DIR t k", "release DIR", "transactions DIR", "dump DIR t --records",
    "dump DIR t --indexes", "topics DIR", "topics DIR t", "topics DIR --apply-retention",
    "verify DIR",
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
        is_public = member in PROTOCOLS or not member.startswith("_")
        if is_public and is_ours(owner) and (owner is cls or not bases):
            value = getattr(cls, member)
            is_method = callable(value) and member not in PROTOCOLS
            yield f"{name}.{member}{arguments(value) if is_method else ''}"
    for member in sorted(instance_attributes(cls) - set(dir(cls))):
        yield f"{name}.{member}"


def instance_attributes(cls):
    """Those that only a constructor or an annotation names."""
    names = set()
    for owner in filter(is_ours, cls.__mro__):
        names.update(inspect.get_annotations(owner))
        if inspect.isfunction(constructor := vars(owner).get("__init__")):
            names.update(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(constructor)))
    return {name for name in names if not name.startswith("_")}


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(full_name, value)
            else:
                yield full_name + (arguments(value) if callable(value) else "")
    _, *header_fields = members("storage_local.StoredBatch.header", BatchHeader)
    yield from header_fields
    yield from (f"topic setting {name}" for name in SETTINGS)
    for name, value in vars(plugin).items():
        if inspect.isgeneratorfunction(inspect.unwrap(value)):
            yield f"pytest fixture {name}"
    for name, option in OPTIONS.items():
        if option.type is not None:  # or it is known only so as to be refused by name
            yield f"option {name}={option.default!r}"


def metrics(spool):
    with FakeKafka() as kafka, Producer(kafka.target) as direct:
        with Producer(kafka.target, spool=spool) as spooled:
            yield from (f"metric {name}" for name in direct.metrics() | spooled.metrics())
        for family in ProducerCollector({"a": direct, "b": spooled}).collect():
            yield f"prometheus {family.type} {family.name} {' '.join(family.samples[0].labels)}"


def flags():
    commands = [cli.forebay.get_command(None, name) for name in cli.forebay.list_commands(None)]
    for command in (cli.forebay, *commands):
        prefix = ["forebay"] if command is cli.forebay else ["forebay", command.name]
        for parameter in command.params:
            is_flag = parameter.param_type_name == "option"
            yield " ".join(prefix + (parameter.opts if is_flag else [parameter.name.upper()]))


def json_fields(directory):
    stores = f"{directory}/partitioned", f"commitlog:{directory}/commitlog"
    for store in stores:
        with Producer(store, batching=False) as producer:
            for _ in range(3):  # enough for an entry in a sparse index
                producer.send("t", bytes(8192), key=b"k")
            producer.send_half("t", b"undecided")
    for line in JSON_OUTPUTS:
        fields = {field for store in stores for row in json_rows(line, store) for field in row}
        yield from (f"forebay {line} --json gives {field}" for field in sorted(fields))


def json_rows(line, store):
    words = [store if word == "DIR" else word for word in line.split()]
    printed = CliRunner().invoke(cli.forebay, [*words, "--json"], catch_exceptions=False).stdout
    return map(json.loads, printed.splitlines())


def surface():
    with tempfile.TemporaryDirectory() as spool, tempfile.TemporaryDirectory() as store:
        return [*python_names(), *metrics(spool), *flags(), *json_fields(store)]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
