import ast
import subprocess
import sys

import pytest

import vramq
from tests.support.site import ROOT
from vramq.gpu_worker.worker import programs

SUPERVISORS_MODULES = [name for name in programs.FILES if name.endswith(".py")]
LONE_MODULES = ["runner.py", "stand_in.py", "sitecustomize.py", "_in_job.py"]


@pytest.mark.parametrize("path", [*SUPERVISORS_MODULES, "_in_job.py"])
def test_what_runs_beside_a_job_uses_only_the_standard_library(path):
    nodes = list(ast.walk(ast.parse((ROOT / "vramq" / path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        is_package = node.module in ("vramq.broker", "vramq.gpu_worker.job")
        names += [f"{node.module}.{a.name}" for a in node.names] if is_package else [node.module]
    others = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    if path.endswith("pickle_runner.py"):
        # This one runs in the submitter's Python, which has pickled the call with the same library.
        others.remove("cloudpickle")
    allowed = (
        [] if path.endswith(tuple(LONE_MODULES)) else [f"vramq/{m}" for m in SUPERVISORS_MODULES]
    )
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
