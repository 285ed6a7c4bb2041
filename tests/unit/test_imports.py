import ast
import pickle
import subprocess
import sys

import pytest

import vramq
from tests.support.site import ROOT
from vramq.gpu_worker.worker import programs

PROGRAMS = [
    name for name in programs.FILES if name.startswith("gpu_worker") and name.endswith(".py")
]
# These run under the job's own interpreter, where the name `vramq` belongs to the job.
LOADED_BY_PATH = [
    *(f"gpu_worker/job/{name}.py" for name in ("runner", "call_pickles", "spawned_main")),
    *(f"broker/host/{name}.py" for name in ("disk", "credentials")),
    "gpu_worker/job/shim/sitecustomize.py",
]


def test_what_runs_beside_a_job_needs_only_its_copy_and_the_standard_library(tmp_path):
    copy = programs.Programs(tmp_path)
    copy.path("")
    names = [f"vramq.{name[:-3].replace('/', '.')}" for name in PROGRAMS if "shim" not in name]
    (copy.root / "vramq/_in_job.py").write_bytes((ROOT / "vramq/_in_job.py").read_bytes())
    names.append("vramq._in_job")
    code = f"import sys; sys.path.append({str(copy.root)!r}); import {', '.join(names)}"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)


def test_the_launcher_of_batch_scripts_needs_no_other_package():
    code = f"import sys; sys.path.append({str(ROOT)!r}); import vramq.slurm.batch"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)


@pytest.mark.parametrize("path", LOADED_BY_PATH)
def test_what_a_jobs_interpreter_loads_uses_only_the_standard_library(path):
    nodes = list(ast.walk(ast.parse((ROOT / "vramq" / path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    others = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    # The submitter's Python has pickled the call with the same library.
    assert others == ({"cloudpickle"} if path.endswith("call_pickles.py") else set())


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


# The stored arguments and results of an Executor's calls may name any of these.
PICKLED_AS = {
    "vramq._in_job": "progress report should_stop warm",
    "vramq.broker.errors": "BrokerError Error InputError JobError OutageError UnknownJobError",
    "vramq.broker.job_info": "JobInfo JobList",
    "vramq.client.api": "Client Job",
    "vramq.client.async_api": "AsyncClient",
    "vramq.client.calls": "Call",
    "vramq.client.executor": "Executor",
    "vramq.scheduler.environment.episode": "SchedulingEnv",
}


def test_the_public_names_load_from_the_pickles_of_earlier_releases():
    loaded = {
        name: pickle.loads(f"c{module}\n{name}\n.".encode())
        for module, names in PICKLED_AS.items()
        for name in names.split()
    }
    assert [loaded[name] for name in vramq.__all__] == [getattr(vramq, n) for n in vramq.__all__]
