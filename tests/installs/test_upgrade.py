"""An earlier release is upgraded in place, under running, waiting and ended jobs."""

import contextlib
import os
import shlex

import pytest

from tests.support import releases
from tests.support.processes import alive, run, until
from tests.support.site import Site

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]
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


class OldQueue:
    """A queue with three ended jobs, and a snapshot job and a call that run and that wait."""

    def __init__(self, site):
        self.site, self._starts = site, site.folder / "starts"
        self.there = {"env": os.environ | site.variables, "cwd": site.folder}
        for name, text in (PROJECT | {".gitignore": "home\n"}).items():
            (site.folder / name).write_text(text)
        run("git", "init", **self.there)
        site.up(cards="1x24G")
        self.unit = site.run("service", "--user").stdout
        run("python", "-c", SUBMIT, **self.there)
        until(lambda: self.starts() == 2)
        for name in ("code.sh", "version.py"):
            (site.folder / name).write_text(PROJECT[name].replace("submitted", "edited"))

    def starts(self):
        return len(self._starts.read_text().split()) if self._starts.exists() else 0

    def check_that_all_goes_on(self):
        site = self.site
        assert site.run("why", 3).stdout.startswith("Job 3 (true) was cancelled by ")
        assert "No job of that group has failed" in site.run("retry", "--group", "g").stderr
        (site.folder / "go").touch()
        site.run("wait", "4-7", "--timeout", "120s")
        assert [job["attempts"] for job in site.json("ls", "--all")][:7] == [1, 1, 0, 1, 1, 1, 1]
        assert self.starts() == 4
        logs = [site.run("logs", id).stdout for id in (2, 4, 6)]
        assert logs == ["early\n", *["submitted\n" * 2] * 2]
        assert run("python", "-c", RESULTS, **self.there) == "3.0 49 49\n"


@pytest.fixture
def old_queue(request, tmp_path):
    bin = releases.install(request.param, tmp_path / "venv")
    with contextlib.closing(
        Site(tmp_path / "site", bin=bin, PATH=f"{bin}:{os.environ['PATH']}")
    ) as site:
        yield OldQueue(site)
        (site.folder / "go").touch()


@pytest.mark.parametrize("old_queue", ["0.3.0"], indirect=True)
@pytest.mark.parametrize(
    "how",
    [
        "under live daemons",
        *(
            pytest.param(each, marks=pytest.mark.release)
            for each in ("after down", "by the old unit")
        ),
    ],
)
def test_an_upgrade_keeps_every_job_whole(old_queue, clone, how):
    site, there = old_queue.site, old_queue.there
    before = site.json("ls", "--all")
    if how == "after down":
        site.run("down")
    run("pip", "install", clone, **there)
    assert "0.3.0" not in site.run("--version").stdout

    if how == "by the old unit":
        lines = (line for line in old_queue.unit.splitlines() if line.startswith("Exec"))
        commands = dict(line.split("=", 1) for line in lines)
        for name in ("ExecStop", "ExecStart"):
            run(*shlex.split(commands[name]), **there)
    else:
        assert "The store is migrated" in site.run("up", "--no-flower").stdout
    # A later release may add fields.
    after = site.json("ls", "--all")
    assert [{name: job[name] for name in before[0]} for job in after] == before
    old_queue.check_that_all_goes_on()


WARM = """
import os, vramq

@vramq.warm(setup=dict)
def pid(state):
    return os.getpid()
"""


@pytest.mark.parametrize("old_queue", ["0.3.0"], indirect=True)
@pytest.mark.release
def test_a_warm_process_is_replaced_without_its_long_grace(old_queue, clone):
    site, there = old_queue.site, old_queue.there
    (site.folder / "serving.py").write_text(WARM)
    call = (
        "import vramq, serving; print(vramq.Client().call(serving.pid, gpus=0, cpus=0.1).result())"
    )
    old = int(run("python", "-c", call, **there))
    run("pip", "install", clone, **there)
    site.run("up", "--no-flower")
    until(lambda: not alive(old))
    assert alive(int(run("python", "-c", call, **there)))


@pytest.mark.parametrize("old_queue", ["0.2.0"], indirect=True)
@pytest.mark.release
def test_jobs_that_load_the_files_of_0_2_0_must_end_first(old_queue, clone):
    site, there = old_queue.site, old_queue.there
    site.run("down")
    run("pip", "install", clone, **there)
    refusal = site.run("up", "--no-flower", status=1).stderr
    assert "Job 4-5 was started by vramq 0.2.0" in refusal

    run("pip", "install", site.folder.parent / "venv" / "release.tar", **there)
    (site.folder / "go").touch()
    spool = [*site.home.path.glob("hosts/*/*/spool/*")]
    until(lambda: all('"exit"' in path.read_text() for path in spool))
    run("pip", "install", clone, **there)
    site.run("up", "--no-flower")
    old_queue.check_that_all_goes_on()
