import pytest

from tests.support.slurm import SlurmUser


@pytest.fixture
def slurm(lab, tmp_path):
    return SlurmUser(lab, tmp_path)
