"""Which cluster a spool belongs to, so that no record goes to one that its producer did not name.

A producer may join if it names an address that is known to be that cluster's, or if the cluster at
its own addresses has that cluster's id. If another cluster takes over the addresses that all the
waiting records were sent to, the spool follows it, as a direct producer would.

A spool is for Kafka or for RocketMQ, for good. The store's format says which.
"""

import fcntl
import os
from collections.abc import Collection
from contextlib import suppress

from attrs import asdict, define

from storage_local import DamageError, StoreError
from storage_local.io.fs import allowed_mode, restrict
from storage_local.log.lock import LOCK_FILE
from storage_local.log.marker import MARKER, ROCKETMQ_SPOOL_FORMAT, SPOOL_FORMAT, mark_as_spool
from storage_local.log.read import typed_errors

from ..kafka.failure import Failure, quoted
from ..net.address import Address
from .backlog import Backlog
from .directory import SpoolDirectory
from .refusals import Refusals
from .upstream import Identity, Upstream

_EXAMPLE = '{"id": TEXT, "addresses": [TEXT], "targets": [[TEXT]]}'
_IDENTIFY_TIMEOUT = 10.0
_KINDS = {SPOOL_FORMAT: "Kafka", ROCKETMQ_SPOOL_FORMAT: "RocketMQ"}


class WrongClusterError(StoreError):
    """The cluster that answers is not the one that these records are for."""


@define
class _State:
    #: None until the cluster has answered.
    id: str | None
    #: Every address that is known to reach it.
    addresses: list[str]
    #: The addresses of each producer whose records may still be waiting.
    targets: list[list[str]]


class Binding:
    def __init__(self, directory: SpoolDirectory, upstream: Upstream) -> None:
        self._directory = directory
        self._upstream = upstream
        self._path = directory.cluster_path
        self._ours = _names(upstream.addresses)
        self._users_lock = -1

    @property
    def cluster_id(self) -> str | None:
        return state.id if (state := self._read()) else None

    @typed_errors
    def join(self, rebind: bool = False) -> None:
        """Become one of the spool's users until `leave`, or raise WrongClusterError.

        With `rebind`, the spool and all its records go to our cluster from now on.
        """
        path = self._directory.users_path
        self._users_lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            # `identify` may take long, so it runs outside the lock.
            if not self._try_to_join(rebind, None):
                self._try_to_join(rebind, self._upstream.identify(_IDENTIFY_TIMEOUT, retry=False))
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        """Stop using the spool. In a forked child, this leaves the parent's lock in place."""
        descriptor, self._users_lock = self._users_lock, -1
        if descriptor >= 0:
            os.close(descriptor)

    def confirm(self, cluster_id: str) -> None:
        """Record that this cluster answers at our addresses, or raise WrongClusterError."""
        with self._directory.store.log.locked():
            state = self._read() or _State(None, self._ours, [self._ours])
            if state.id not in (None, cluster_id):
                if any(set(target).isdisjoint(self._ours) for target in state.targets):
                    raise self._refusal(state, f"is now the cluster {quoted(cluster_id)}")
                state.addresses = sorted({name for target in state.targets for name in target})
            state.id = cluster_id
            self._directory.write_json(self._path, asdict(state))

    def _try_to_join(self, rebind: bool, identity: Identity | Failure | None) -> bool:
        """Join, or return False if that needs our cluster's `identity` and none was given."""
        with self._directory.store.log.locked():
            self._check_kind()
            state, is_alone = self._read(), self._is_alone()
            if rebind and not is_alone:
                raise WrongClusterError(f"stop the producers that use {self._root} first")
            if state is None:
                Refusals(self._root).take_unreported()  # format 1 did not keep count
            if state and state.targets != [self._ours] and is_alone and self._is_empty():
                state.targets = []
            if state is None or rebind or not (state.id or state.targets):
                state = _State(None, [], [])
                self._directory.forget_queue_counts()
            elif set(state.addresses).isdisjoint(self._ours):
                if identity is None:
                    return False
                state.id = self._check_identity(state, identity)
            state.addresses = sorted({*state.addresses, *self._ours})
            if self._ours not in state.targets:
                state.targets.append(self._ours)
            store = self._directory.store
            if mark_as_spool(
                self._directory.fs, self._root, store.layout, self._upstream.spool_format
            ):
                store.log.announce_change()  # a running writer of format 1 then stops
                for name in (MARKER, LOCK_FILE):  # a spool's only files outside its subdirectories
                    with suppress(PermissionError):  # it is another user's
                        restrict(os.path.join(self._root, name), allowed_mode(self._root))
            self._directory.write_json(self._path, asdict(state))
            fcntl.flock(self._users_lock, fcntl.LOCK_SH)
        return True

    def _check_kind(self) -> None:
        marker = self._directory.read_json(os.path.join(self._root, MARKER), "a store's format")
        found = marker["format"] if marker else None
        if found not in _KINDS and self._directory.store.topics():
            found = SPOOL_FORMAT  # spools of format 1 were all for Kafka
        if found in _KINDS and found != self._upstream.spool_format:
            raise WrongClusterError(
                f"the spool {self._root} is for {_KINDS[found]}, and cannot be forwarded to "
                f"{self._upstream.name}: use another directory"
            )

    def _check_identity(self, state: _State, identity: Identity | Failure) -> str:
        if isinstance(identity, Failure):
            raise self._refusal(state, f"may be another ({identity.reason})")
        cluster_id, brokers = identity
        if state.id is None and set(state.addresses).isdisjoint(_names(brokers)):
            raise self._refusal(state, f"is the cluster {quoted(cluster_id)}, which may be another")
        if state.id not in (None, cluster_id):
            raise self._refusal(state, f"is the cluster {quoted(cluster_id)}")
        return cluster_id

    def _refusal(self, state: _State, ours_is: str) -> WrongClusterError:
        owner = "the cluster" if state.id is None else f"the cluster {quoted(state.id)}"
        return WrongClusterError(
            f"the spool {self._root} belongs to {owner} at {quoted(','.join(state.addresses))}, "
            f"and {','.join(self._ours)} {ours_is}: use another directory, or move the spool with "
            "`forebay forward --rebind`"
        )

    @property
    def _root(self) -> str:
        return str(self._directory.store.path)

    def _is_alone(self) -> bool:
        try:
            fcntl.flock(self._users_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._users_lock, fcntl.LOCK_UN)
        return True

    def _is_empty(self) -> bool:
        return not (self._directory.store.waiting_in_journals() or Backlog(self._directory).goal())

    def _read(self) -> _State | None:
        match self._directory.read_json(self._path, _EXAMPLE):
            case None:
                return None
            case {"id": str() | None as cluster_id, "addresses": [*known], "targets": [*targets]}:
                if all(map(_is_names, [known, *targets])):
                    return _State(cluster_id, known, targets)
        raise DamageError(self._path, 0, f"it should hold {_EXAMPLE}")


def _names(addresses: Collection[Address]) -> list[str]:
    return sorted(str(address).lower() for address in addresses)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
