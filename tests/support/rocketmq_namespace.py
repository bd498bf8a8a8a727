"""Run a command in a network namespace of its own, where loopback is the only interface.

A RocketMQ broker's replication port ignores `bindAddress` and listens on every interface, so real
brokers are started nowhere else. A user namespace comes with it, so root is not needed.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

_ENTERED = "FOREBAY_NETWORK_NAMESPACE"
_UNSHARE = ("unshare", "--map-root-user", "--net")
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 0x1
_IFREQ = struct.Struct("16sh22x")


def isolated(command: Sequence[str]) -> list[str]:
    """The command line that runs `command` in a new namespace."""
    return [*_UNSHARE, sys.executable, __file__, *command]


def why_unavailable() -> str | None:
    if not shutil.which("unshare"):
        return "not on PATH: unshare"
    tried = subprocess.run(isolated(["true"]), capture_output=True, text=True)
    return f"cannot make a network namespace: {tried.stderr.strip()}" if tried.returncode else None


def inside() -> bool:
    """True in a namespace that `isolated` made, as long as only loopback is up."""
    if _ENTERED not in os.environ:
        return False
    return [name for _, name in socket.if_nameindex() if _ioctl(_GET_FLAGS, name) & _UP] == ["lo"]


def _ioctl(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket() as sock:
        reply = fcntl.ioctl(sock, request, _IFREQ.pack(interface.encode(), flags))
    return int(_IFREQ.unpack(reply)[1])


if __name__ == "__main__":
    _ioctl(_SET_FLAGS, "lo", _UP)
    os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, _ENTERED: "1"})
