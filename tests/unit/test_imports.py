import ast
import subprocess
import sys

import pytest

import vramq
from tests.support.site import ROOT


@pytest.mark.parametrize(
    "path",
    [
        "gpu_worker/supervisor.py",
        "gpu_worker/runner.py",
        "gpu_worker/stand_in.py",
        "gpu_worker/shim/sitecustomize.py",
        "vramq/_in_job.py",
    ],
)
def test_what_runs_beside_a_job_uses_only_the_standard_library(path):
    nodes = list(ast.walk(ast.parse((ROOT / path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


@pytest.mark.parametrize(
    "arguments", [["-c", "import vramq"], ["-m", "vramq", "-h"], ["-m", "vramq", "submit", "-h"]]
)
def test_nothing_heavy_is_loaded(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "vramq" in loaded
    assert not loaded & {"redis", "pydantic", "celery", "rich"}


def test_the_public_names():
    assert all(getattr(vramq, name) for name in vramq.__all__)
    for error in (vramq.InputError, vramq.BrokerError, vramq.JobError):
        assert issubclass(error, vramq.Error)
