"""24 trials that hold 5 GiB for 4 s, on two 24 GiB stand-in cards: whole cards against `auto`."""

import time

from benchmarks import stack
from tests.support.nvml import StandIn

with stack.scratch_folder() as folder:
    nvml = StandIn(folder)
    nvml.set_cards({}, {})
    with stack.running(cards=None, **nvml.variables) as site:
        seconds = {}
        for vram in (None, "auto"):
            trials = [
                {"command": nvml.command(5120, 4, "--seed", n), "vram": vram, "env": nvml.variables}
                for n in range(24)
            ]
            start = time.monotonic()
            infos = site.client.wait(site.client.submit_many(trials))
            seconds[vram] = time.monotonic() - start
            # A trial that finds its card full fails, so none did.
            assert {(info.state, info.attempts) for info in infos} == {("complete", 1)}
    share = seconds["auto"] / seconds[None]
    print(f"whole cards {seconds[None]:.1f} s, auto {seconds['auto']:.1f} s: {share:.0%}")
