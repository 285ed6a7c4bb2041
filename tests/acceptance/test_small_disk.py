"""A small disk under every writer of the state folder. Redis must never notice."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.namespaces import Namespace
from tests.support.processes import until
from tests.support.site import Site
from vramq.broker.host import disk

pytestmark = pytest.mark.failures

MIB = 1 << 20
DISK_MIB = 64
TOO_FULL = "the disk is too full for"


class SmallSite(Site):
    """A stack whose state folder is on a disk that only its namespace has."""

    def __init__(self, folder, **variables):
        (folder / "disk").mkdir(parents=True)
        mount = f"mount -t tmpfs -o size={DISK_MIB}m none {folder}/disk"
        self.space = Namespace("--mount", setup=mount)
        self.disk = Path(f"/proc/{self.space.holder.pid}/root{folder}/disk")
        super().__init__(folder, self.space.prefix, VRAMQ_HOME=folder / "disk/home", **variables)

    def script(self, code):
        """Runs Python with `vramq`, an executor `pool` and a `client`, and returns its lines."""
        start = (
            "import os, sys, time, vramq; MIB = 1 << 20; client = vramq.Client()\n"
            "pool = vramq.Executor(vram='1G')\n"
        )
        done = subprocess.run(
            [*self.prefix, "env", "-C", self.folder, sys.executable, "-"],
            input=start + textwrap.dedent(code),
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def leave(self, size):
        """Fills the disk until so many bytes are left beside the reserve."""
        # Redis would give room back by compacting its log.
        self.script("""
            redis = client._service._store.connection
            redis.command("CONFIG", "SET", "auto-aof-rewrite-percentage", 0)
            while redis.command("INFO")["aof_rewrite_in_progress"]:
                time.sleep(0.01)
        """)
        with (self.disk / "filler").open("ab") as file:
            file.write(bytes(disk.room(self.disk) - size))

    def redis(self):
        return next(each for each in self.json("status")["processes"] if each["role"] == "redis")

    def close(self):
        with contextlib.closing(self.space):
            (self.disk / "filler").unlink(missing_ok=True)
            self.run("down", "--kill")


@pytest.fixture
def small(tmp_path):
    """The disk is the only limit. tests/store/test_disk_budget.py has the budget."""
    limits = {"VRAMQ_MAX_LOG_SIZE": "40M", "VRAMQ_LOG_BUDGET": "1G"}
    with contextlib.closing(SmallSite(tmp_path / "small", **limits)) as site:
        yield site.up()


@contextlib.contextmanager
def redis_unharmed(site):
    before = site.redis()
    yield
    assert site.redis() == before
    assert os.statvfs(site.disk).f_bavail * os.statvfs(site.disk).f_frsize > DISK_MIB * MIB // 20
    site.run("down")
    site.up()


def test_calls_that_run_at_once_share_one_copy_and_one_that_does_not_fit_is_refused(small):
    code = """
        data = os.urandom(30 * MIB)
        def meet(number):
            open(f"here-{number}", "w").close()
            while sum(name.startswith("here-") for name in os.listdir()) < 6:
                time.sleep(0.02)
            return len(data) // MIB
        futures = [pool.submit(meet, number) for number in range(6)]
        print([future.result(60) for future in futures], [*pool.map(meet, range(2))])
        try:
            pool.submit(len, data)
        except vramq.Error as error:
            print(error)
    """
    with redis_unharmed(small):
        results, refusal = small.script(code)
    assert results == f"{[30] * 6} {[30] * 2}"
    assert TOO_FULL in refusal


def test_of_results_that_come_at_once_each_is_whole_or_fails_with_the_reason(small):
    code = """
        def produce(number):
            open(f"here-{number}", "w").close()
            while sum(name.startswith("here-") for name in os.listdir()) < 6:
                time.sleep(0.001)
            return bytes(15 * MIB)
        for future in [pool.submit(produce, number) for number in range(6)]:
            print(future.exception() or len(future.result()) // MIB)
        print(pool.submit(abs, -1).result())
    """
    with redis_unharmed(small):
        *outcomes, later = small.script(code)
    assert {TOO_FULL if TOO_FULL in line else line for line in outcomes} == {"15", TOO_FULL}
    assert later == "1"


def test_files_that_do_not_fit_fail_their_job_with_the_reason(small):
    (small.folder / "large.py").write_text("def text(size): return 'x' * size\n")
    (project := small.folder / "project").mkdir()
    (project / "table.py").write_text("#" * 4 * MIB)
    subprocess.run(["git", "init", "-q", project], check=True)
    (small.folder / "job.sh").write_text("#!/bin/sh\n#" + "x" * 900_000)
    script = ["--chdir", small.folder, small.folder / "job.sh"]
    code = """
        def fail():
            error = ValueError("diverged")
            error.batch = bytes(4 * MIB)
            raise error
        print(pool.submit(fail).exception(60))
        jobs = [client.call("large:text", [size * MIB // 2], vram="1G") for size in (8, 3)]
        jobs.append(client.submit(["true"], vram="1G", snapshot=True, cwd="project"))
        for job in jobs:
            print(job.wait(60).reason)
    """
    with redis_unharmed(small):
        batch = small.run("sbatch", "--parsable", "--hold", *script).stdout.strip()
        small.leave(3 * MIB)
        error, *reasons = small.script(code)
        small.leave(1_200_000)
        small.run("release", batch)
        small.run("wait", batch, status=126)
        reasons.append(small.json("show", batch)["reason"])
    assert "ValueError: diverged" in error
    assert [TOO_FULL in reason for reason in reasons] == [True] * 4, reasons


def test_a_copy_from_another_host_that_does_not_fit_fails_its_job(site, new_redis, tmp_path):
    site.variables["VRAMQ_URL"] = url = new_redis().url
    site.spawn("scheduler")
    site.spawn("worker", "--fake-gpus", "1x24G")
    far = SmallSite(tmp_path / "far", VRAMQ_URL=url, VRAMQ_NAME="far")
    with contextlib.closing(far.space):
        far.spawn("worker", "--fake-gpus", "1x24G")
        try:
            until(lambda: len(site.json("workers")["workers"]) == 2)
            far.leave(3 * MIB)
            code = """
                os.environ["VRAMQ_NAME"] = "lab"
                print(vramq.Executor(vram="1G", host="far").submit(len, bytes(4 * MIB)).exception())
            """
            [error] = far.script(code)
            assert f"cannot write its files on far: {TOO_FULL}" in error
            assert not [*far.disk.glob("home/hosts/*/*/payloads/*")]
        finally:
            Site.close(far)


def test_logs_their_cuts_and_reports_stop_at_the_reserve_together(small):
    code = """
        def flood(number):
            open(f"here-{number}", "w").close()
            while sum(name.startswith("here-") for name in os.listdir()) < 3:
                time.sleep(0.02)
            for step in range(8000):
                print("x" * 10_000)
                vramq.progress(0.5, "x" * 1000)
                vramq.report(step=step, note="x" * 5000)
            return number
        print([*pool.map(flood, range(3))])
    """
    with redis_unharmed(small):
        assert small.script(code) == ["[0, 1, 2]"]
        small.leave(0)
        log = small.disk / "home/daemons/agent.log"
        with log.open("ab") as file:
            file.write(bytes(4 * MIB))
        # The budget keeps freeing the jobs' logs, and only a full disk has the daemons' logs cut.
        until(lambda: small.leave(0) or log.stat().st_size < MIB)


def test_a_job_that_writes_its_own_report_without_end_does_not_keep_the_queue_down(small):
    script = """echo '{"best": 1}' > $VRAMQ_REPORT; yes '{"step": 2}' >> $VRAMQ_REPORT; true"""
    small.run("submit", "--vram", "1G", "sh", "-c", f"{script}; touch {small.folder}/flooded")
    until((small.folder / "flooded").exists)
    until(lambda: not [*small.disk.glob("home/hosts/*/*/spool/*")])
    assert small.json("show", 1)["figures"] == {"best": 1, "step": 2}
    small.run("submit", "--wait", "--vram", "1G", "true")


def test_one_persons_log_neither_stops_the_host_nor_costs_another_theirs(small):
    small.run("submit", "--wait", "--vram", "1G", "--owner", "bob", "seq", "10000")
    for _ in range(3):
        small.run("submit", "--vram", "1G", "--owner", "ada", "sh", "-c", "yes | head -c 39M")
    small.run("wait", "2-4")
    until(lambda: "ada has" in small.run("doctor", status=None).stdout)
    small.run("submit", "--wait", "--vram", "1G", "true")
    assert len(small.run("logs", 1).stdout.split()) == 10000
    assert any(small.json("show", id)["log_cut"] for id in (2, 3, 4))
