"""Real frameworks on a real card: `pytest -m gpu`. The card needs 12 GiB, and no other work.

With `-m release`, the same tests and programs are rehearsed on stand-ins for the card and the
frameworks. That tries the tests and vramq's decisions, but proves nothing about CUDA.
"""

import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from statistics import fmean

import pytest

from tests.support.nvml import StandIn
from tests.support.processes import until
from tests.support.site import JOBS, ROOT, Site
from vramq.broker.model.states import FINAL_STATES
from vramq.gpu_worker.agent.discovery import discover
from vramq.views import cluster_views

# The first import of a framework may have to read it from a slow disk.
START_S = 90
# vramq reacts within seconds. A short wait keeps a test that fails from using up the card's time.
REACT_S = 20
UNCAPPED = {"VRAMQ_TORCH_FRACTION": "1"}
# A limit that the host has set would win over vramq's.
HOSTS_LIMITS = re.compile(r"PYTORCH_.*ALLOC_CONF|XLA_(PYTHON_)?CLIENT_.*|CUPY_GPU_MEMORY_LIMIT")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(None, id="real", marks=pytest.mark.gpu),
        pytest.param([81559], id="stand-in-1x80G", marks=pytest.mark.release),
        pytest.param([12288, 12288], id="stand-in-2x12G", marks=pytest.mark.release),
    ],
)
def _shared_lab(request, tmp_path_factory):
    if sizes := request.param:
        nvml = StandIn(tmp_path_factory.mktemp("nvml"))
        indices = range(len(sizes))
        nvml.set_cards(
            *({"total": sizes[n], "uuid": f"GPU-0a1b2c3d-0000-1111-2222-{n:012}"} for n in indices)
        )
        variables = nvml.variables | {"PYTHONPATH": str(ROOT / "tests/support/framework_stand_ins")}
    else:
        variables, indices = {}, [card.index for card in discover().cards if not card.is_mig][:2]
        if not indices:
            pytest.skip("no NVIDIA card")
        require("torch")
    with contextlib.closing(Site(tmp_path_factory.mktemp("lab"), **variables)) as site:
        site.stand_ins = variables
        yield site.up("--devices", ",".join(map(str, indices)), cards=None)


def require(module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")


class Bench:
    """One test's use of the first card. Its jobs have their own folder, and so are of new kinds."""

    def __init__(self, lab, folder):
        self.lab, self._folder = lab, folder
        self.jobs = []
        self.where, *self.spares = (f"lab:{card['index']}" for card in self.cards())

    def cards(self):
        """Returns what `gpus --json` would, without the second that a command takes to start."""
        host = self.lab.store.hosts.find("lab")
        return [cluster_views.gpu(host, card) for card in host.inventory.cards]

    def card(self):
        return self.cards()[0]

    def submit(self, program, *words, env=None, **options):
        options |= {"cwd": self._folder, "env": self.lab.stand_ins | (env or {})}
        self.jobs.append(self.lab.submit(*command(program, *words), **options))
        return self.jobs[-1]

    def place(self, program, *words, **options):
        """Starts a job beside others at once, where vramq would first watch them."""
        job = self.submit(program, *words, hold=True, **options)
        self.lab.run("place", job.id, self.where)
        return job

    def causes(self, job):
        return [attempt.cause for attempt in self.lab.store.jobs.get(job.id).attempts]

    def wait_until_settled(self, job):
        """Waits until vramq trusts how busy the job is, and so knows that of its kind."""
        hear(job)
        jobs = self.lab.store.jobs
        until(lambda: jobs.get(job.id).attempts[-1].members[0].busy_basis == "settled", 2 * REACT_S)

    def print_state(self):
        print(self.lab.run("gpus").stdout)
        for job in self.jobs:
            print(self.lab.run("show", job.id).stdout, job.logs()[-6000:], sep="\n")
            if job.info().state == "queued":
                print(self.lab.run("why", job.id, status=None).stdout)
        for log in sorted(self.lab.home.path.glob("daemons/*.log")):
            print(f"The end of {log}:", log.read_text(errors="replace")[-600:], sep="\n")


@pytest.fixture
def bench(lab, tmp_path, monkeypatch, request):
    for name in [*filter(HOSTS_LIMITS.fullmatch, os.environ)]:
        monkeypatch.delenv(name)
    bench = Bench(lab, tmp_path)
    # A test that got the card taken out must not fail all the later ones.
    if bench.card()["problem"]:
        lab.run("resume", bench.where)
    for spare in bench.spares:
        lab.run("drain", spare)
    # The card's last reading may still count an earlier test's overrun.
    until(lambda: not bench.card()["excess_mb"], REACT_S)
    failures = request.session.testsfailed
    yield bench
    if request.session.testsfailed > failures:
        bench.print_state()


@pytest.fixture
def report(capsys):
    """Prints what was measured, even if the test passes."""

    def write(text):
        with capsys.disabled():
            print(f"\n    {text}", end=" ")

    return write


def command(program, *words):
    return [sys.executable, str(JOBS / "gpu" / program), *map(str, words)]


def said(job):
    """Returns the JSON objects in a job's output, where a framework's warnings may stand too."""
    return [json.loads(text) for text in re.findall(r'\{"[a-z_]+": [^{}\n]*\}', job.logs())]


def hear(job, count=1):
    """Waits until the job has said so many things. It fails at once if the job ends without."""
    until(lambda: len(said(job)) >= count or job.info().state in FINAL_STATES, START_S)
    found = said(job)
    assert len(found) >= count, job.info().reason
    return found


def peak_mb(job, least_mb):
    until(lambda: (job.info().peak_vram_mb or 0) >= least_mb, REACT_S)
    return job.info().peak_vram_mb


def wait_until_stopped(bench, job):
    until(lambda: said(job) or any(bench.causes(job)), START_S)
    with contextlib.suppress(AssertionError):
        until(lambda: any(bench.causes(job)), REACT_S)
    assert bench.causes(job)[0] == "out_of_memory", (
        "An overrun shows only in each process's VRAM. In a container, share the host's pids."
    )


def test_the_doctor_finds_nothing_wrong(bench, report):
    found = json.loads(bench.lab.run("doctor", "--gpu", "--json", status=None).stdout)
    for each in found:
        report("{verdict}: {check}: {detail}".format(**each))
    verdicts = {each["check"]: each["verdict"] for each in found}
    trials = ("pinning", "trial", "memory", "release", "enforce")
    assert {name: verdicts.get(name) for name in trials} == dict.fromkeys(trials, "ok")
    assert "problem" not in verdicts.values()


def test_a_job_sees_only_its_card_and_its_vram_is_measured(bench, gate, report):
    job = bench.submit("hold.py", 1024, "--until", gate, vram="2G")
    [seen] = hear(job)
    assert seen["cards"] == 1
    assert bench.card()["uuid"].endswith(seen["uuid"])
    report(f"With 1024 MiB of tensors, vramq measured {peak_mb(job, 1024)} MiB.")
    until(lambda: bench.card()["used_mb"] >= 1024, REACT_S)
    used_mb = bench.card()["used_mb"]
    job.cancel()
    until(lambda: bench.card()["used_mb"] <= used_mb - 1024, REACT_S)


def test_a_size_is_learned(bench, gate):
    job = bench.submit("hold.py", 1024, "--until", gate, vram="auto")
    hear(job)
    peak_mb(job, 1024)
    gate.touch()
    first = job.wait(REACT_S)
    second = bench.submit("hold.py", 1024, vram="auto").wait(START_S)
    assert (first.state, second.state, second.attempts) == ("complete", "complete", 1)
    assert first.peak_vram_mb < second.vram_mb < first.vram_mb


def test_enforce_stops_an_overrun(bench, gate):
    options = {"vram": "1G", "env": UNCAPPED, "enforce": True, "retry_oom": False}
    job = bench.submit("hold.py", 2048, "--until", gate, **options)
    wait_until_stopped(bench, job)
    assert re.match(r"stopped at .* over the 1\.0 GiB booked", job.wait(REACT_S).reason)


def test_a_greedy_neighbour_gives_way_and_runs_again_with_more(bench, gate, tmp_path):
    # The bookings leave 1 GiB of any card, and the two jobs' tensors would not fit on it together.
    booked_mb = bench.card()["capacity_mb"] - 3072
    needs_mb, go = booked_mb - 1536, tmp_path / "go"
    honest = bench.submit("hold.py", needs_mb, "--after", go, vram=booked_mb)
    until(lambda: honest.info().state == "running" and bench.card()["free_mb"] >= 2048, REACT_S)
    greedy = bench.place("hold.py", 5120, "--until", gate, vram="2G", env=UNCAPPED)
    wait_until_stopped(bench, greedy)
    assert re.search(r"stopped at .* over the 2\.0 GiB booked", greedy.info().reason)

    until(lambda: bench.card()["used_mb"] < 3072, REACT_S)
    go.touch()
    gate.touch()
    assert (honest.wait(START_S).state, bench.causes(honest)) == ("complete", ["exited"])
    assert greedy.wait(START_S).state == "complete"
    assert (greedy.info().attempts, greedy.info().vram_mb >= 4096) == (2, True)


# Description: the job's variables, and whether its cache stays within its booking.
CACHES = {
    "by default": ({}, True),
    # This hides vramq's own variable from PyTorch, so only the shim can set the limit. With
    # expandable segments, this job's cache would not grow even without one.
    "beside the user's setting": ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, True),
    "but not with the cap lifted": (UNCAPPED, False),
}


@pytest.mark.parametrize(("env", "stays_within"), CACHES.values(), ids=CACHES)
def test_pytorchs_cache_stays_within_the_booking(bench, report, env, stays_within):
    job = bench.submit("cache.py", 800, 900, 1000, 1100, vram=3072, env=env)
    cached_mb = hear(job)[0]["most_cached_mb"]
    assert (cached_mb <= 3072) == stays_within, f"PyTorch cached {cached_mb} MiB"
    # A driver that gives no VRAM for each process lets vramq measure no more than the booking.
    measured_mb = peak_mb(job, min(cached_mb, 3072))
    report(f"Of 3072 MiB booked, PyTorch cached {cached_mb}, and vramq measured {measured_mb}.")
    assert measured_mb <= 3072 or not stays_within
    assert (job.info().state, job.info().attempts) == ("running", 1)


# Framework: the module that it needs to use a card, and the words of its error.
OOMS = {
    "torch": ("torch", "CUDA out of memory"),
    "jax": ("jax_plugins", "RESOURCE_EXHAUSTED"),
    "cupy": ("cupy", "OutOfMemoryError"),
}


@pytest.mark.parametrize("framework", OOMS)
def test_a_framework_runs_out_at_its_booking_and_gets_twice_as_much(bench, framework):
    module, words = OOMS[framework]
    if not bench.lab.stand_ins:
        require(framework)
        require(module)
    job = bench.submit("hold.py", 2048, "--framework", framework, vram="2G")
    info = job.wait(START_S)
    assert (info.state, bench.causes(job)) == ("complete", ["out_of_memory", "exited"])
    assert (info.vram_mb, words in job.logs()) == (4096, True)


def test_a_device_side_assert_fails_only_its_job(bench):
    bystander = bench.submit("steps.py", 20, vram="2G")
    # The culprit's kernel must fail while the bystander has the card open.
    hear(bystander)
    culprit = bench.place("bad_index.py", vram="2G")
    assert (culprit.wait(START_S).state, bench.causes(culprit)) == ("failed", ["exited"])
    assert "device-side assert" in culprit.logs()

    assert bench.card()["problem"] is None
    assert bench.place("hold.py", 256, vram="2G").wait(START_S).state == "complete"
    hear(bystander, len(said(bystander)) + 1)
    assert (bench.card()["problem"], bench.causes(bystander)) == (None, [None])


def test_nccl_adds_up_over_the_jobs_cards(bench, tmp_path, report):
    for spare in bench.spares:
        bench.lab.run("resume", spare)
    cards = bench.cards()
    size = len(cards)
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "WARN"}
    options = {"gpus": size, "tasks": size, "vram": "4G", "env": env}
    job = bench.submit("all_reduce.py", tmp_path / "meeting", **options)
    assert (job.wait(START_S).state, bench.causes(job)) == ("complete", ["exited"])
    ranks = sorted(said(job), key=lambda each: each["rank"])
    assert [each["total"] for each in ranks] == [sum(range(size + 1))] * size
    for rank, index in zip(ranks, job.info().gpus, strict=True):
        assert {card["index"]: card["uuid"] for card in cards}[index].endswith(rank["uuid"])
    report(f"The world size was {size}.")


def report_speeds(bench, report, label, *jobs):
    """Reports three seconds in which all of the jobs compute, beside what vramq has measured."""
    for job in jobs:
        hear(job)
    # The second that has already begun does not count.
    firsts = [len(said(job)) + 1 for job in jobs]
    seconds = [hear(job, first + 3)[first:] for job, first in zip(jobs, firsts, strict=True)]
    figures = "busy_percent {busy_percent}, load_percent {load_percent}"
    report(f"{label}: the card has {figures.format(**bench.card())}")
    for job, own in zip(jobs, seconds, strict=True):
        shown, speed = bench.lab.json("show", job.id), fmean(each["steps_per_s"] for each in own)
        figures = "busy_percent {busy_percent}, slowed_s {slowed_s}".format(**shown)
        report(f"    job {job.id}: {speed:.1f} steps/s, {figures}")


@pytest.mark.parametrize(("percent", "shares"), [(100, False), (20, True)], ids=["busy", "light"])
def test_a_busy_pair_takes_turns_and_a_light_pair_shares(bench, report, percent, shares):
    first = bench.submit("steps.py", percent, vram="2G")
    report_speeds(bench, report, "Alone", first)
    bench.wait_until_settled(first)
    second = bench.submit("steps.py", percent, vram="2G")
    bench.lab.barrier()
    why = None
    if second.info().state == "queued":
        why = bench.lab.run("why", second.id).stdout
        # The speeds show whether vramq was right to keep them apart.
        bench.lab.run("place", second.id, bench.where, status=None)
    report_speeds(bench, report, "Together, by force" if why else "Together", first, second)
    assert why is None if shares else "would not pay" in str(why)
    assert [bench.causes(job) for job in (first, second)] == [[None], [None]]


# This comes last, since vramq keeps an outsider's room free for some seconds after it has gone.
def test_an_outsider_is_named(bench, gate):
    pinning = {"CUDA_VISIBLE_DEVICES": bench.card()["uuid"]}
    env = os.environ | bench.lab.stand_ins | pinning
    holder = command("hold.py", 2048, "--until", gate)
    with subprocess.Popen(holder, env=env) as outsider:
        try:
            until(lambda: bench.card()["outside_mb"] >= 2048 or outsider.poll(), START_S)
            waiting = bench.submit("hold.py", 256, vram=None)
            until(lambda: f"pid {outsider.pid}" in bench.lab.run("why", waiting.id).stdout, REACT_S)
        finally:
            outsider.kill()
