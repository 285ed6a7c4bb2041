"""What earlier releases stored opens whole, and what later ones stored is refused."""

import contextlib
import getpass
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.formats import checks, samples
from tests.support.processes import free_port, until
from tests.support.receivers import MailServer
from vramq.broker.errors import BrokerError
from vramq.broker.store import keys


def restore_0_2_0(server, site):
    folder = samples.FOLDER / "0.2.0"
    samples.write_keys(server.client, json.loads((folder / "store.json").read_text()))
    workspace = site.home.folder("hosts", "a", server.client.hget(keys.META, "uuid")[:12])
    shutil.copytree(folder / "spool", workspace / "spool")
    (site.home.folder("secrets") / "identity").write_text("identity-a")
    return workspace


@pytest.fixture
def mail():
    with contextlib.closing(MailServer()) as server:
        yield server


@pytest.fixture
def server(new_redis):
    return new_redis()


@pytest.fixture
def site(new_site, server):
    return new_site(VRAMQ_URL=server.url, VRAMQ_NAME="a", VRAMQ_KEEP_FOR="3650d")


@pytest.mark.slow
def test_the_sample_of_0_2_0_opens_and_its_queue_runs(server, site):
    restore_0_2_0(server, site)
    site.up("--no-worker")
    ids = {job["name"]: job["id"] for job in site.json("ls", "--all")}
    jobs = {name: site.client.job(id, owner="ada") for name, id in ids.items()}
    done = jobs["complete"]
    assert (done.result(0), done.logs(), done.info().progress_message) == (3, "the end\n", "done")
    assert site.submit("true", key="k", owner="ada", force=True) == done
    assert site.json("gpus")[1]["problem"] == "fan"

    site.up("--capability", "zone=east")
    until(lambda: all(jobs[name].info().finished_at for name in jobs.keys() - {"held", "later"}))
    outcomes = {
        name: (i.state, i.exit_code, i.attempts) for name in jobs if (i := jobs[name].info())
    }
    assert outcomes == {
        "complete": ("complete", 0, 1),
        "failed": ("failed", 3, 2),
        "timed out": ("timed_out", 143, 1),
        "cancelled": ("cancelled", None, 0),
        "exited unrecorded": ("failed", 7, 1),
        "lost": ("complete", 0, 2),
        "stopping": ("cancelled", None, 1),
        "starting": ("complete", 0, 1),
        "queued": ("complete", 0, 1),
        **dict.fromkeys(["dependent", "swept", "throttled", "dated"], ("complete", 0, 1)),
        "held": ("queued", None, 0),
        "later": ("queued", None, 0),
    }
    assert site.run("logs", ids["queued"], text=False).stdout == b"hello \x80\n"


@pytest.mark.parametrize("release", ["0.3.0", pytest.param("0.4.0", marks=pytest.mark.slow)])
def test_a_sample_opens_and_its_queue_runs(mail, new_site, tmp_path, release):
    ada, port = tmp_path / "ada", free_port()
    site = new_site(XDG_CONFIG_HOME=ada / ".config", VRAMQ_SMTP_URL=f"smtp://{mail.host}")
    sample = samples.Sample(release, {samples.PERSONAL_HOME: site.home.path, "/home/ada": ada})
    sample.restore()

    site.up("--no-worker", "--api-listen", f"127.0.0.1:{port}", cards=None)
    api = checks.Api(sample, port, site.home.api_certificate)
    checks.check_records(sample, api, site)

    site.up(cards=None)
    jobs = checks.await_jobs(site)
    checks.check_ends(sample, jobs)
    accounts = dict.fromkeys(["ada", "bob"], getpass.getuser())
    checks.check_output(sample, api, jobs, ada / "project", accounts)
    read = [sys.executable, "-c", checks.READ_RESULTS, *checks.RESULTS]
    checks.check_results(subprocess.check_output(read, env=os.environ | site.variables))
    checks.check_message(mail)
    if release != "0.3.0":
        checks.check_format_2(api, jobs, site)
    checks.check_steering(jobs, site)


def test_a_newer_store_is_refused_also_by_those_already_connected(server, site):
    site.submit("true")
    server.client.hset(keys.META, "format", keys.FORMAT + 1)
    with pytest.raises(BrokerError, match="Upgrade vramq"):
        site.submit("true")
    for words in (["ls"], ["submit", "true"], ["worker"], ["up"]):
        assert "written by a newer vramq" in site.run(*words, status=1).stderr
    assert server.client.hget(keys.META, "last_id") == "1"


def test_a_newer_spool_is_refused_and_left_alone(server, site):
    path = restore_0_2_0(server, site) / "spool" / "99-1-0-ff"
    site.up("--no-worker")
    path.write_text('{"format": 999}\n')
    assert "written by a newer vramq" in site.run("worker", status=1).stderr
    assert path.read_text() == '{"format": 999}\n'
