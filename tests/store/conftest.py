import pytest

from tests.support.rig import Rig


@pytest.fixture
def rig(store):
    """A store with the host `a`, which has one 24 GiB card."""
    rig = Rig(store)
    rig.join()
    return rig
