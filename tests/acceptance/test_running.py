"""What a job is given, and what comes back from it."""

import json
import os
import subprocess
import sys
import venv

import pytest

from tests.support.processes import until
from vramq.broker.transport.celery_app import create_app

SHOW_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"


def environment_of(job):
    job.result(60)
    return json.loads(job.logs())


def test_submit_follow_show_and_list(lab):
    queued = lab.run("submit", "--vram", "8G", "--", "sh", "-c", "echo out; echo err >&2; exit 3")
    job_id = queued.stdout.split()[1]
    assert queued.stdout == (
        f"Job {job_id} queued (8.0 GiB on 1 GPU). Follow it: vramq logs -f {job_id}\n"
    )
    assert lab.run("logs", "-f", job_id).stdout == "out\nerr\n"
    assert "failed: exited with code 3" in lab.run("wait", "last", status=3).stderr

    shown = lab.json("show", job_id)
    expected = {"id": int(job_id), "name": "sh", "priority": 3, "state": "failed", "exit_code": 3}
    expected |= {"host": "lab", "gpus": [0], "vram_mb": 8192, "attempts": 1, "simulated": True}
    expected |= {"progress": None, "peak_vram_mb": None}
    assert shown.items() >= expected.items()
    assert shown["submitted_at"][:19] <= shown["started_at"][:19] <= shown["finished_at"][:19]
    assert shown["finished_at"].endswith("Z")
    assert lab.json("ls", "--all")[-1].items() <= shown.items()
    assert "lab:0 (simulated)" in lab.run("show", job_id).stdout


def test_a_job_arrives_as_a_celery_task_on_the_queue_of_its_card(lab):
    with create_app(lab.home.redis_url) as app:
        inspect = app.control.inspect(["gpu0@lab"], timeout=30, limit=1)
        gated = lab.gated()
        gated.started()
        stats = until(lambda: inspect.stats()["gpu0@lab"]["total"])
        assert list(stats) == ["vramq.monitor"]
        assert [queue["name"] for queue in inspect.active_queues()["gpu0@lab"]] == ["gpu0@lab"]


def test_celerys_own_commands_list_the_jobs_on_each_card(lab):
    def celery(*words):
        command = [sys.executable, "-m", "celery", "-A", "vramq.celery", *words, "--json"]
        output = subprocess.check_output(
            [*command, "-t", "30", "-d", "gpu0@lab,gpu1@lab,cpu@lab"],
            env=os.environ | lab.variables,
        )
        return json.loads(output.splitlines()[0])

    gated = lab.gated(gpus=2, name="wide")
    gated.started()
    wide = [(str(gated.job.id), "wide")]
    active = {
        worker: [(task["id"], task["name"]) for task in tasks]
        for worker, tasks in celery("inspect", "active").items()
    }
    assert active == {"gpu0@lab": wide, "gpu1@lab": wide, "cpu@lab": []}
    assert celery("status") == {worker: {"ok": "pong"} for worker in active}


def test_arguments_arrive_byte_for_byte(lab):
    words = [b"a b", b"'q\"", b"$HOME", b'{"k": 1}', b"{index}", b"", b"--", b"--help", b"\x80\xff"]
    script = ["sh", "-c", 'printf "%s\\0" "$@"', "sh"]
    output = lab.run("submit", "--follow", "--", *script, *words, "é\n", text=False).stdout
    assert output.split(b"\0")[:-1] == [*words, "é\n".encode()]


def test_shell_runs_one_string(lab):
    assert lab.run("submit", "--follow", "--shell", "echo a && echo $((1+1))").stdout == "a\n2\n"


def test_the_job_has_the_submitters_venv_and_variables_and_not_the_workers(lab, tmp_path):
    venv.create(tmp_path / "venv")
    code = (
        "import os, sys; print(sys.prefix, os.getcwd(), *map(os.getenv, 'A B VRAMQ_NAME'.split()))"
    )
    mine = {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}", "B": "b"}
    # The worker has VRAMQ_NAME.
    submit = [
        "env",
        "-u",
        "VRAMQ_NAME",
        "submit",
        "--follow",
        "--env",
        "A=a=1",
        "python",
        "-c",
        code,
    ]
    env = os.environ | lab.variables | mine
    done = subprocess.run(submit, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [f"{tmp_path}/venv", str(tmp_path), "a=1", "b", "None"]


def test_no_env_passes_nothing_on(lab, monkeypatch):
    monkeypatch.setenv("SECRET", "x")
    env = environment_of(lab.python(SHOW_ENVIRONMENT, no_env=True, env={"GIVEN": "1"}))
    assert (env.get("SECRET"), env["GIVEN"], "PATH" in env) == (None, "1", True)


def test_the_job_has_the_submitters_umask_and_no_ignored_signal(lab):
    before = os.umask(0o002)
    try:
        job = lab.submit("grep", "-E", "Umask|SigIgn|SigBlk", "/proc/self/status")
    finally:
        os.umask(before)
    job.result(60)
    # Signals from 32 up are the C library's own, and `make` leaves one of them ignored.
    assert [int(line.split()[1], 16) % (1 << 31) for line in job.logs().splitlines()] == [2, 0, 0]


@pytest.mark.parametrize(
    ("options", "cards", "vram_mb", "fraction"),
    [
        ({"vram": "6G"}, "0", "6144", 0.25),
        ({"vram": None}, "0", "24576", 0.9531),
        ({"vram": "12G", "gpus": 2}, "0,1", "12288", 0.5),
        ({"vram": None, "gpus": 0}, "", "0", 0),
    ],
)
def test_inside_a_job(lab, monkeypatch, options, cards, vram_mb, fraction):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    job = lab.python(SHOW_ENVIRONMENT, **options)
    env = environment_of(job)
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == (cards, "PCI_BUS_ID")
    assert (env["VRAMQ_JOB_ID"], env["VRAMQ_ATTEMPT"]) == (str(job.id), "1")
    assert (env["VRAMQ_VRAM_MB"], float(env["VRAMQ_VRAM_FRACTION"])) == (vram_mb, fraction)
    assert env["PET_NPROC_PER_NODE"] == str(options.get("gpus") or 1)


def test_jobs_side_by_side_can_each_listen_on_their_port(lab):
    code = """import os, socket, time
server = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
print(os.environ["MASTER_PORT"], os.environ["PET_MASTER_PORT"], end="")
time.sleep(600)"""
    jobs = [lab.python(code) for _ in range(4)]
    until(lambda: all(len(job.logs().split()) == 2 for job in jobs))
    ports = [set(job.logs().split()) for job in jobs]
    assert [len(pair) for pair in ports] == [1] * 4
    assert len(set.union(*ports)) == 4


def test_reopening_stderr_does_not_empty_the_log(lab):
    job = lab.submit("sh", "-c", "echo first; echo second > /dev/stderr; echo third")
    job.result(60)
    assert job.logs() == "first\nsecond\nthird\n"


def test_output_comes_back_unchanged(lab):
    job = lab.submit("printf", r"\200\000\r\377")
    assert job.wait(60).state == "complete"
    assert lab.run("logs", job.id, text=False).stdout == b"\x80\x00\r\xff"


@pytest.mark.parametrize(
    ("program", "exit_code", "reason"),
    [
        ("no-such-program", 127, "cannot start no-such-program on lab: No such file"),
        ("/etc/passwd", 126, "Permission denied. Make it executable"),
    ],
)
def test_a_command_that_cannot_start_fails_and_says_why(lab, program, exit_code, reason):
    assert reason in lab.run("submit", "--wait", "--", program, status=exit_code).stderr


def test_a_folder_that_the_host_lacks_is_named_and_waited_for(lab, tmp_path):
    (folder := tmp_path / "code").mkdir()
    job = lab.submit("true", cwd=folder, begin="1h")
    folder.rmdir()
    job.cancel()
    lab.run("retry", job.id)
    until(lambda: f"cannot enter {folder} on lab" in (job.info().reason or ""))
    folder.mkdir()
    assert (job.wait(60).state, job.info().attempts) == ("complete", 1)


def test_a_signal_gives_128_plus_its_number(lab):
    info = lab.submit("sh", "-c", "kill -SEGV $$").wait(60)
    assert (info.state, info.exit_code, info.reason) == ("failed", 139, "killed by SIGSEGV")


def test_retries_are_numbered_attempts(lab):
    script = "echo $VRAMQ_ATTEMPT; [ $VRAMQ_ATTEMPT = 3 ]"
    enough, too_few = (lab.submit("sh", "-c", script, retries=n) for n in (5, 1))
    assert [(i.state, i.attempts) for i in lab.client.wait([enough, too_few], 60)] == [
        ("complete", 3),
        ("failed", 2),
    ]
    assert lab.run("logs", enough.id).stdout == "1\n2\n3\n"
    assert lab.run("logs", enough.id, "--attempt", 2).stdout == "2\n"


def test_begin_is_kept(lab):
    info = lab.submit("true", begin="1s").wait(60)
    assert (info.started_at - info.submitted_at).total_seconds() >= 1


def test_the_same_key_returns_the_first_job(lab):
    first = lab.run("submit", "--key", "once", "--parsable", "true").stdout
    assert "already has that key" in lab.run("submit", "--key", "once", "false").stdout
    assert lab.submit("false", key="once").id == int(first)


PROGRESS = {
    "call": "import vramq; vramq.progress(0.4, 'epoch 2')",
    "file": "import os; os.system('echo 0.4 epoch 2 >> $VRAMQ_PROGRESS')",
    "tqdm": "import tqdm; bar = tqdm.tqdm(total=10, desc='epoch 2', mininterval=0); bar.update(4)",
}


@pytest.mark.parametrize("code", PROGRESS.values(), ids=PROGRESS)
def test_progress_shows_while_the_job_runs(lab, code):
    job = lab.python(f"{code}; import time; time.sleep(600)")
    until(lambda: job.info().progress == 0.4)
    assert (job.info().state, job.info().progress_message) == ("running", "epoch 2")


def test_a_million_updates_without_a_newline_are_seen_live(lab):
    code = """import sys, time
sys.stdout.write("".join(f"\\r{n // 10000}%|#| {n}/1000000 [00:01]" for n in range(1000001)))
time.sleep(600)"""
    job = lab.python(code)
    follower = lab.spawn("logs", "-f", job.id)
    until(lambda: job.info().progress == 1)
    until(lambda: follower.log.read_bytes().endswith(b"1000000/1000000 [00:01]"))
    job.cancel()
    assert follower.wait(60) == 0
    member = lab.store.jobs.get(job.id).attempts[0].members[0]
    assert 0 < len(lab.store.jobs.tail(job.id, member)) <= 8192


@pytest.mark.slow
def test_a_project_with_modules_named_like_ours(new_site):
    site = new_site(PYTHONPATH=".")
    for name in ("cli", "scheduler", "broker", "gpu_worker", "click"):
        (site.folder / f"{name}.py").write_text("WHOSE = 'theirs'")
    site.variables["PYTHONPATH"] = f".:{site.folder}"
    code = "import cli, scheduler, vramq; vramq.progress(1); print(cli.WHOSE, scheduler.WHOSE)"
    done = site.run("submit", "--gpus", 0, "--follow", "python", "-c", code)
    assert done.stdout == "theirs theirs\n"

    (site.folder / "scheduler.py").unlink()
    (site.folder / "scheduler").mkdir()
    (site.folder / "scheduler" / "__init__.py").write_text(
        "import broker, cli\ndef whose(): return broker.WHOSE, cli.WHOSE"
    )
    code = (
        "import scheduler, vramq; vramq.SchedulingEnv; "
        "print(*vramq.Client().call(scheduler.whose, gpus=0).result(60))"
    )
    there = {"env": os.environ | site.variables, "cwd": site.folder, "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **there) == "theirs theirs\n"


def test_bad_entries_on_path_are_passed_over(lab, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "echo").write_text("no program")
    (tmp_path / "echo").chmod(0o755)
    path = f"{tmp_path / 'loop'}:/{'x' * 300}:{tmp_path}:/bin:/usr/bin"
    job = lab.submit("echo", "found", env={"PATH": path})
    assert (job.wait(60).state, job.logs()) == ("complete", "found\n")
