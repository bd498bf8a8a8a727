"""From the user's `target` to its transport. Each kind's code is imported only when it is used."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import evolve

from storage_local import CodecError
from storage_local.io.paths import explain_address
from storage_local.records.codecs import get_codec
from storage_local.records.header import load_crc32c

from ..config.producer import Config
from ..errors import InvalidTypeError, InvalidValueError, TargetError, wrong_type
from .base import SharedTarget, Transport

Target = str | os.PathLike[str] | SharedTarget

_FORMS = "a directory, commitlog:PATH, kafka://host:port or rocketmq://host:port"
CLUSTER_SCHEMES = "kafka://", "rocketmq://"
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})")


def transport_opener(target: Target | Transport, config: Config) -> Callable[[], Transport]:
    """Check the target, and return what opens it. That still works after a fork or a chdir."""
    load_crc32c()  # here, because an import on the sender would wait for the GIL at every file
    check_codec(config)
    if config.kafka.transactional_id is not None:
        _check_transactions(target, config)
    if isinstance(target, SharedTarget):
        return partial(target.connect, _without_files(config))
    if config.kafka.spool is not None:
        return _spool_opener(target, os.fsdecode(config.kafka.spool), config)
    if isinstance(target, Transport):
        return lambda: target
    if isinstance(target, Mapping):  # as confluent-kafka's constructor takes
        raise InvalidTypeError("target cannot be a config: use from_config(None, config)")
    if not isinstance(target, str | os.PathLike):
        raise wrong_type("target", _FORMS, target)
    if not isinstance(target, str):
        return partial(_open_local, _directory(os.fsdecode(target)), config, None)
    scheme, _, rest = target.partition("://")
    if scheme == "kafka":
        return partial(_open_kafka, parse_addresses(rest), config)
    if scheme == "rocketmq":
        return partial(_open_rocketmq, parse_addresses(rest), config)
    if target.startswith("commitlog:"):
        path = target.removeprefix("commitlog:")
        return partial(_open_local, _directory(path), config, "commitlog")
    if rest and scheme.isalnum() and scheme.lower() not in ("kafka", "rocketmq"):
        raise InvalidValueError(f"target has the unknown scheme {scheme!r}: use {_FORMS}")
    return partial(_open_local, _directory(target), config, None)


def absolute(target: Target) -> Target:
    """Spell a valid target so that it means the same after a chdir."""
    if isinstance(target, os.PathLike):
        return _directory(os.fsdecode(target))
    if not isinstance(target, str) or target.startswith(CLUSTER_SCHEMES):
        return target
    path = target.removeprefix("commitlog:")
    return target.removesuffix(path) + _directory(path)


def check_codec(config: Config) -> None:
    try:
        get_codec(config.compression_type or "none")
    except CodecError as error:
        raise InvalidValueError(f"compression_type: {error}") from None


def parse_addresses(listed: str) -> list[tuple[str, int]]:
    """Split host:port pairs at Kafka's commas, or at RocketMQ's semicolons."""
    if "@" in listed:  # the text is left out of the error, since it may hold a password
        raise InvalidValueError("target cannot hold a user name or password: pass them as options")
    addresses = []
    for address in re.split("[,;]", listed.removesuffix("/")):
        match = _ADDRESS.fullmatch(address.strip())
        if not match or not 0 < int(match[3]) < 65536:
            raise InvalidValueError(f"target needs addresses as host:port, not {address!r}")
        addresses.append((match[1] or match[2], int(match[3])))
    return addresses


def _check_transactions(target: object, config: Config) -> None:
    if config.kafka.spool is not None:
        raise InvalidValueError(
            "transactional_id cannot be used with spool: a transaction needs the cluster's "
            "answers before it can commit"
        )
    is_kafka = isinstance(target, str) and target.startswith("kafka://")
    if isinstance(target, str | os.PathLike) and not is_kafka:
        raise InvalidValueError(
            "transactional_id needs a kafka:// target: a directory and RocketMQ have only half "
            "messages (send_half)"
        )


def _without_files(config: Config) -> Config:
    """Fit a production config to a test's machine, which has no spool and no certificates."""
    kafka = config.kafka
    unused: dict[str, Any] = {"spool": None, "https_ca_location": None, "https_ca_pem": None}
    if kafka.security_protocol.endswith("SSL"):  # otherwise they stay, to be refused
        unused |= dict.fromkeys(kafka.given("ssl_"))
    return evolve(config, kafka=evolve(kafka, **unused))


def _spool_opener(target: object, path: str, config: Config) -> Callable[[], Transport]:
    if not (isinstance(target, str) and target.startswith(CLUSTER_SCHEMES)):
        problem = isinstance(target, str | os.PathLike) and explain_address(os.fsdecode(target))
        hint = f". This one {problem}" if problem and "://" in problem else ""
        raise InvalidValueError(f"spool needs a kafka:// or rocketmq:// target{hint}")
    if not path or "\0" in path:
        raise InvalidValueError(f"spool must be a directory, not {path!r}")
    if problem := explain_address(path):
        raise InvalidValueError(f"spool must be a directory, not a cluster. It {problem}")
    if config.store.retention_bytes is not None or config.store.retention_ms is not None:
        raise InvalidValueError("a spool has no retention options: set spool_max_bytes instead")
    scheme, _, rest = target.partition("://")
    return partial(_open_spool, parse_addresses(rest), _directory(path), config, scheme)


def _directory(path: str) -> str:
    if not path or "\0" in path:
        raise InvalidValueError(f"target must be {_FORMS}, not {path!r}")
    if problem := explain_address(path):
        raise InvalidValueError(f"target {problem}")
    return os.path.realpath(os.path.expanduser(path))


def _open_local(path: str, config: Config, layout: str | None) -> Transport:
    from storage_local.forwarding import is_spool

    from .local import LocalTransport

    if is_spool(path):
        raise TargetError(
            f"{path} is a spool, so records in it would be sent to a cluster and deleted: use "
            "another directory, or give this one as spool= with a kafka:// or rocketmq:// target"
        )
    return LocalTransport(path, config, layout)


def _open_kafka(addresses: list[tuple[str, int]], config: Config) -> Transport:
    from .kafka.transport import KafkaTransport

    return KafkaTransport(addresses, config)


def _open_spool(
    addresses: list[tuple[str, int]], path: str, config: Config, scheme: str
) -> Transport:
    from .spool.transport import SpoolTransport

    return SpoolTransport(addresses, path, config, scheme)


def _open_rocketmq(addresses: list[tuple[str, int]], config: Config) -> Transport:
    from .rocketmq.transport import RocketMQTransport

    return RocketMQTransport(addresses, config)
