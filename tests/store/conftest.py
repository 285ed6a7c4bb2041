import contextlib

import pytest

from tests.support.rig import Rig
from tests.support.stage import Stage


@pytest.fixture
def rig(store):
    """A store with the host `a`, which has one 24 GiB card."""
    rig = Rig(store)
    rig.join()
    return rig


@pytest.fixture
def stage(rig, tmp_path):
    with contextlib.closing(Stage(rig, tmp_path)) as stage:
        yield stage
