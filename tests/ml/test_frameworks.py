"""Lightning, DeepSpeed and accelerate, on simulated cards and so on the CPU."""

import re
import sys

import pytest

from tests.support.site import JOBS

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]
TRAINERS = JOBS / "frameworks"
ON_CPU = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
LIGHTNING = [sys.executable, TRAINERS / "with_lightning.py"]
DEEPSPEED = ["deepspeed", TRAINERS / "with_deepspeed.py"]
# Without a card, --multi_gpu still starts the processes, and the script then uses the CPU.
ACCELERATE = ["accelerate", "launch", "--multi_gpu"]
ACCELERATED = TRAINERS / "with_accelerate.py"


def train(site, folder, command, processes, **options):
    """Runs two jobs that must overlap. Returns each one's ranks, group sizes and ports."""
    (folder / "meeting").mkdir()
    command = [*command, folder / "meeting", 2 * processes]
    jobs = [site.submit(*map(str, command), env=ON_CPU, **options) for _ in range(2)]
    for job in jobs:
        assert job.wait(600).state == "complete", job.logs()
    return [sorted(re.findall(r"rank (\d) of (\d) on port (\d+)", job.logs())) for job in jobs]


def assert_are_two_whole_groups(reports, processes):
    ports = [report[0][2] for report in reports]
    assert reports == [[(str(n), str(processes), port) for n in range(processes)] for port in ports]
    assert len({*ports, "29500"}) == 3


@pytest.mark.parametrize(
    ("command", "processes"),
    [(LIGHTNING, 2), (DEEPSPEED, 1), ([*ACCELERATE, "--num_processes", 2, ACCELERATED], 2)],
    ids=["lightning", "deepspeed", "accelerate"],
)
def test_two_jobs_share_a_host(pair, tmp_path, command, processes):
    assert_are_two_whole_groups(train(pair, tmp_path, command, processes, host="lab"), processes)


@pytest.mark.parametrize(
    "command", [LIGHTNING, [*ACCELERATE, ACCELERATED]], ids=["lightning", "accelerate"]
)
def test_two_gangs_share_two_hosts(pair, tmp_path, command):
    assert_are_two_whole_groups(train(pair, tmp_path, command, 2, nodes=2), 2)
