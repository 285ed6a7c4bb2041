"""The last release is upgraded in place, under running, waiting and ended jobs."""

import contextlib
import os
import shlex
import subprocess
import venv

import pytest

from tests.support.processes import run, until
from tests.support.site import ROOT, Site

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]

RELEASE = "03b859b"
# After the upgrade, each running job starts a new process, which loads our files by their paths.
PROJECT = {
    "code.sh": "echo submitted\n",
    "version.py": "print('submitted')\n",
    "run.sh": "echo $$ >> starts; until [ -e go ]; do sleep 0.1; done\n"
    "python version.py; bash code.sh\n",
    "work.py": """
import multiprocessing, os, time

def late_square(number):
    print(os.getpid(), file=open("starts", "a"), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(pow, [number, 2])
""",
}
SUBMIT = """
import vramq, work
client = vramq.Client()
client.call("math:sqrt", [9], gpus=0).wait()
client.submit(["sh", "-c", "echo early; exit 3"], gpus=0).wait()
client.submit(["true"], group="g", begin="1h").cancel()
for _ in ("running", "waiting"):
    client.submit(["bash", "run.sh"], snapshot=True, vram="12G")
    client.call(work.late_square, [7], vram="12G")
"""
RESULTS = "import vramq; print(*(vramq.Client().job(id).result() for id in (1, 5, 7)))"


@pytest.fixture
def old_release(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip("this shallow clone lacks the last release")
    run("git", "archive", "--output", tmp_path / "release.tar", RELEASE, cwd=ROOT)
    venv.create(tmp_path / "venv", with_pip=True)
    bin = tmp_path / "venv" / "bin"
    run(bin / "pip", "install", tmp_path / "release.tar")
    with contextlib.closing(
        Site(tmp_path / "site", bin=bin, PATH=f"{bin}:{os.environ['PATH']}")
    ) as site:
        yield site
        (site.folder / "go").touch()


@pytest.mark.parametrize("stopped", [True, False], ids=["after down", "under live daemons"])
def test_an_upgrade_keeps_every_job_whole(old_release, clone, stopped):
    site, starts = old_release, old_release.folder / "starts"
    there = {"env": os.environ | site.variables, "cwd": site.folder}
    for name, text in (PROJECT | {".gitignore": "home\n"}).items():
        (site.folder / name).write_text(text)
    run("git", "init", **there)
    site.up(cards="1x24G")
    unit = site.run("service", "--user").stdout
    run("python", "-c", SUBMIT, **there)
    until(lambda: starts.exists() and len(starts.read_text().split()) == 2)
    for name in ("code.sh", "version.py"):
        (site.folder / name).write_text(PROJECT[name].replace("submitted", "edited"))
    before = site.json("ls", "--all")

    if stopped:
        site.run("down")
    run("pip", "install", clone, **there)
    assert "0.2.0" not in site.run("--version").stdout
    # The unit that the old release wrote restarts the daemons.
    lines = dict(line.split("=", 1) for line in unit.splitlines() if line.startswith("Exec"))
    for command in (lines["ExecStop"], lines["ExecStart"]):
        run(*shlex.split(command), **there)

    # A later release may add fields.
    after = site.json("ls", "--all")
    assert [{name: job[name] for name in before[0]} for job in after] == before
    assert site.run("why", 3).stdout.startswith("Job 3 (true) was cancelled by ")
    assert "No job of that group has failed" in site.run("retry", "--group", "g").stderr
    (site.folder / "go").touch()
    site.run("wait", "4-7", "--timeout", "120s")
    assert [job["attempts"] for job in site.json("ls", "--all")] == [1, 1, 0, 1, 1, 1, 1]
    assert len(starts.read_text().split()) == 4
    assert [site.run("logs", id).stdout for id in (2, 4, 6)] == [
        "early\n",
        *["submitted\n" * 2] * 2,
    ]
    assert run("python", "-c", RESULTS, **there) == "3.0 49 49\n"
