"""`submit` and `ls` do the same through the API server as alone. Large sweeps go in parts."""

import os
import signal

import pytest

import vramq
from vramq.broker.store import keys
from vramq.client import large_submissions

# The server declines a caller in another time zone, which then does the work itself.
BY_ITSELF = {"TZ": "UTC0"}
OPTIONS = """--vram 1.5G --gpus 2 --cpus 0.5 --mem 3G --time 90m --grace 7s --priority 2 --retries 3
--name né --group g --label a=b --env A=B --require zone=east --exclude other --signal USR1@2m
--resumable --on-timeout requeue --prepare true --output out.log --max-running 4 --hold --tasks 2
--begin 2090-01-01T10:00+02:00 --deadline 2091-01-01T10:00Z"""


def loaded(done):
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_the_two_commands_load_nothing_heavy(lab):
    for words in (["submit", "--hold", "true"], ["ls"], ["ls", "--json"]):
        modules = loaded(lab.run(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}))
        assert "click" in modules
        assert not modules & {"pydantic", "redis", "rich", "http.client"}
    assert "redis" in loaded(lab.run("ls", env={"PYTHONPROFILEIMPORTTIME": "1"} | BY_ITSELF))


@pytest.mark.parametrize(
    "words",
    [
        [*OPTIONS.split(), "echo", b"\xff", ""],
        [
            "--hold",
            "--no-env",
            "--shell",
            "--vram",
            "auto",
            "--cwd",
            "..",
            "CUDA_VISIBLE_DEVICES=0 ls",
        ],
        ["--begin", "3h", "--deadline", "1d", "--gpus", "0", "true"],
    ],
    ids=["most options", "a warning", "delays"],
)
def test_both_ways_store_and_print_the_same(lab, words):
    def submit(env):
        done = lab.run("submit", *words, env={"PYTHONPROFILEIMPORTTIME": "1"} | env, text=False)
        job = lab.store.jobs.get(lab.store.jobs.last_id())
        fields = job.model_dump(exclude={"id", "submitted_at", "begin_at", "deadline"})
        hours = [
            at and round((at - job.submitted_at) / 3.6e6) for at in (job.begin_at, job.deadline)
        ]
        said = [line for line in done.stderr.splitlines() if not line.startswith(b"import time")]
        return b"pydantic" in done.stderr, (fields, hours, lab.store.jobs.spec(job.id), said)

    (is_first_heavy, first), (is_second_heavy, second) = submit({}), submit(BY_ITSELF)
    assert (is_first_heavy, is_second_heavy, first) == (False, True, second)
    for flags in ([], ["--json"]):
        assert lab.run("ls", *flags).stdout == lab.run("ls", *flags, env=BY_ITSELF).stdout


def test_a_server_that_answers_too_late_queues_the_job_once(lab):
    before, server = lab.store.jobs.last_id(), lab.home.daemon_pid("api")
    os.kill(server, signal.SIGSTOP)
    try:
        assert lab.run("submit", "--parsable", "--hold", "true").stdout == f"{before + 1}\n"
        # After ten minutes the receipt, by which a repeat is known, would have expired.
        lab.store.connection.raw("DEL", *lab.store.connection.raw("KEYS", keys.RECEIPT + "*"))
    finally:
        os.kill(server, signal.SIGCONT)
    assert lab.run("submit", "--parsable", "--hold", "true").stdout == f"{before + 2}\n"


@pytest.mark.transports
def test_a_sweep_in_parts_is_queued_whole_or_not_at_all(lab, monkeypatch):
    monkeypatch.setattr(large_submissions, "PART", 3)
    before = lab.store.jobs.last_id()
    with pytest.raises(vramq.InputError, match="No card holds 99"):
        lab.submit("true", param="size=1,2,3,4,5,6,99", vram="{size}G")
    assert lab.store.jobs.last_id() == before
    assert lab.store.connection.raw("KEYS", keys.STAGED + "*") == []

    options = {"array": range(8), "key": "once-{index}", "group": "parts"}
    jobs = lab.submit("echo", "{index}", **options)
    assert [job.wait(60).params for job in jobs] == [{"index": str(n)} for n in range(8)]
    assert {record.first_id for record in lab.store.jobs.find([j.id for j in jobs])} == {before + 1}
    assert lab.submit("echo", "{index}", **options) == jobs


def test_a_large_sweep_shows_its_progress_on_a_terminal(lab):
    size, first = large_submissions.PART + 1, lab.store.jobs.last_id() + 1
    env = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    done = lab.run("submit", "--array", f"1-{size}", "--begin", "1d", "true", env=env)
    assert done.stdout.startswith(f"{size:,} jobs queued: {first}-{first + size - 1} ")
    assert f"{size}/{size}" in done.stderr
