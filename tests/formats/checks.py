"""What must hold once `vramq up` has opened a recorded sample, in either mode."""

import itertools
import json
import ssl
import urllib.request

from tests.formats.samples import LISTINGS
from tests.support.processes import until

READ_RESULTS = """
import json, sys, vramq
client = vramq.Client()
jobs = {job.name: client.job(job.id, owner="ada") for job in client.jobs(owner="ada")}
results = {name: jobs[name].result(0) for name in sys.argv[1:]}
error = jobs["raised"].future().exception(60)
print(json.dumps(results | {"raised": type(error).__name__}))
"""
RESULTS = {
    "call": 3.0,
    "inline result": {"loss": 1.5},
    "large result": "r" * 20000,
    "inline payload": 42,
    "large payload": 20000,
}
STAGED = {"half admitted": 70001, "unadmitted": 70000}
NEVER_DUE = ("held", "later")


class Api:
    """Reads jobs over TLS, each with the token that its owner had when the sample was recorded."""

    def __init__(self, sample, port, certificate):
        self._tokens, self._port = sample.answers["tokens"], port
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def show(self, job):
        return json.loads(self._get(job, ""))

    def logs(self, job):
        return self._get(job, "/logs").decode(errors="surrogateescape")

    def _get(self, job, rest):
        request = urllib.request.Request(
            f"https://localhost:{self._port}/v1/jobs/{job['id']}{rest}",
            headers={"Authorization": f"Bearer {self._tokens[job['owner']]}"},
        )
        with self._opener.open(request) as reply:
            return reply.read()


def as_recorded(found, recorded):
    """Leaves out the fields that later releases have added."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {name: as_recorded(found[name], recorded[name]) for name in recorded.keys() & found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return [*map(as_recorded, found, recorded)]
    return found


def check_records(sample, api, admin):
    """Call it before a worker runs. `admin` runs commands."""
    # The scheduler takes back the placement of the job that was starting, in its own time.
    for job in (job for job in sample.answers["jobs"] if job["name"] != "starting"):
        assert as_recorded(api.show(job), job) == job
    for words in LISTINGS:
        recorded = sample.answers[words]
        assert recorded
        assert as_recorded(admin.json(*words.split())[: len(recorded)], recorded) == recorded
    assert admin.json("gpus")[1]["problem"].endswith(": fan")


def await_jobs(admin):
    """Returns the jobs by name, once all that can end have done so."""

    def ended():
        jobs = sorted(admin.json("ls", "--all"), key=lambda job: job["id"])
        is_admitted = sum(job["name"] in STAGED for job in jobs) == 6
        is_over = all(job["finished_at"] or job["name"] in NEVER_DUE for job in jobs)
        return is_admitted and is_over and jobs

    named = {}
    for job in until(ended, 180):
        named.setdefault(job["name"], []).append(job)
    return named


def check_ends(sample, jobs):
    ends = {
        "exited unrecorded": ("failed", 7, 1),
        "lost": ("complete", 0, 2),
        "stopping": ("cancelled", None, 1),
        "after failure": ("cancelled", None, 0),
        **dict.fromkeys(NEVER_DUE, ("queued", None, 0)),
    }
    for job in sample.answers["jobs"]:
        assert job["id"] in [each["id"] for each in jobs[job["name"]]]
        if job["finished_at"]:
            ends[job["name"]] = job["state"], job["exit_code"], job["attempts"]
    # A warm process may yield to another job and start again, so its call is checked instead.
    for job in itertools.chain(*(jobs[name] for name in jobs if name != "warm (warm)")):
        end = job["state"], job["exit_code"], job["attempts"]
        assert end == ends.get(job["name"], ("complete", 0, 1)), job
        # Card 1 is drained, and card 2 is reserved for someone else.
        assert job["gpus"] == ([0] if job["attempts"] else []), job

    capped = sorted(jobs["capped"], key=lambda job: job["started_at"])
    for chain in ([*capped, *jobs["after sweep"]], [*jobs["queued"], *jobs["dependent"]]):
        for first, second in itertools.pairwise(chain):
            assert first["finished_at"] <= second["started_at"]
    assert jobs["exited unrecorded"][0]["figures"] == {"loss": 2}
    assert jobs["auto"][0]["vram_mb"] == 5888


def check_output(sample, api, jobs, project, accounts):
    """`accounts` gives the account under which each owner's jobs should run."""
    for job in sample.answers["jobs"]:
        if (log := sample.answers["logs"].get(str(job["id"]))) is not None:
            assert api.logs(job) == log
    greeting = f"hello {accounts['ada']}\n"
    logs = {
        "queued": [f"{greeting}\udc80"],
        "starting": [greeting],
        "bob queued": [f"hello {accounts['bob']}\n"],
        "exited unrecorded": ["began\n"],
        "capped": ["1\n", "2\n", "3\n"],
        "snapshot": ["as submitted\n"],
        "waiting-script": ["hello waiting-script alone\n"],
        "waiting-array": ["hello waiting-array 1\n", "hello waiting-array 2\n"],
        **{name: [f"{n} 70000 {size}\n" for n in (1, 2, 3)] for name, size in STAGED.items()},
    }
    assert {name: [*map(api.logs, jobs[name])] for name in logs} == logs
    assert (project / "waiting-array-2.out").read_text() == "hello waiting-array 2\n"
    warm = project / "warm.txt"
    assert until(lambda: warm.exists() and warm.read_text()) == "warm call"


def check_format_2(api, jobs, person):
    """These are what format 1 did not have: curves, pruning, uploads and totals of usage."""
    assert jobs["pruned"][0]["pruned"]
    history = person.json("results", "curves", "--owner", "ada", "--history")
    assert [(row["step"], row["loss"]) for row in history] == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert api.logs(jobs["upload"][0]) == "as submitted\n"
    ran = [job for some in jobs.values() for job in some if job["started_at"]]
    assert sum(row["jobs"] for row in person.json("usage", "--since", "3650d")) == len(ran)


def check_results(printed):
    """Takes what READ_RESULTS has printed for the names in RESULTS."""
    assert json.loads(printed) == RESULTS | {"raised": "ZeroDivisionError"}


def check_message(mail):
    [(recipients, message)] = until(lambda: mail.mails)
    assert recipients == ["ada@example.org"]
    assert "told" in message["Subject"]


def check_steering(jobs, person):
    """A recorded key still names its job, and a recorded hold can be released."""
    flags = ["--parsable", "--owner", "ada", "--key", "k"]
    assert int(person.run("submit", *flags, "true").stdout) == jobs["complete"][0]["id"]
    person.run("release", jobs["held"][0]["id"], "--owner", "ada")
    person.run("wait", jobs["held"][0]["id"])
