"""vramq as it is installed, run from a folder outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest

from tests.manual.served import MANUAL, read_served
from tests.support import conda
from tests.support.processes import run
from tests.support.site import JOBS, ROOT

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]


TAKEN_NAMES = """
import importlib.util
specs = map(importlib.util.find_spec, ["broker", "scheduler", "gpu_worker", "cli", "tests"])
print([spec.name for spec in specs if spec and spec.origin])
"""


def runs_a_projects_jobs(bin, fresh_machine, folder):
    """The project has modules that are named like ours."""
    shutil.copytree(JOBS / "project", folder)
    there = {"env": fresh_machine | {"PATH": f"{bin}:/usr/bin:/bin"}, "cwd": folder}
    assert run("python", "-I", "-c", TAKEN_NAMES, **there) == "[]\n"
    # A clone in the current folder must not hide the installed package.
    (folder / "vramq").mkdir()
    try:
        assert run("submit", "--gpus", "0", "--follow", "--", "echo", "hi", **there) == "hi\n"
        assert run("python", "cli.py", **there) == "3.0 theirs 10 10 timed out\n"
        status = json.loads(run("vramq", "status", "--json", **there))
        assert "</html>" in run("curl", "-sf", "--noproxy", "*", f"{status['flower_url']}/gpus")
        assert set(read_served(status["flower_url"])) >= MANUAL
        assert run("vramq", "why", "1", **there) == "Job 1 (echo) completed.\n"
        run("vramq", "doctor", **there)
    finally:
        run("vramq", "down", "--kill", **there)


@pytest.mark.parametrize(
    "source",
    [
        "wheel",
        *(pytest.param(each, marks=pytest.mark.release) for each in ("sdist", "editable", "git")),
    ],
)
def test_an_install_runs_jobs_and_takes_only_its_own_name(clone, fresh_machine, tmp_path, source):
    requirement = {"git": [f"git+file://{clone}"], "editable": ["--editable", clone]}.get(source)
    if not requirement:
        run(sys.executable, "-m", "build", f"--{source}", "--outdir", tmp_path / "dist", clone)
        requirement = [*(tmp_path / "dist").iterdir()]
    venv.create(tmp_path / "venv", with_pip=True)
    run(tmp_path / "venv/bin/pip", "install", *requirement)
    if source != "editable":
        shutil.rmtree(clone)
    runs_a_projects_jobs(tmp_path / "venv/bin", fresh_machine, tmp_path / "project")


def lowest_versions():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [each.replace(">=", "==") for each in dependencies]


@pytest.mark.release
@pytest.mark.parametrize(
    ("python", "pins"),
    [
        pytest.param("3.10", [], id="oldest Python"),
        pytest.param("3.14", [], id="newest Python"),
        pytest.param("3.10", lowest_versions(), id="lowest dependencies"),
    ],
)
def test_the_versions_that_we_allow_work(clone, fresh_machine, tmp_path, python, pins):
    bin = conda.install(f"python={python}", tmp_path / "conda") / "bin"
    run(bin / "python", "-m", "ensurepip")
    run(bin / "python", "-m", "pip", "install", clone, *pins)
    runs_a_projects_jobs(bin, fresh_machine, tmp_path / "project")


@pytest.mark.release
def test_make_demo(clone, fresh_machine):
    try:
        python = os.path.realpath(sys.executable)
        output = run("make", "demo", f"PYTHON={python}", env=fresh_machine, cwd=clone)
    finally:
        run(clone / ".venv" / "bin" / "vramq", "down", "--kill", env=fresh_machine)
    assert output.count(" complete ") == 12
    assert "submit --vram 8G" in output


@pytest.mark.release
def test_the_environment_is_served_to_openenvs_own_client(clone, fresh_machine, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    bin = tmp_path / "venv" / "bin"
    run(bin / "pip", "install", "--no-compile", f"{clone}[openenv]")
    serve = [bin / "vramq", "scenarios", "--serve", "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True, env=fresh_machine) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            agent = [bin / "python", clone / "examples" / "agent.py"]
            served = run(*agent, url, env=fresh_machine | {"NO_PROXY": "127.0.0.1"})
        finally:
            server.terminate()
    assert served.startswith("Score 0.")
    assert served == run(*agent)
