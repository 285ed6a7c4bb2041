import ast
import subprocess
import sys

import pytest

import vramq
from tests.support.site import ROOT

SUPERVISORS_MODULES = [
    "broker/disk.py",
    "broker/limits.py",
    "broker/log_files.py",
    "gpu_worker/output.py",
    "gpu_worker/processes.py",
    "gpu_worker/supervisor.py",
    "gpu_worker/termination.py",
]
LONE_MODULES = [
    "gpu_worker/runner.py",
    "gpu_worker/stand_in.py",
    "gpu_worker/shim/sitecustomize.py",
    "vramq/_in_job.py",
]


@pytest.mark.parametrize("path", SUPERVISORS_MODULES + LONE_MODULES)
def test_what_runs_beside_a_job_uses_only_the_standard_library(path):
    nodes = list(ast.walk(ast.parse((ROOT / path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        is_package = node.module in ("broker", "gpu_worker")
        names += [f"{node.module}.{a.name}" for a in node.names] if is_package else [node.module]
    others = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    allowed = SUPERVISORS_MODULES if path in SUPERVISORS_MODULES else []
    assert {name.replace(".", "/") + ".py" for name in others} <= set(allowed)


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
