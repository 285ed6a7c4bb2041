"""Sweeps of busy and of light trials on a live stack, with two cards of the NVML stand-in."""

from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from benchmarks.stack import running, scratch_folder
from tests.support.nvml import StandIn

TRIAL_S = 30
# Description: the trials, how busy they are, their --vram, and the quirks of the cards.
SWEEPS = {
    "busy trials": (8, 100, "2G", ""),
    "busy trials, one on each card": (8, 100, "whole", ""),
    "busy trials, as many as fit": (8, 100, "2G", "no-rates"),
    "light trials": (40, 15, "2300M", ""),
    "light trials, as many as fit": (40, 15, "2300M", "no-rates"),
}


def mean_completion_s(trials, percent, vram, quirks):
    with scratch_folder() as folder:
        nvml = StandIn(folder)
        nvml.set_cards(*[{"quirks": quirks}] * 2)
        with running(cards=None, VRAMQ_MAX_JOBS=64, **nvml.variables) as site:
            command = nvml.trainer(1000, percent, TRIAL_S)
            jobs = [site.submit(*command, vram=vram, env=nvml.variables) for _ in range(trials)]
            ended = site.client.wait(jobs)
            assert {each.state for each in ended} == {"complete"}
            return fmean((each.finished_at - each.submitted_at).total_seconds() for each in ended)


if __name__ == "__main__":
    # The trials only sleep, so the stacks do not disturb each other.
    with ProcessPoolExecutor(len(SWEEPS)) as pool:
        means = pool.map(mean_completion_s, *zip(*SWEEPS.values(), strict=True))
        for name, mean_s in zip(SWEEPS, means, strict=True):
            print(f"{name}: {mean_s:.1f} s")
