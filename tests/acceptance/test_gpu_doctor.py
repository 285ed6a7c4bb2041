"""`doctor --gpu`, on the stand-ins for NVML and CUDA. test_real_gpu.py runs it on real cards."""

import json

import pytest

pytestmark = pytest.mark.slow


def card(bus, quirks=""):
    return {"bus": bus, "uuid": f"GPU-0a1b2c3d-0000-1111-2222-{bus:012}", "quirks": quirks}


def verdicts(site, status=0):
    findings = json.loads(site.run("doctor", "--gpu", "--json", status=status).stdout)
    return {each["check"]: (each["verdict"], each["detail"]) for each in findings}


@pytest.mark.parametrize("is_up", [False, True])
def test_sound_cards_pass_every_trial(new_site, nvml, tmp_path, is_up):
    nvml.set_cards(card(2, "pcie=1 ecc=0"), card(1, "pcie=1"), card(3, "mig=1:9728"))
    site = new_site(**nvml.variables, XDG_CONFIG_HOME=tmp_path)
    if is_up:
        site.up(cards=None)
    else:
        (tmp_path / "vramq").mkdir()
        (tmp_path / "vramq/config.toml").write_text('fake_gpus = "1x8G"')
    found = verdicts(site)
    trials = ("pinning", "trial", "memory", "release", "enforce", "links", "health", "gpu120")
    assert {check: found[check][0] for check in trials} == dict.fromkeys(trials, "ok"), found
    assert bool(site.home.daemon_pid("agent")) == is_up


def test_a_card_that_cuda_numbers_differently_is_a_problem(new_site, nvml):
    nvml.set_cards(card(2, "misnumbered"), card(1))
    found = verdicts(new_site(**nvml.variables), status=1)
    assert (found["pinning"][0], found["trial"][0]) == ("problem", "problem")
    assert f"in place of {card(1)['uuid']}" in found["pinning"][1]


def test_faults_and_cudas_errors_are_named(new_site, nvml):
    nvml.set_cards(card(1, "error-802 ecc=3"))
    found = verdicts(new_site(**nvml.variables), status=1)
    assert "uncorrected ECC errors (3)" in found["health"][1]
    assert "cuInit gave error 802 (CUDA_ERROR_SYSTEM_NOT_READY)" in found["pinning"][1]


def test_without_the_hosts_pids_enforcement_is_said_not_to_work(new_site, nvml):
    nvml.set_cards(card(1, "foreign-pids"))
    verdict, detail = verdicts(new_site(**nvml.variables))["enforce"]
    assert (verdict, "share the host's pids" in detail) == ("warning", True)


def test_without_a_driver_there_is_nothing_to_try(new_site, nvml):
    assert "no NVIDIA driver" in verdicts(new_site(**nvml.variables), status=1)["driver"][1]
