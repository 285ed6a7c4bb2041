"""The web pages in Chromium, over one stand-in card of 24164 MiB."""

import contextlib

import pytest

from tests.support.browser import Visitor, chromium
from tests.support.nvml import StandIn
from tests.support.site import Site


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    nvml = StandIn(tmp_path_factory.mktemp("nvml"))
    nvml.set_cards({})
    return nvml


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory, nvml):
    variables = nvml.variables | {"VRAMQ_FLOWER_PASSWORD": "pässword"}
    with contextlib.closing(Site(tmp_path_factory.mktemp("lab"), **variables)) as site:
        yield site.up(cards=None, flower=True)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(lab, browser, tmp_path, request):
    """Opens a path under the address that `up` prints. Neither a page nor Flower may fail."""
    with contextlib.closing(Visitor(browser, lab.json("status")["flower_url"])) as visitor:
        yield visitor
        if request.config.getoption("screenshots"):
            for number, page in enumerate(visitor.pages):
                page.screenshot(path=tmp_path / f"page-{number}.png")
    assert visitor.troubles == []
    assert "Traceback" not in lab.home.daemon_file("flower", "log").read_text()


@pytest.fixture
def busy(lab):
    """Fills the card for two hours at most, and returns the 200 jobs of a sweep that waits."""
    lab.blocker = lab.gated(vram=None, time="2h", owner="ada", name="pretrain")
    lab.blocker.started()
    seeds = "seed=" + ",".join(map(str, range(200)))
    return lab.submit("echo", "{seed}", param=seeds, vram="20G", time="1h", owner="ada")
