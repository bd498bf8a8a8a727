"""Each way of installing runs the main job outside the checkout, in an empty environment.

These need a package index. FOREBAY_TEST_PYTHON names another interpreter to install into.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PYTHON = os.environ.get("FOREBAY_TEST_PYTHON", sys.executable)


def run(*command, cwd, stdin="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """`build` makes the wheel from the sdist, so a file missing from either shows."""
    directory = tmp_path_factory.mktemp("build")
    run("git", "clone", "-q", ROOT, "source", cwd=directory)
    run(PYTHON, "-m", "venv", "venv", cwd=directory)
    run("venv/bin/pip", "install", "-q", "build", cwd=directory)
    run("venv/bin/python", "-m", "build", "--outdir", ".", "source", cwd=directory)
    return {
        "wheel": next(directory.glob("*.whl")),
        "sdist": next(directory.glob("*.tar.gz")),
        "git": f"git+file://{directory}/source",
    }


@pytest.mark.parametrize(
    ("kind", "path"),
    [("wheel", "compiled"), ("sdist", "compiled"), ("git", "compiled"), ("sdist", "interpreted")],
)
def test_the_main_job_runs_after_installing(distributions, tmp_path, kind, path):
    compiler = {} if path == "compiled" else {"CC": "/no/such/compiler"}
    run(PYTHON, "-m", "venv", "venv", cwd=tmp_path)
    install = ["venv/bin/pip", "install", "-q", "--no-cache-dir", distributions[kind]]
    run(*install, cwd=tmp_path, **compiler)
    assert f"({path})" in run("venv/bin/forebay", "--version", cwd=tmp_path)
    run("venv/bin/forebay", "produce", "data", "logs", cwd=tmp_path, stdin="a\nb\n")
    assert run("venv/bin/forebay", "consume", "data", "logs", cwd=tmp_path) == "a\nb\n"
    for example in ("log_pipeline.py", "survive_kill.py"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    assert "262,144" in run("venv/bin/python", "log_pipeline.py", cwd=tmp_path)
    assert "10,000 of 10,000" in run("venv/bin/python", "survive_kill.py", cwd=tmp_path)
