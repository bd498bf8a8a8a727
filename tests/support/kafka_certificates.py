"""Throwaway certificates, made with the openssl command."""

import subprocess
from pathlib import Path


def issue(
    directory: Path,
    name: str,
    issuer: str | None = None,
    password: str = "",
    *,
    intermediate: bool = False,
) -> None:
    """Write NAME.crt, NAME.key and NAME.pem, which has both. Without an issuer, it is a root CA."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += [
        "-days",
        "2",
        "-subj",
        f"/CN={name}",
        "-keyout",
        f"{name}.key",
        "-out",
        f"{name}.crt",
    ]
    command += ["-passout", f"pass:{password}"] if password else ["-noenc"]
    if issuer:
        command += ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key"]
    if issuer and not intermediate:
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    else:
        command += ["-addext", "keyUsage=keyCertSign", "-addext", "basicConstraints=CA:TRUE"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    parts = (directory / f"{name}.{suffix}" for suffix in ("key", "crt"))
    (directory / f"{name}.pem").write_text("".join(part.read_text() for part in parts))
