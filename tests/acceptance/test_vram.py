"""Learned sizes, running out, overruns and stalls, on two stand-in cards of 24164 MiB."""

import contextlib
import getpass
import json

import pytest

from tests.support.nvml import StandIn
from tests.support.processes import until
from tests.support.site import Site


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    nvml = StandIn(tmp_path_factory.mktemp("nvml"))
    nvml.set_cards({}, {})
    return nvml


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory, nvml):
    site = Site(tmp_path_factory.mktemp("lab"), VRAMQ_STALL_AFTER="3s", **nvml.variables)
    with contextlib.closing(site):
        yield site.up(cards=None)


@pytest.fixture
def hold(lab, nvml, tmp_path):
    """Submits a job that allocates. Each test has its own folder, and so its own kind."""

    def is_clear():
        cards = lab.store.hosts.find("lab").reading.cards.values()
        return not any(each.outside_mb or each.excess_mb for each in cards)

    until(is_clear)
    there = {"cwd": tmp_path, "env": lab.variables}
    return lambda *words, **options: lab.submit(*nvml.command(*words), **there | options)


def causes(lab, job):
    return [attempt.cause for attempt in lab.store.jobs.get(job.id).attempts]


def test_a_sweep_packs_itself_once_its_first_trial_has_ended(lab, hold, gate):
    first = hold(5120, "measured", "--seed", 1, vram="auto").wait(60)
    assert (first.vram_mb, first.peak_vram_mb) == (24164, 5120)
    trials = [hold(5120, gate, "--seed", seed, vram="auto") for seed in range(9)]
    until(lambda: sum(job.info().peak_vram_mb == 5120 for job in trials) == 8)
    assert [job.info().vram_mb for job in trials] == [5888] * 8 + [None]
    assert "needs 5.8 GiB on 1 GPU" in lab.run("why", trials[8].id).stdout
    gate.touch()
    assert {(info.state, info.attempts) for info in lab.client.wait(trials, 60)} == {
        ("complete", 1)
    }


def test_a_job_learned_at_5_that_needs_14_completes_and_corrects_its_kind(lab, hold):
    hold(5120, "measured", vram="auto").result(60)
    large = hold(14336, "measured", "--capped", vram="auto")
    assert (large.wait(60).state, causes(lab, large)) == ("complete", ["out_of_memory", "exited"])
    again = hold(14336, 0, "--capped", vram="auto").wait(60)
    assert (again.attempts, again.vram_mb) == (1, 16026)


def test_a_job_that_runs_out_gets_twice_as_much_up_to_the_largest_card(lab, hold):
    fits, never = (hold(size, 0, "--capped", vram="4G") for size in (9000, 30000))
    assert (fits.wait(60).state, fits.info().vram_mb, fits.info().attempts) == (
        "complete",
        16384,
        3,
    )
    assert (never.wait(60).vram_mb, never.info().attempts) == (24164, 4)
    assert "no card has more" in never.info().reason


def test_without_retry_oom_a_job_fails_and_says_what_to_ask_for(lab, hold):
    info = hold(6000, 0, "--capped", vram="4G", retries=2, retry_oom=False).wait(60)
    assert (info.state, info.attempts) == ("failed", 1)
    assert info.reason == "out of VRAM with 4.0 GiB booked. Ask for --vram 8G"
    survivor = lab.submit("echo", "CUDA out of memory", retry_oom=True).wait(60)
    assert (survivor.state, survivor.attempts) == ("complete", 1)


def test_a_job_crowded_out_by_an_outsider_runs_again_unchanged(lab, nvml, hold, gate, tmp_path):
    late = ["sh", "-c", 'until [ -e go ]; do sleep 0.05; done; exec "$@"', "sh"]
    job = lab.submit(*late, *nvml.command(7000, 0), vram="8G", cwd=tmp_path, env=nvml.variables)
    until(lambda: job.info().state == "running")
    outsider = nvml.outsider(20000, gate)
    until((nvml.folder / "held" / str(outsider.pid)).exists)
    (tmp_path / "go").touch()
    info = job.wait(60)
    assert (causes(lab, job), info.gpus, info.vram_mb) == (["crowded", "exited"], [1], 8192)

    who = f"pid {outsider.pid}, python"
    assert who in lab.run("gpus").stdout
    why = lab.run("why", lab.submit("true", gpus=2, vram="8G").id).stdout
    assert f"lab gpu0 has 4.1 GiB: 19.5 used outside the queue ({who}" in why
    assert f"user {getpass.getuser()})" in why
    gate.touch()
    outsider.wait()


def test_an_overrun_is_shown_and_counted(lab, hold, gate):
    job = hold(20000, gate, vram="4G")
    until(lambda: "over its VRAM booking" in (job.info().reason or ""))
    until(lambda: lab.json("gpus")[0]["busy_percent"] == 40)
    assert lab.json("gpus")[0]["free_mb"] == 24164 - 20000
    shown = lab.run("show", job.id).stdout
    for text in ("4.0 GiB on 1 GPU", "19.5 GiB, over its booking", "--vram 22G", "GPU 40% busy"):
        assert text in shown
    modest = hold(1000, "measured", vram="16G")
    assert modest.wait(60).gpus == [1]
    assert "--vram 1.5G would suit it better" in lab.run("show", modest.id).stdout


def test_an_overrun_gives_way_once_it_reaches_a_neighbours_booking(lab, nvml, hold, gate, tmp_path):
    def when(name, mib, **options):
        late = ["sh", "-c", f'until [ -e {name} ]; do sleep 0.05; done; exec "$@"', "sh"]
        options |= {"cwd": tmp_path, "env": nvml.variables}
        return lab.submit(*late, *nvml.command(mib, gate), **options)

    blocker = lab.submit("sleep", 600, vram=None)
    until(lambda: blocker.info().state == "running")
    greedy = when("grab", 14000, vram="4G")
    until(lambda: greedy.info().state == "running")
    honest = when("go", 15000, vram="16G", hold=True)
    lab.run("place", honest.id, f"lab:{greedy.info().gpus[0]}")
    (tmp_path / "grab").touch()
    until(lambda: greedy.info().state == "queued")
    assert greedy.info().reason == (
        "attempt 1: stopped at 13.7 GiB of VRAM, over the 4.0 GiB booked. Ask for --vram 15.5G"
    )
    (tmp_path / "go").touch()
    until(lambda: honest.info().peak_vram_mb == 15000)
    blocker.cancel()
    gate.touch()
    assert (honest.wait(60).state, causes(lab, honest)) == ("complete", ["exited"])
    assert (greedy.wait(60).state, greedy.info().vram_mb) == ("complete", 15656)


def test_enforce_stops_an_overrun(lab, hold, gate):
    within, over = (
        hold(size, gate, vram="4G", enforce=True, retry_oom=False) for size in (4096, 6000)
    )
    info = over.wait(60)
    assert (info.state, within.info().state) == ("failed", "running")
    assert info.reason.startswith("stopped at 5.9 GiB of VRAM, over the 4.0 GiB booked. Ask for")


@pytest.mark.slow
def test_the_cluster_can_enforce_for_every_job(new_site, nvml, hold, gate):
    site = new_site(VRAMQ_ENFORCE="true", **nvml.variables).up(cards=None)
    job = site.submit(*nvml.command(6000, gate), vram="4G", retry_oom=True, env=nvml.variables)
    until(lambda: job.info().attempts == 2)
    gate.touch()
    assert (job.wait(60).state, job.info().vram_mb) == ("complete", 8192)


def test_frameworks_are_capped_on_a_shared_card_unless_the_user_did(lab):
    def caps(**options):
        job = lab.python("import json, os; print(json.dumps(dict(os.environ)))", **options)
        job.result(60)
        env = json.loads(job.logs())
        return {name: env[name] for name in env if name.startswith(("XLA_", "TF_FORCE", "CUPY_"))}

    shared = caps(vram="6G")
    assert 5000 < float(shared["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * 24164 < 6144
    assert 5000 << 20 < int(shared["CUPY_GPU_MEMORY_LIMIT"]) < 6144 << 20
    assert shared["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    own = {"XLA_CLIENT_MEM_FRACTION": "0.1", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    own["CUPY_GPU_MEMORY_LIMIT"] = "1"
    assert caps(vram="6G", env=own) == own | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert caps(vram=None) == {}


def test_a_job_submitted_by_a_job_does_not_inherit_its_caps(lab):
    inner = ["submit", "--follow", "--", "sh", "-c", "echo cap=$CUPY_GPU_MEMORY_LIMIT."]
    outer = lab.submit(*inner, vram="2G", env=lab.variables)
    outer.result(60)
    assert "cap=." in outer.logs()


def test_claims_stand_beside_what_is_observed(lab, gate):
    code = f"""import os, time, vramq
vramq.progress(0)
while not os.path.exists({str(gate)!r}): time.sleep(0.05)
# With so little done, the ETA cannot run out during the test.
print('hi'); vramq.progress(1e-5); time.sleep(600)"""
    job = lab.python(code)
    until(lambda: job.info().progress == 0)
    gate.touch()
    until(lambda: (info := job.info()).progress and info.stalled)
    shown = lab.json("show", job.id)
    assert (shown["state"], shown["reason"], shown["progress"]) == ("running", "stalled", 1e-5)
    assert (shown["progress_per_s"] > 0, shown["eta_s"] > 0) == (True, True)
    assert shown["observed"]["silent_s"] >= 3
    assert "last output" in lab.run("show", job.id).stdout
    lab.submit("true", hold=True)
    assert [each["id"] for each in lab.json("ls", "--stalled")] == [job.id]


@pytest.mark.slow
def test_stall_ends_only_a_job_that_does_nothing(lab):
    working = lab.submit("sh", "-c", "while :; do :; done", stall="5s")
    until(lambda: working.info().state == "running")
    idle = lab.submit("sleep", 600, stall="5s").wait(60)
    assert (idle.state, idle.reason[:8], working.info().state) == ("failed", "stalled:", "running")
    assert lab.json("show", working.id)["observed"]["cpu_s"] > 0
