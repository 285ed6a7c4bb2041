"""vramq prints what the real Slurm did. `make compare-slurm` records Slurm's answers."""

import contextlib

import pytest

from tests.slurm import comparison
from tests.support.site import Site

pytestmark = pytest.mark.slurm
# The daemons load this, and so find the hardware of the node in tests/support/real_slurm.py.
HARDWARE = """
import os, psutil
os.sched_getaffinity = lambda pid: {0, 1, 2, 3}
psutil.virtual_memory = lambda real=psutil.virtual_memory: real()._replace(total=8 << 30)
"""


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardware")
    (folder / "sitecustomize.py").write_text(HARDWARE)
    with contextlib.closing(Site(tmp_path_factory.mktemp("lab"))) as site:
        site.run("up", "--fake-gpus", "2x24G", "--no-flower", env={"PYTHONPATH": str(folder)})
        assert site.store.hosts.find("lab").inventory.millicores == 4000
        yield site


@pytest.mark.parametrize("case", comparison.cases(), ids=lambda case: case.name)
def test_vramq_answers_as_slurm_does(slurm, case):
    assert case.run(slurm.folder, slurm.env) == comparison.expected(case.name)
