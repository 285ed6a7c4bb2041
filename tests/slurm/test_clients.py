"""Tools that were written for Slurm, unchanged."""

import shutil

import pytest

from tests.support.site import JOBS
from tests.support.slurm import SlurmUser

pytestmark = [pytest.mark.slurm, pytest.mark.release, pytest.mark.timeout(600)]


@pytest.fixture
def slurm(new_site, new_namespace, tmp_path):
    """In a network of its own, since Dask and PyTorch listen on every interface."""
    prefix = new_namespace("--net", setup="ip link set lo up").prefix
    site = new_site(prefix=prefix, GLOO_SOCKET_IFNAME="lo", XDG_CACHE_HOME=tmp_path / "cache")
    shutil.copytree(JOBS / "slurm", tmp_path / "work")
    return SlurmUser(site.up(), tmp_path / "work")


def test_submitit(slurm):
    assert slurm("python with_submitit.py", timeout=500).splitlines() == [
        "function: 12",
        "array: [0, 1, 4]",
        "tasks: [(0, 2), (1, 2)]",
        "failure: ZeroDivisionError",
        "cancel: CANCELLED",
        "requeue: went on from step 1",
    ]


def test_a_hydra_multirun(slurm):
    launcher = "hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1"
    slurm(f"python with_hydra.py --multirun {launcher} +rate=1,2,3", timeout=500)
    assert [slurm.read(f"rate-{rate}") for rate in (1, 2, 3)] == ["task 0", "task 1", "task 2"]


def test_a_dask_cluster(slurm):
    assert slurm("python with_dask.py", timeout=500) == "285 from 2 jobs\n"
    assert all(slurm.ending(id).startswith(("CANCELLED", "COMPLETED")) for id in (1, 2))
    assert slurm("squeue -h") == ""


def test_parsl_with_its_default_provider(slurm):
    printed = slurm("python with_parsl.py", timeout=300)
    assert printed == "(0, '1', '0,1') (1, '1', '0,1') (4, '1', '0,1')\n"
    assert slurm.ending(1).startswith(("CANCELLED", "COMPLETED"))


def test_a_snakemake_workflow(slurm):
    soon = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    slurm(f"snakemake --executor slurm --jobs 2 --latency-wait 5 {soon}", timeout=500)
    assert slurm.read("both.txt") == "a on 1 card\nb on 1 card\n"
    assert slurm("sacct -PnX -o State").split() == ["COMPLETED"] * 3


def test_lightning_under_srun(slurm):
    lines = slurm.output(
        "#SBATCH --ntasks-per-node=2 --gres=gpu:2", "srun python with_lightning.py"
    )
    assert sorted(line for line in lines if line.startswith("rank ")) == [
        f"rank {rank} of 2 in SLURMEnvironment: the ranks sum to 1" for rank in (0, 1)
    ]
