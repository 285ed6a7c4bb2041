"""Cards that fail, through the NVML stand-in."""

import pytest

from tests.support.processes import alive, until

pytestmark = pytest.mark.failures


def worker(site):
    return site.json("workers")["workers"][0]


def card_problems(site):
    host = site.store.hosts.find("lab")
    return [host.card_problem(card) for card in host.inventory.cards]


def test_the_jobs_of_a_lost_card_run_elsewhere_without_using_retries(new_site, nvml):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    site.run("drain", "lab:1")
    hangs, crashes = site.gated(), site.gated()
    first = hangs.started()
    crashes.started()
    site.run("resume", "lab")
    nvml.set_cards({"quirks": "lost"}, {})
    crashes.exit(1)

    hangs.started(2)
    assert (alive(first), hangs.job.info().gpus) == (False, [1])
    assert (crashes.job.wait(60).attempts, crashes.job.info().gpus) == (2, [1])
    found = worker(site)
    assert (found["status"], "gpu0: the driver has lost it" in found["reason"]) == (
        "degraded",
        True,
    )
    nvml.set_cards({}, {})
    until(lambda: card_problems(site) == [None, None])


def test_a_card_on_which_jobs_keep_failing_is_taken_out(new_site, nvml):
    nvml.set_cards({}, {})
    site = new_site(**nvml.variables).up(cards=None)
    command = ["sh", "-c", "[ $CUDA_VISIBLE_DEVICES = 1 ]"]
    for _ in range(3):
        site.submit(*command, retries=1).result(60)
    assert site.submit(*command).wait(60).state == "complete"
    found = worker(site)
    assert (found["status"], "gpu0: taken out" in found["reason"]) == ("degraded", True)
    site.run("resume", "lab:0")
    assert site.submit("true").wait(60).gpus == [0]


def test_nvml_that_hangs_or_crashes_costs_only_that_card_and_no_job(new_site, nvml):
    nvml.set_cards({}, {}, {})
    site = new_site(**nvml.variables).up(cards=None)
    running = site.gated(gpus=2)
    pid = running.started()
    nvml.set_cards({"quirks": "hang"}, {"quirks": "crash"}, {})
    until(lambda: card_problems(site) == ["NVML hangs on it", "NVML crashes on it", None])
    assert site.submit("true").wait(60).gpus == [2]
    assert (alive(pid), running.job.info().attempts) == (True, 1)


def test_cards_that_cannot_be_used_are_left_out_at_the_start(new_site, nvml):
    nvml.set_cards(*({"quirks": quirk} for quirk in ("mig", "lost", "crash", "hang", "")))
    site = new_site(**nvml.variables)
    printed = site.run("up", "--no-flower", "--devices", "0,1,2,3,4").stdout
    for index, text in enumerate(["it is in MIG mode", "the driver has", "NVML cra", "NVML hangs"]):
        assert f"gpu{index} is left out: {text}" in printed
    assert (site.submit("true").wait(60).gpus, worker(site)["status"]) == ([4], "degraded")


@pytest.fixture
def lab(new_site, nvml):
    """Two cards, which the agent has begun to read."""
    nvml.set_cards({"quirks": "ecc=0 recovery=0"}, {})
    site = new_site(**nvml.variables).up(cards=None)
    until(lambda: card_problems(site) == [None, None])
    return site


def test_an_xid_moves_a_cards_jobs_and_keeps_it_out_until_it_is_reset_and_resumed(lab, nvml):
    running = lab.gated()
    pid = running.started()
    nvml.send_xid("GPU-1", 48)
    running.started(2)
    assert (alive(pid), running.job.info().gpus) == (False, [1])
    assert "lab:0: Xid 48, an uncorrected memory error. Drain it, reset" in lab.run("gpus").stdout

    lab.run("down")
    lab.up(cards=None)
    assert (worker(lab)["status"], lab.submit("true").wait(60).gpus) == ("degraded", [1])
    assert "lab:0 stays out: Xid 48" in lab.run("resume", "lab").stdout
    assert not nvml.can_reset("GPU-1")
    assert "so it can be reset" in lab.run("drain", "lab:0").stdout
    assert (nvml.can_reset("GPU-1"), nvml.can_reset("GPU-2")) == (True, False)
    lab.run("resume", "lab:0")
    assert lab.submit("true", vram="24G").wait(60).gpus == [0]


def test_a_job_that_dies_of_an_xid_before_it_is_stopped_keeps_its_retries(lab, nvml):
    dies_on_card_0 = f"[ $CUDA_VISIBLE_DEVICES = 1 ] || ! echo GPU-1 79 -1 >> {nvml.folder}/xids"
    info = lab.submit("sh", "-c", dies_on_card_0).wait(60)
    assert (info.state, info.attempts, info.gpus) == ("complete", 2, [1])
    assert "Xid 79, it has fallen off the bus. Reboot the host" in lab.run("gpus").stdout


def test_a_jobs_own_xid_fails_that_job_alone(lab, nvml):
    lab.run("drain", "lab:1")
    neighbour = lab.gated()
    neighbour.started()
    sends = f"printf 'GPU-1 %s -1\\n' 31 69 141 145 >> {nvml.folder}/xids"
    info = lab.submit("sh", "-c", f"{sends}; exit 1").wait(60)
    assert (info.state, info.attempts, info.gpus) == ("failed", 1, [0])
    assert lab.submit("true").wait(60).gpus == [0]
    assert (len(neighbour.starts()), card_problems(lab)[0]) == (1, None)


@pytest.mark.parametrize(
    ("quirks", "text"),
    [
        ("ecc=2", "uncorrected ECC errors (2). Drain it"),
        ("remap-failed", "Have the card replaced"),
        ("recovery=2", "the driver asks for a reboot"),
    ],
)
def test_a_card_whose_health_fails_loses_its_jobs(lab, nvml, quirks, text):
    running = lab.gated()
    running.started()
    nvml.set_cards({"quirks": quirks}, {"quirks": "remap-pending corrected=9 ecc=0"})
    running.started(2)
    assert running.job.info().gpus == [1]
    assert text in lab.run("gpus").stdout


def test_a_lost_card_does_not_hide_the_next_nor_shift_its_jobs(new_site, nvml):
    nvml.set_cards({"quirks": "lost"}, {}, {})
    site = new_site(**nvml.variables).up(cards=None)
    job = site.submit(*nvml.command(500, "measured"), env=site.variables)
    assert (job.wait(60).gpus, job.logs()) == ([1], "GPU-2\n")


def test_a_drained_card_is_watched_until_its_last_job_ends(lab, nvml):
    running = lab.gated()
    running.started()
    assert "let go" not in lab.run("drain", "lab").stdout
    until(lambda: nvml.can_reset("GPU-2"))
    assert not nvml.can_reset("GPU-1")
    running.exit()
    until(lambda: [card["released"] for card in lab.json("gpus")] == [True, True])
    assert nvml.can_reset("GPU-1")


@pytest.mark.parametrize("quirks", ["fabric=2", "fabric=3 fabric-error=27"])
def test_jobs_wait_for_a_fabric_that_is_not_ready(new_site, nvml, quirks):
    nvml.set_cards({"quirks": quirks})
    site = new_site(**nvml.variables).up(cards=None)
    job = site.submit(*nvml.command(500, 0), env=site.variables)
    site.barrier()
    assert "nvidia-fabricmanager" in site.run("why", job.id).stdout
    nvml.set_cards({"quirks": "fabric=3"})
    assert (job.wait(60).state, job.info().attempts) == ("complete", 1)


def test_a_job_waits_again_if_only_cuda_knows_that_the_fabric_is_not_ready(new_site, nvml):
    nvml.set_cards({"quirks": "error-802"})
    site = new_site(**nvml.variables).up(cards=None)
    job = site.submit(*nvml.command(500, 0), env=site.variables)
    until(lambda: "(CUDA error 802)" in (job.info().reason or ""))
    nvml.set_cards({})
    assert job.wait(60).state == "complete"
