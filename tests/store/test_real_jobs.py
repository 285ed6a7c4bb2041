"""What a job inherits, what its reason says, and what it cannot do to its worker."""

import logging
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import builders
from tests.support.processes import until
from tests.support.stage import context_of
from vramq.broker.store import keys
from vramq.broker.store.job_changes import Change
from vramq.broker.units import format_duration
from vramq.gpu_worker.worker import launch, payloads, programs, progress
from vramq.gpu_worker.worker.host_files import HostFiles
from vramq.gpu_worker.worker.supervisor_pool import SupervisorConnection


def variables(stage, **options):
    assert stage.run(["env", "-0"], **options).state == "complete"
    return dict(entry.split("=", 1) for entry in stage.log().split("\0") if entry)


def test_the_submitters_allocation_is_not_inherited(stage, monkeypatch):
    names = "RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR TORCHELASTIC_RUN_ID SLURM_PROCID PMIX_RANK"
    for name in [*names.split(), "SLURM_CONF", "SLURM_NTASKS"]:
        monkeypatch.setenv(name, "7")
    found = variables(stage, env={"SLURM_NTASKS": "1"})
    assert not found.keys() & set(names.split())
    assert (found["SLURM_CONF"], found["SLURM_NTASKS"]) == ("7", "1")


def test_outside_an_allocation_a_variable_named_rank_is_the_users_own(stage, monkeypatch):
    monkeypatch.setenv("RANK", "16")
    monkeypatch.setenv("SLURM_TIME_FORMAT", "relative")
    assert variables(stage)["RANK"] == "16"


@pytest.mark.parametrize(
    ("options", "omp", "mkl"),
    [
        ({}, None, None),
        ({"cpus": 0.5}, "1", "1"),
        ({"cpus": 4}, "4", "4"),
        ({"cpus": 4, "env": {"MKL_NUM_THREADS": "2"}}, "4", "2"),
        ({"cpus": 4, "env": {"OMP_NUM_THREADS": "9"}}, "9", None),
    ],
)
def test_thread_pools_follow_the_cores_that_were_asked_for(stage, monkeypatch, options, omp, mkl):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    found = variables(stage, **options)
    assert (found.get("OMP_NUM_THREADS"), found.get("MKL_NUM_THREADS")) == (omp, mkl)


def test_a_job_submitted_from_a_job_gets_its_own_thread_count(stage, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables(stage, cpus=1).items():
        monkeypatch.setenv(name, value)
    assert variables(stage, cpus=3)["OMP_NUM_THREADS"] == "3"


def test_a_job_has_the_submitters_limits_as_far_as_the_host_allows(stage):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted, expected in [(777, 777), (hard + 1, hard)]:
        job = builders.new_job(["sh", "-c", "ulimit -n"])
        spec = job.spec.model_copy(update={"limits": job.spec.limits | {"NOFILE": wanted}})
        stage.job_id = stage.rig.store.submissions.submit([job._replace(spec=spec)])[0].id
        stage.rig.place()
        stage.token = stage.rig.member(stage.job_id).token
        stage.wake().join()
        assert stage.log() == f"{expected}\n"


def test_the_reason_has_the_last_line_of_a_python_exception(stage):
    job = stage.run([sys.executable, "-c", "int('x')"], gpus=0)
    message = "ValueError: invalid literal for int() with base 10: 'x'"
    assert (job.exit_code, job.reason) == (1, f"exited with code 1: {message}")


@pytest.mark.parametrize("variable", ["VRAMQ_REPORT", "VRAMQ_PROGRESS"])
@pytest.mark.parametrize(
    "sabotage",
    [
        "mkfifo $FILE",
        "ln -s /dev/zero $FILE",
        "ln -s /nowhere $FILE",
        "mkdir -p $FILE/inner",
        "truncate -s 100G $FILE",
        "head -c 40000000 /dev/zero | tr '\\0' 7 > $FILE",
    ],
)
def test_no_report_file_keeps_a_job_from_ending(stage, variable, sabotage):
    job = stage.run(["sh", "-ec", f"FILE=${variable}; {sabotage}"])
    assert (job.state, os.listdir(stage.workspace.path / "scratch")) == ("complete", [])


def test_figures_on_both_sides_of_a_huge_line_are_kept(stage):
    script = """echo '{"a": 1}'; head -c 40000000 /dev/zero; echo; echo '{"b": 2}'"""
    assert stage.run(["sh", "-c", f"({script}) > $VRAMQ_REPORT"]).figures == {"a": 1, "b": 2}


def test_a_bug_in_reading_progress_does_not_cost_the_result(stage, monkeypatch, caplog):
    monkeypatch.setattr(progress, "current", lambda *_: 1 / 0)
    assert stage.run(["true"]).state == "complete"
    assert "ZeroDivisionError" in caplog.text


def test_an_exception_after_the_claim_fails_the_attempt(stage, monkeypatch, caplog):
    monkeypatch.setattr(launch, "build", lambda *_: 1 / 0)
    job = stage.run(["true"])
    assert (job.state, len(job.attempts)) == ("failed", 1)
    assert "ZeroDivisionError: division by zero" in job.reason
    assert "Traceback" in caplog.text


def test_a_job_whose_spec_cannot_be_read_fails(stage):
    stage.place(["true"])
    stage.rig.command("SET", f"{keys.SPEC}{stage.job_id}", "{")
    stage.wake().join()
    assert (stage.job().state, "JSONDecodeError" in stage.job().reason) == ("failed", True)


def test_a_supervisor_that_cannot_start_fails_the_job_with_its_error(stage, monkeypatch, caplog):
    monkeypatch.setitem(programs.FILES, "gpu_worker/job/supervisor.py", b"import no_such_module")
    job = stage.run(["true"])
    assert (job.state, "No module named 'no_such_module'" in job.reason) == ("failed", True)
    assert "Traceback" in caplog.text


def test_a_supervisor_that_crashes_says_why(stage, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    build = launch.build
    monkeypatch.setattr(launch, "build", lambda *a: build(*a)._replace(umask="wrong"))
    job = stage.run(["true"])
    assert job.reason.startswith("attempt 1: host a lost its supervisor: TypeError")
    assert "Traceback" in caplog.text


def test_a_supervisor_that_starts_while_kombu_reconnects_can_wait_for_its_job(stage):
    socket.setdefaulttimeout(2)
    try:
        line = SupervisorConnection(stage.programs)
    finally:
        socket.setdefaulttimeout(None)
    flags = Path(f"/proc/{line.process.pid}/fdinfo/0").read_text().split("flags:")[1].split()[0]
    assert (line.socket.gettimeout(), int(flags, 8) & os.O_NONBLOCK) == (None, 0)
    line.close()
    assert line.process.wait() == 0


def test_a_log_keeps_its_start_and_its_end(stage):
    stage.workspace.max_log_bytes = 64 << 10
    assert stage.run(["seq", "1000000"]).state == "complete"
    log = stage.log()
    assert (log[:4], log[-8:], len(log) <= 64 << 10) == ("1\n2\n", "1000000\n", True)
    assert log.count("since it passed max_log_size") == 1


def test_a_job_that_prints_without_end_can_be_cancelled(stage):
    stage.workspace.max_log_bytes = 1 << 20
    stage.place(["yes"])
    worker = stage.worker()
    monitor = stage.wake(worker)
    log = stage.workspace.log(stage.token)
    until(lambda: subprocess.run(["grep", "-qs", "max_log_size", log]).returncode == 0)
    stage.rig.cancel(stage.job_id)
    stage.wake(worker)
    monitor.join()
    assert (stage.job().state, os.path.getsize(log) <= 1 << 20) == ("cancelled", True)


@pytest.mark.parametrize(
    ("script", "remark"),
    [
        ("""seq -f '{"n%.0f": 1}' 200""", None),
        ("""seq -f '{"n%.0f": 1}' 202""", "its figures lack 'n201' and any later new name"),
        ("""printf '{"a": "%02000000d"}\\n' 1""", "its figures lack a line of over 1 MiB"),
        ("""echo "{'a': 1}" """, "its figures lack a line that is not a JSON object"),
        ("""yes '{"a": 1}' | head -c 18M""", "its figures lack the middle of a backlog"),
    ],
)
def test_figures_that_are_dropped_are_named_in_the_reason(stage, tmp_path, script, remark):
    draft = tmp_path / "draft"
    job = stage.run(["sh", "-c", f"({script}) > {draft}; mv {draft} $VRAMQ_REPORT"])
    assert job.state == "complete"
    assert job.reason.startswith(remark) if remark else job.reason is None


def test_a_figure_in_the_middle_of_a_long_report_is_kept(stage):
    steps = "seq -f '{\"step\": %.0f}' 100000"
    script = f"""({steps}; echo '{{"best": 1}}'; {steps}) > $VRAMQ_REPORT"""
    assert stage.run(["sh", "-c", script]).figures == {"step": 100000, "best": 1}


def test_payload_files_stay_for_as_long_as_their_job_or_blob(stage):
    stage.place()
    digest = stage.rig.command("HGET", f"{keys.JOB}{stage.job_id}", "shape")
    kept, unclaimed = {stage.token, digest}, {"0" * 32, f"{digest}.part"}
    for name in {*kept, *unclaimed, "9-1-0-ab", "1" * 32}:
        Path(stage.workspace.payload(name)).touch()
        # To the wall clock, which may have stepped, the files are decades old.
        os.utime(stage.workspace.payload(name), (0, 0))
    for _ in range(2):
        payloads.expire(stage.rig.store, stage.workspace, 3600)
    assert set(os.listdir(stage.workspace.payload(""))) == {*kept, *unclaimed, "1" * 32}

    chunk = {"payload": "1" * 32, "size": 1, "offset": 0, "data": ""}
    HostFiles(context_of(stage.rig, stage.workspace)).answer(chunk)
    payloads.expire(stage.rig.store, stage.workspace, 0)
    assert set(os.listdir(stage.workspace.payload(""))) == {*kept, "1" * 32}


def test_a_running_job_gets_its_signal_and_its_end_by_its_new_time_limit(stage):
    script = "trap 'echo warned' USR1; echo up; while :; do sleep 0.05; done"
    stage.place(["sh", "-c", script], time="1h", signal="USR1@3s")
    worker = stage.worker()
    monitor = stage.wake(worker)
    until(lambda: stage.rig.member(stage.job_id).pid and stage.log())
    ran_s = (stage.rig.store.connection.now() - stage.job().attempts[0].started_at) // 1000
    stage.rig.store.control.update([stage.job()], Change(time_s=ran_s + 7))
    stage.wake(worker)
    monitor.join()
    assert (stage.job().state, stage.log().split()[:2]) == ("timed_out", ["up", "warned"])
    assert stage.job().reason == f"passed its time limit of {format_duration(ran_s + 7)}"


@pytest.mark.parametrize("field", ["environment", "snapshot", "script"])
def test_a_job_whose_blob_is_gone_fails_and_gets_no_other_jobs(stage, monkeypatch, field):
    worker = stage.worker()
    for secret in ("first", "second"):
        monkeypatch.setenv("SECRET", secret)
        stage.place(["sh", "-c", "echo $SECRET"])
        key = f"{keys.JOB}{stage.job_id}"
        before = stage.rig.command("HGET", key, field)
        if secret == "second":
            stage.rig.command("HSET", key, field, "gone")
        stage.wake(worker).join()
    assert stage.job().reason == f"the store no longer has its {field}. Submit it again"
    assert not os.path.exists(stage.workspace.log(stage.token))
    stage.rig.command(*(["HSET", key, field, before] if before else ["HDEL", key, field]))
