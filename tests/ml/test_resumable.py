"""The examples that save their work and go on."""

import re
import sys

import pytest

from tests.support.processes import until
from tests.support.site import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]


@pytest.mark.parametrize("framework", ["pytorch", "lightning", "transformers"])
def test_a_trainer_that_is_interrupted_twice_counts_every_step_once(new_site, framework):
    site = new_site().up(cards="1x24G")
    example = ROOT / "examples" / "resumable" / f"with_{framework}.py"
    job = site.submit(sys.executable, example, vram=None, resumable=True, grace="5m")
    for _ in range(2):
        before = job.info().progress or 0
        until(lambda before=before: (job.info().progress or 0) > before + 0.02, timeout=300)
        site.submit("true", vram=None, priority=5).result(300)
    info = job.wait(300)
    assert (info.state, info.attempts) == ("complete", 3), job.logs()
    assert re.findall(r"(?m)^step (\d+)", job.logs()) == [str(step) for step in range(1, 301)]
