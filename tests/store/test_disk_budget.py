"""log_budget and `rm`, on a host's real files."""

import base64
import os
from pathlib import Path

import pytest

from tests.support import builders
from tests.support.stage import context_of
from vramq.broker.errors import JobError
from vramq.broker.host import log_files
from vramq.broker.host.home import Home
from vramq.gpu_worker.worker.budget import check_may_add
from vramq.gpu_worker.worker.host_files import HostFiles
from vramq.gpu_worker.workspace import Workspace
from vramq.service import changes
from vramq.service.models import Selection

KIB = 1024


class Disk:
    """The files of the host `a`, which has a budget of 1000 KiB."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.workspace = Workspace(Home(folder), "a", "store", log_budget=1000 * KIB)

    def files(self):
        return HostFiles(context_of(self.rig, self.workspace))

    def job(self, owner, log_kib, result_kib=0, ends=True):
        job, member = self.rig.run(owner=owner, vram="1G")
        log = Path(self.workspace.log(member.token))
        log.write_bytes(b"".join(b"%015d\n" % line for line in range(log_kib * KIB // 16)))
        os.utime(log, (job, job))
        if result_kib:
            Path(self.workspace.payload(member.token)).write_bytes(b"r" * result_kib * KIB)
        if ends:
            self.rig.finish(member, tail=b"the end\n")
        else:
            Path(self.workspace.spool(member.token)).touch()
        return job

    def has_log(self, job):
        found = os.path.exists(self.workspace.log(self.rig.member(job).token))
        assert found != self.rig.member(job).is_log_cut
        return found

    def upload(self, owner, kib, name="ab"):
        data = base64.b64encode(b"u" * kib * KIB).decode()
        request = {"payload": name, "owner": owner, "size": kib * KIB, "offset": 0, "data": data}
        files = self.files()
        files.tidy()
        return files.answer(request).get("error")


@pytest.fixture
def disk(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_REMOVAL_TIMEOUT_S", 0)
    rig.leader.look(afresh=True)
    return Disk(rig, tmp_path)


def test_the_oldest_logs_of_who_has_the_most_go_first(disk):
    jobs = [disk.job("bob", 200), *(disk.job("ada", 200) for _ in range(5))]
    disk.files().tidy()
    assert [disk.has_log(job) for job in jobs] == [True, False, False, True, True, True]
    use = disk.rig.store.hosts.find("a").files
    assert (use.used, use.by_owner) == (800 * KIB, {"ada": 600 * KIB, "bob": 200 * KIB})
    notes = []
    assert (
        b"".join(builders.service(disk.rig.store).logs(jobs[1], note=notes.append)) == b"the end\n"
    )
    assert "to keep to its log_budget" in notes[0]


def test_the_log_of_a_running_job_keeps_its_ends_and_its_offsets(disk):
    job = disk.job("ada", 2000, ends=False)
    path = disk.workspace.log(disk.rig.member(job).token)
    with open(path, "ab", buffering=0) as supervisor:
        disk.files().tidy()
        supervisor.write(b"later\n")
    assert (disk.rig.member(job).is_log_cut, os.path.getsize(path) < 40 * KIB) == (True, True)
    start = log_files.read_chunk(path, 0)
    assert start.data.startswith(b"%015d\n" % 0)
    assert start.data.endswith(b"since its host passed log_budget]\n")
    assert log_files.read_chunk(path, 2000 * KIB - 16).data == b"%015d\nlater\n" % 127_999


def test_results_stay_and_cost_only_their_owner(disk):
    hoard, modest = disk.job("ada", 8, result_kib=1200), disk.job("bob", 100)
    assert "ada would have 1 MiB of data and results" in disk.upload("ada", 20)
    assert disk.upload("bob", 20) is None
    check_may_add(disk.workspace, "bob")
    with pytest.raises(JobError, match="vramq rm"):
        check_may_add(disk.workspace, "ada")
    assert (disk.has_log(hoard), disk.has_log(modest)) == (False, True)
    assert os.path.exists(disk.workspace.payload(disk.rig.member(hoard).token))

    builders.service(disk.rig.store).remove(Selection([str(hoard)], owner="ada"))
    assert disk.upload("ada", 20, "cd") is None
    check_may_add(disk.workspace, "ada")


def test_uploads_count_towards_their_owner(disk):
    assert disk.upload("ada", 600) is None
    assert "log_budget is 1000 KiB" in disk.upload("ada", 600, "cd")


def test_rm_takes_ended_jobs_and_their_files_and_leaves_usage(disk):
    ended, running = disk.job("ada", 4, result_kib=20), disk.job("ada", 4, ends=False)
    service, kept = builders.service(disk.rig.store), disk.rig.member(running).token
    done = service.remove(Selection([f"{ended},{running}"], owner="ada"))
    assert (done.changed, done.refused) == ([ended], {running: "running"})
    disk.files().tidy()
    left = [path.name for path in disk.workspace.path.glob("[lp][oa]*/*")]
    assert (left, service.states([ended]), service.usage(None)["ada"].jobs) == (
        [f"{kept}.log"],
        [None],
        2,
    )


def test_rm_refuses_a_job_that_may_still_run_on_an_offline_host(disk):
    job = disk.job("ada", 4, ends=False)
    disk.rig.silence()
    disk.rig.cancel(job)
    assert disk.rig.store.control.remove([job]) == ["may_still_run"]
