import contextlib
from urllib.error import HTTPError

import pytest

from tests.manual.served import MANUAL, read_served
from tests.support.site import ROOT, Site
from vramq.dashboard.manual import to_html


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("manual"))) as site:
        yield site.up(flower=True)


def test_the_links_reach_every_page_and_all_lead_somewhere(site):
    files = read_served(site.json("status")["flower_url"])
    assert set(files) >= MANUAL
    assert b"<table>" in files[""]
    for name in ("docs/gpus.png", "examples/alerts.yml"):
        assert files[name] == (ROOT / name).read_bytes()


def test_it_wants_the_login_and_serves_no_other_file(site):
    for name in ("", "docs/gpus.png"):
        with pytest.raises(HTTPError, match="401"):
            site.flower(f"/manual/{name}", login=False)
    for name in ("../manual.py", "docs/%2e%2e/cli.py", "/etc/passwd", "docs", "%00", "x" * 999):
        with pytest.raises(HTTPError, match="404"):
            site.flower(f"/manual/{name}")


def test_headings_get_githubs_anchors():
    title, body = to_html("# The `admin`'s page\n## `--vram auto`\n## [Why](a.md)?\n## Why")
    assert title == "The admin's page"
    for anchor in ("the-admins-page", "--vram-auto", "why", "why-1"):
        assert f'id="{anchor}"' in body
