"""What the people of a recorded sample do. Each job has a name that says what it stands for."""

from tests.formats.samples import IMPORT_PATH
from tests.support.processes import until

PROJECT = "/home/ada/project"
GREET = 'echo "$GREETING $(id -un)"'
# Three running jobs leave 3 GiB of the only card in service, so a job of this size has to wait.
LARGE = "4G"
FILES = {
    "greet.sh": "echo as submitted\n",
    "job.sbatch": f"""#!/bin/sh
#SBATCH --gres=gpu:1 --time=10 --output=%x-%a.out
#VRAMQ --vram={LARGE}
srun sh -c 'echo "$GREETING $SLURM_JOB_NAME ${{SLURM_ARRAY_TASK_ID:-alone}}"'
""",
    "functions.py": """import pathlib

import vramq


@vramq.warm(setup=lambda: "warm")
def note(word, text):
    pathlib.Path("warm.txt").write_text(f"{word} {text}")
""",
}
# These run under `python -c`, so that their pickled code names no file.
PRELUDE = f"""
import os, types
from vramq.submission import job_requests
path = [os.getcwd(), *{[*IMPORT_PATH]}]
job_requests.sys = types.SimpleNamespace(executable="python3", path=path)
options = dict(vram="4G", no_env=True)
def call(name, function, argument):
    return vramq.Executor(python="python3", name=name, **options).submit(function, argument)
"""
ENDED_CALLS = """
# This call runs now, so it needs folders that exist.
path += ["/usr/lib/python3.11", "/usr/lib/python3.11/lib-dynload"]
client.call("math:sqrt", [9], name="call", **options).result()
call("inline result", lambda x: {"loss": x / 2}, 3).result()
call("large result", lambda n: "r" * n, 20000).result()
call("raised", lambda x: 1 / x, 0).exception()
"""
WAITING_CALLS = """
call("inline payload", lambda x: x + 1, 41)
call("large payload", lambda data: data.count(b"p"), b"p" * 20000)
import functions
client.call(functions.note, ["call"], name="warm", idle="1s", **options)
os._exit(0)
"""
# This is what a large submission leaves if its submitter dies after the commit.
STAGED_SWEEPS = """
for name, admitted in (("half admitted", 1), ("unadmitted", 0)):
    os.environ.update(FIRST="f" * 70000, SECOND="s" * (70000 + admitted))
    command = ["sh", "-c", 'echo "$VRAMQ_PARAM_n ${#FIRST} ${#SECOND}"']
    given = {"name": name, "group": name, "vram": "4G", "param": {"n": [1, 2, 3]}}
    jobs = job_requests.RequestBuilder().build(command, given)
    service, request_id = client._service, os.urandom(16).hex()
    chunks = service.stage(request_id, jobs[:1], 0).chunks
    chunks = service.stage(request_id, jobs[1:], chunks).chunks
    service.submit([], request_id, chunks)
    service.admit(request_id, 0, admitted)
"""


def submit(person, name, script, *flags, vram=LARGE, cwd="/"):
    words = ["submit", "--parsable", "--name", name, "--vram", vram, *flags, "sh", "-c", script]
    return int(person.run(*words, cwd=cwd).stdout.split()[0])


def python(person, code):
    person.python(PRELUDE + code, cwd=PROJECT)


def sbatch(person, adjective, *flags):
    for noun, own in (("script", []), ("array", ["--array=1-2"])):
        words = ["sbatch", f"--job-name={adjective}-{noun}", *own, *flags, "job.sbatch"]
        person.run(*words, cwd=PROJECT)


def await_state(person, id, state):
    until(lambda: person.json("show", id)["state"] == state)


def set_up(ada, admin):
    ada.sh(f"git init --quiet {PROJECT}")
    for name, text in FILES.items():
        ada.execute("sh", "-c", 'printf %s "$1" > "$2"', "sh", text, name, cwd=PROJECT)
    admin.run("drain", "lab:1", "--reason", "fan")
    admin.run("reserve", "lab:2", "--for", "cy", "--until", "3600d")


def add_ended(ada, bob, admin):
    reports = 'echo "1 done" >> $VRAMQ_PROGRESS; echo \'{"loss": 0.5}\' >> $VRAMQ_REPORT'
    flags = ["--key", "k", "--group", "g", "--label", "paper=7", "--deadline", "3600d"]
    ids = [
        submit(ada, "complete", f"{reports}; echo the end", *flags),
        submit(ada, "failed", "echo attempt $VRAMQ_ATTEMPT; exit 3", "--retries", "1"),
        submit(ada, "timed out", "exec sleep 600", "--time", "1s"),
        submit(ada, "told", GREET, "--group", "told", "--notify", "mailto:ada@example.org"),
    ]
    submit(ada, "untold", GREET, "--group", "told", "--notify", "mailto:ada@example.org", "--hold")
    ada.run("cancel", submit(ada, "cancelled", GREET, "--hold"))
    bob.run("wait", submit(bob, "bob ended", GREET, "--owner", "bob"))
    bobs = submit(bob, "bob cancelled", GREET, "--owner", "bob", "--hold")
    admin.run("cancel", bobs, "--owner", "bob")
    ada.run("wait", *ids, status=1)
    curve = 'for n in 1 2 3; do echo "{\\"step\\": $n, \\"loss\\": 0.$n}" >> $VRAMQ_REPORT; done'
    pruned = submit(ada, "pruned", f"{curve}; exec sleep 600", "--group", "curves")
    until(lambda: ada.json("show", pruned)["figures"].get("step") == 3)
    ada.run("prune", pruned)
    ada.run("wait", pruned)
    sbatch(ada, "ended", "--wait")
    python(ada, ENDED_CALLS)


def add_running(ada):
    scripts = {
        "exited unrecorded": (
            "echo began; until [ -e gate ]; do sleep 0.1; done; "
            """echo '{"loss": 2}' >> $VRAMQ_REPORT; exit 7"""
        ),
        "lost": "echo attempt $VRAMQ_ATTEMPT; [ $VRAMQ_ATTEMPT = 2 ] || exec sleep 600",
        "stopping": "exec sleep 600",
    }
    ids = {name: submit(ada, name, text, vram="7G", cwd=PROJECT) for name, text in scripts.items()}
    for id in ids.values():
        await_state(ada, id, "running")
    return ids


def add_waiting(ada, bob):
    queued = submit(ada, "queued", f"{GREET}; printf '\udc80'", "--require", "zone=east")
    submit(ada, "dependent", GREET, "--after", queued)
    submit(ada, "after failure", GREET, "--after-failure", queued)
    sweep = ["--group", "sweep", "--param", "lr=1,2,3", "--max-running", "1"]
    submit(ada, "capped", "echo {lr}; sleep 0.2", *sweep)
    submit(ada, "after sweep", GREET, "--after-any", "sweep")
    submit(ada, "dated", GREET, "--deadline", "2999-01-01T00:00Z", "--preemptible")
    submit(ada, "held", GREET, "--hold")
    submit(ada, "later", GREET, "--begin", "2999-01-01T00:00Z")
    submit(ada, "auto", "true", vram="auto")
    submit(bob, "bob queued", GREET, "--owner", "bob")
    flags = ["--name", "snapshot", "--vram", LARGE, "--snapshot"]
    ada.run("submit", *flags, "sh", "greet.sh", cwd=PROJECT)
    flags = ["--name", "upload", "--vram", LARGE, "--upload"]
    ada.run("submit", *flags, "sh", "greet.sh", cwd=PROJECT)
    ada.sh("echo 'echo as edited' > greet.sh", cwd=PROJECT)
    sbatch(ada, "waiting")
    python(ada, WAITING_CALLS)


def add_starting(ada):
    await_state(ada, submit(ada, "starting", GREET, "--priority", "5", vram="1G"), "starting")


def add_unscheduled(ada):
    """Leaves work for the next scheduler: a group's message, and two sweeps to admit."""
    ada.run("cancel", "--group", "told")
    python(ada, STAGED_SWEEPS)
