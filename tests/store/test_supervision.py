"""A staged failure for each of the eight rules in docs/architecture.md.

Store, spool, supervisors and jobs are real. The worker runs in this process, so that it can be
made to crash at one exact point.
"""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import builders
from tests.support.damage import DAMAGE
from tests.support.processes import alive, kill, until
from tests.support.site import JOBS, ROOT
from tests.support.stage import Crash
from vramq.broker.errors import OutageError
from vramq.gpu_worker import spool
from vramq.gpu_worker.job.launch import send_launch
from vramq.gpu_worker.job.marks import append_marks
from vramq.gpu_worker.spool import Found
from vramq.gpu_worker.worker import launch
from vramq.gpu_worker.worker.supervisor_pool import SupervisorConnection, SupervisorPool
from vramq.gpu_worker.workspace import Workspace


def intercept(monkeypatch, owner, name, instead):
    """The next call goes to `instead(call)`, where `call()` makes the real one."""
    real = getattr(owner, name)

    def once(*args, **kwargs):
        monkeypatch.setattr(owner, name, real)
        return instead(lambda: real(*args, **kwargs))

    monkeypatch.setattr(owner, name, once)


def crash_before(call):
    raise Crash


def crash_after(call):
    call()
    raise Crash


def lose_reply(call):
    call()
    raise OutageError("the reply was lost")


@pytest.fixture
def members(rig):
    return type(rig.store.members)


def test_1_the_lock_is_held_from_before_the_claim_until_the_supervisor_has_it(
    stage, members, monkeypatch
):
    stage.place()
    seen, frozen = [], SupervisorConnection(stage.programs)
    # It will be sent its order, but cannot yet write the start mark.
    frozen.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(
        "vramq.gpu_worker.worker.supervisor_pool.SupervisorConnection", lambda _: frozen
    )
    intercept(monkeypatch, members, "claim", lambda call: seen.append(stage.found()) or call())
    intercept(monkeypatch, SupervisorPool, "hand_over", crash_after)
    stage.wake().join()
    frozen.socket.close()
    assert (seen, stage.found(), stage.gated.starts()) == ([Found.HELD], Found.HELD, [])

    stage.wake(), stage.wake()
    frozen.process.send_signal(signal.SIGCONT)
    stage.ends_once_with(5)
    frozen.process.wait()


def test_1_a_crash_between_claim_and_handover_costs_no_attempt(stage, monkeypatch):
    stage.place()
    intercept(monkeypatch, SupervisorPool, "hand_over", crash_before)
    stage.wake().join()
    assert (stage.job().state, stage.gated.starts()) == ("running", [])
    stage.wake()
    stage.ends_once_with(5)


def test_2_nothing_is_spawned_without_a_start_mark(stage):
    stage.place()
    stage.file.touch()
    claim = stage.rig.claim(stage.rig.member(stage.job_id))
    line = SupervisorConnection(stage.programs)
    with stage.file.open("rb") as unwritable:
        order = launch.build(stage.worker()._context, claim, builders.inventory().cards)
        send_launch(line.socket, order, unwritable.fileno())
    line.process.wait()
    line.socket.close()
    assert not os.path.exists(stage.workspace.log(stage.token))


def test_2_a_member_with_a_start_mark_is_lost_and_never_started_again(stage, tmp_path):
    stage.place(["sh", "-c", f"echo started >> {tmp_path}/starts; kill -9 $PPID"])
    stage.wake().join()
    assert (stage.job().state, stage.job().attempts[0].cause) == ("queued", "lost")
    stage.wake().join()
    assert (tmp_path / "starts").read_text() == "started\n"


@pytest.mark.parametrize("crash", [crash_before, crash_after])
def test_3_the_spool_file_is_locked_and_kept_until_the_store_has_the_result(
    stage, members, monkeypatch, crash
):
    stage.place()
    stage.gated.exit(5)
    seen = []
    intercept(
        monkeypatch, members, "finish", lambda call: seen.append(stage.found()) or crash(call)
    )
    stage.wake().join()
    assert (seen, stage.found()) == ([Found.HELD], Found.EXITED)
    stage.wake()
    stage.ends_once_with(5)


def test_4_scripts_that_ran_and_lost_their_replies_are_repeated_safely(stage, members, monkeypatch):
    stage.place(retries=5)
    stage.gated.exit(5)
    intercept(monkeypatch, members, "claim", lose_reply)
    intercept(monkeypatch, members, "finish", lose_reply)
    stage.wake().join()
    stage.rig.start(stage.job_id)
    stage.wake().join()
    assert [attempt.exit_code for attempt in stage.job().attempts] == [5, None]
    assert (stage.job().state, len(stage.gated.starts())) == ("running", 1)


def test_5_two_plans_from_one_view_cannot_overbook(rig):
    first = rig.submit(vram="16G")
    older_plan = rig.plan()
    second = rig.submit(vram="16G", priority=5)
    assert (rig.leader.commit(rig.plan()), rig.leader.commit(older_plan)) == (1, 0)
    assert (rig.job(first).state, rig.job(second).state) == ("queued", "starting")


def test_6_leftovers_are_gone_before_the_vram_is_released(stage, members, monkeypatch, tmp_path):
    stage.place([sys.executable, JOBS / "family.py", tmp_path / "pids"], grace="0.5s")
    monitor = stage.wake()
    until((tmp_path / "pids").exists)
    pids, seen = [int(pid) for pid in (tmp_path / "pids").read_text().split()], []
    intercept(monkeypatch, members, "finish", lambda call: seen.extend(map(alive, pids)) or call())
    kill(spool.peek(stage.file)["supervisor"])
    monitor.join()
    assert (seen, stage.job().state) == ([False] * 4, "queued")


def test_6_an_exit_status_outlives_a_supervisor_killed_while_it_cleans_up(stage, tmp_path):
    stage.place([sys.executable, JOBS / "family.py", tmp_path / "pids", "--leave"], grace="1h")
    monitor = stage.wake()
    until(lambda: "leader_exit" in spool.peek(stage.file))
    kill(spool.peek(stage.file)["supervisor"])
    kill(int((tmp_path / "pids").read_text().split()[-1]))
    monitor.join()
    assert (stage.job().state, len(stage.job().attempts)) == ("complete", 1)


def test_6_a_reused_pid_is_not_taken_for_a_leftover(stage):
    stage.place()
    bystander = SupervisorConnection(stage.programs)
    with spool.SpoolFile(stage.file) as file:
        stage.rig.claim(stage.rig.member(stage.job_id), file.marks["id"])
        append_marks(file.fd, started=True, pid=bystander.process.pid, born=1)
    stage.wake().join()
    assert (stage.job().state, bystander.process.poll()) == ("queued", None)
    bystander.socket.close()
    bystander.process.wait()


def test_7_a_wiped_spool_means_lost_not_unstarted(stage):
    stage.place()
    worker = stage.worker()
    monitor = stage.wake(worker)
    pid = stage.gated.started()
    worker.close()
    monitor.join()
    shutil.rmtree(stage.workspace.path)
    stage.wake().join()
    assert (stage.job().attempts[0].cause, stage.gated.starts(), alive(pid)) == (
        "lost",
        [pid],
        False,
    )


def test_7_after_a_power_cut_a_missing_start_mark_proves_nothing(stage, monkeypatch):
    stage.place()
    with monkeypatch.context() as earlier_boot:
        earlier_boot.setattr(spool, "pid_space", lambda: "an earlier boot")
        with spool.SpoolFile(stage.file) as file:
            stage.rig.claim(stage.rig.member(stage.job_id), file.marks["id"])
    stage.wake().join()
    assert (stage.job().reason, stage.gated.starts()) == ("attempt 1: host a restarted", [])


def test_8_the_sweep_makes_up_for_a_lost_knock(stage):
    stage.place()
    stage.worker().reconcile()
    stage.ends_once_with(5)


def test_8_the_sweep_collects_a_spool_file_that_nothing_holds(stage, monkeypatch):
    stage.place()
    stage.gated.exit(5)
    intercept(monkeypatch, Workspace, "clear", crash_before)
    stage.wake().join()
    assert stage.file.exists()
    stage.worker("cpu@a").reconcile()
    stage.ends_once_with(5)


def test_a_job_that_saves_and_exits_0_at_a_shutdown_is_lost_not_complete(stage, tmp_path):
    script = f"trap 'exit 0' TERM; touch {tmp_path}/ready; while :; do sleep 0.05; done"
    stage.place(["sh", "-c", script])
    monitor = stage.wake()
    until((tmp_path / "ready").exists)
    os.kill(spool.peek(stage.file)["supervisor"], signal.SIGTERM)
    monitor.join()
    assert (stage.job().state, stage.job().attempts[0].cause) == ("queued", "lost")


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_7_with_a_damaged_spool_the_reason_of_a_lost_job_is_the_restart(stage, monkeypatch, damage):
    stage.place()
    with monkeypatch.context() as earlier_boot:
        earlier_boot.setattr(spool, "pid_space", lambda: "an earlier boot")
        with spool.SpoolFile(stage.file) as file:
            stage.rig.claim(stage.rig.member(stage.job_id), file.marks["id"])
    stage.file.write_bytes(damage(stage.file.read_bytes()))
    stage.wake().join()
    assert (stage.job().reason, stage.gated.starts()) == ("attempt 1: host a restarted", [])


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_snapshot_is_unpacked_again(stage, tmp_path, damage):
    project = tmp_path / "project"
    project.mkdir()
    (project / "run.sh").write_text("echo first; echo second\n")
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    stage.run(["bash", "run.sh"], cwd=project, snapshot=True)
    [copy] = stage.workspace.path.glob("snapshots/*/run.sh")
    copy.chmod(0o600)
    copy.write_bytes(damage(copy.read_bytes()))
    stage.run(["bash", "run.sh"], cwd=project, snapshot=True)
    assert stage.log() == "first\nsecond\n"


IDLE_WORKER = """
import pathlib, sys
from tests.support import builders
from vramq.broker.host.home import Home
from vramq.broker.store.hosts import HostIdentity
from vramq.gpu_worker.worker import main
from vramq.gpu_worker.workspace import Workspace

main._HEARTBEAT_S = 0.1
url, folder, *host = sys.argv[1:]
workspace = Workspace(Home(pathlib.Path(folder)), "a", "store")
worker = main.Worker(url, HostIdentity(*host), builders.inventory(), workspace, "gpu0@a")
worker.run(lambda: print("heartbeat", flush=True))
"""


def test_an_idle_worker_keeps_telling_its_agent_that_it_lives(stage, tmp_path):
    arguments = stage.rig.store.connection.url, tmp_path / "home", *stage.rig.host_id()
    command = [sys.executable, "-c", IDLE_WORKER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as worker:
        try:
            assert [worker.stdout.readline() for _ in range(3)] == ["heartbeat\n"] * 3
        finally:
            worker.kill()
