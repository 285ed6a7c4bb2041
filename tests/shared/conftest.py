import contextlib

import pytest

from tests.support.machine import Machine


@pytest.fixture
def new_machine():
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Machine(*a, **k)))


@pytest.fixture(scope="module")
def lab(request):
    """A shared queue with two simulated cards. A module may ask for Flower with `FLOWER = True`."""
    with contextlib.closing(Machine()) as machine:
        yield machine.up(flower=getattr(request.module, "FLOWER", False))
