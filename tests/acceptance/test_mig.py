"""Devices in MIG mode, through the NVML stand-in."""

import pytest

from tests.support.processes import alive, until

pytestmark = pytest.mark.slow


def a100(instances):
    return {"name": "NVIDIA A100-SXM4-80GB", "total": 81920, "quirks": f"mig={instances}"}


def sizes(site):
    return {card["index"]: card["capacity_mb"] for card in site.json("gpus")}


@pytest.fixture
def lab(new_site, nvml):
    nvml.set_cards(a100("1:40192,5:9728"), {})
    return new_site(**nvml.variables).up(cards=None)


def test_each_instance_is_a_card_with_a_queue_and_goes_by_uuid(lab, nvml):
    assert sizes(lab) == {1: 24164, 100: 40192, 101: 9728}
    assert {"gpu1@lab", "gpu100@lab", "gpu101@lab"} < lab.store.hosts.find("lab").processes.keys()
    assert "MIG instance of gpu0" in lab.run("gpus").stdout
    uuids = {card["index"]: card["uuid"] for card in lab.json("gpus")}
    for vram, index in [("9G", 101), ("20G", 1), ("30G", 100)]:
        job = lab.submit(*nvml.command(2000, "measured"), vram=vram, env=lab.variables)
        info = job.wait(60)
        assert (info.gpus, info.peak_vram_mb, job.logs()) == ([index], 2000, f"{uuids[index]}\n")
    assert "the most is 1" in lab.run("submit", "--gpus", 2, "true", status=2).stderr


def test_an_xid_of_one_instance_spares_the_other(lab, nvml):
    large, small = lab.gated(vram="30G"), lab.gated(vram="9G")
    pid = large.started()
    small.started()
    nvml.set_cards(a100("1:40192,5:9728 ecc=1"), {})
    nvml.send_xid("GPU-1", 95, instance=5)
    small.started(2)
    assert [bool(card["problem"]) for card in lab.json("gpus")] == [False, False, True]
    assert alive(pid)


def test_a_new_partitioning_is_noticed_while_other_jobs_go_on(lab, nvml):
    running = lab.gated(vram="20G")
    pid = running.started()
    lab.run("drain", "lab:100")
    assert "so it can be reset" in lab.run("drain", "lab:101").stdout
    assert nvml.can_reset("GPU-1")
    nvml.set_cards(a100("0:80896"), {})
    lab.run("resume", "lab")
    until(lambda: sizes(lab) == {1: 24164, 100: 80896})
    assert lab.submit("true", vram="70G").wait(60).gpus == [100]

    nvml.set_cards({"total": 81920}, {})
    until(lambda: sizes(lab) == {0: 81520, 1: 24164})
    assert alive(pid)
    running.exit()
    assert (running.job.wait(60).state, running.job.info().attempts) == ("complete", 1)


def test_the_compute_instances_of_one_gpu_instance_divide_its_memory(new_site, nvml):
    nvml.set_cards(a100("1:40192,1:40192"))
    site = new_site(**nvml.variables).up(cards=None)
    assert sizes(site) == {100: 20096, 101: 20096}
    assert "a job gets at most one" in site.run("submit", "--gpus", 2, "true", status=2).stderr


def test_a_worker_can_be_given_single_instances(new_site, nvml):
    nvml.set_cards({}, a100("1:40192,5:9728"))
    assert sizes(new_site(**nvml.variables).up("--devices", "111", cards=None)) == {111: 9728}


def test_only_cards_after_a_partitioned_device_go_by_uuid(new_site, nvml):
    nvml.set_cards({}, a100("1:9728"), {})
    site = new_site(**nvml.variables).up(cards=None)
    for gpus, names in [(1, "0\n"), (2, "GPU-1,GPU-3\n")]:
        job = site.submit("printenv", "CUDA_VISIBLE_DEVICES", vram="20G", gpus=gpus)
        assert (job.wait(60).state, job.logs()) == ("complete", names)
