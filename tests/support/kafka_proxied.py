"""A Kafka cluster that restarts quickly, with a `Proxy` in front of each broker."""

import contextlib
import fcntl
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import maven
from .kafka import KafkaCluster, java
from .kafka_sockets import Proxy

# A killed broker is fenced, and can register again, only when its session has ended.
_QUICK_FAILOVER = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 250}


class ProxiedCluster(KafkaCluster):
    """`target` leads through `proxies`. `address` and the helper methods go around them."""

    def __init__(
        self, directory: Path, brokers: int = 1, settings: Mapping[str, object] = {}
    ) -> None:
        super().__init__(
            directory,
            brokers,
            {**_QUICK_FAILOVER, **settings},
            listeners={"PROXIED": "PLAINTEXT"},
            heap="256m",
            jvm_options=[*maven.LIGHT_JVM, f"-XX:SharedArchiveFile={_class_archive()}"],
        )
        self._stack = contextlib.ExitStack()
        self.proxies = [self._stack.enter_context(Proxy()) for _ in self.brokers]
        for broker, proxy in enumerate(self.proxies):
            proxy.upstream = self.port(broker, "PROXIED")

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self.kill()

    @property
    def target(self) -> str:
        return "kafka://" + ",".join(f"127.0.0.1:{proxy.port}" for proxy in self.proxies)

    def _properties(self, broker: int) -> dict[str, object]:
        self._advertise = {"PROXIED": self.proxies[broker].port}
        return super()._properties(broker)


def _class_archive() -> Path:
    """A cached archive of the classes that a broker loads (AppCDS), which shortens its start."""
    identity = " ".join([*java(), maven.run(["java", "-version"])])
    name = f"kafka-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.jsa"
    archive = maven.cache_directory() / name
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            with tempfile.TemporaryDirectory(dir=archive.parent) as work:
                written = Path(work, name)
                options = [*maven.LIGHT_JVM, f"-XX:ArchiveClassesAtExit={written}"]
                with KafkaCluster(Path(work), heap="256m", jvm_options=options) as cluster:
                    list(cluster.consume(cluster.create_topic("warm")))
                    cluster.stop()
                written.rename(archive)
    return archive
