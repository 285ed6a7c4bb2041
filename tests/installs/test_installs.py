"""vramq as it is installed, run from a folder outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.support.site import ROOT

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree, without what git ignores."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        run(*git, *words, cwd=clone)
    return clone


@pytest.fixture
def fresh_machine(tmp_path):
    """The variables of an account with no vramq, and on most machines no Redis."""
    folders = {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("DATA", "STATE")}
    return os.environ | folders | {"PATH": "/usr/bin:/bin", "VRAMQ_FLOWER_PORT": "0"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_job(clone, fresh_machine, tmp_path, source):
    requirement = f"git+file://{clone}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path / "dist", clone)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    venv.create(tmp_path / "venv", with_pip=True)
    bin = tmp_path / "venv" / "bin"
    run(bin / "pip", "install", requirement)
    shutil.rmtree(clone)

    there = {"env": fresh_machine | {"PATH": f"{bin}:/usr/bin:/bin"}, "cwd": tmp_path}
    call = "import vramq; print(vramq.Client().call('math:sqrt', [9], gpus=0).result(60))"
    try:
        assert run("submit", "--gpus", "0", "--follow", "--", "echo", "hi", **there) == "hi\n"
        assert run("python", "-c", call, **there) == "3.0\n"
    finally:
        run("vramq", "down", "--kill", **there)


def test_make_demo(clone, fresh_machine):
    try:
        python = os.path.realpath(sys.executable)
        output = run("make", "demo", f"PYTHON={python}", env=fresh_machine, cwd=clone)
    finally:
        run(clone / ".venv" / "bin" / "vramq", "down", "--kill", env=fresh_machine)
    assert output.count(" complete ") == 12
    assert "submit --vram 8G" in output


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
