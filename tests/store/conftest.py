import contextlib

import pytest

from tests.support.rig import Rig, lasting_lease
from tests.support.stage import Stage
from vramq.gpu_worker.worker import diagnosis


@pytest.fixture
def rig(store):
    """A store with the host `a`, which has one 24 GiB card."""
    rig = Rig(store)
    rig.join()
    return rig


@pytest.fixture
def _lasting_lease():
    with lasting_lease():
        yield


@pytest.fixture
def stage(rig, tmp_path, monkeypatch):
    # No agent runs here, so a failed job would wait in vain for its cards to be measured.
    monkeypatch.setattr(diagnosis, "_MEASURE_TIMEOUT_S", 0)
    with contextlib.closing(Stage(rig, tmp_path)) as stage:
        yield stage
