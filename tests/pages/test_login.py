"""The address that `status` prints logs a person in, and nothing keeps its secret."""

import contextlib
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import PROGRAM

pytestmark = pytest.mark.browser
ADDRESSES = """() => [document.URL, document.baseURI, document.referrer,
    ...navigation.entries().map((entry) => entry.url),
    ...performance.getEntries().map((entry) => entry.name),
    ...[...document.links].map((link) => link.href),
    ...[...document.forms].map((form) => form.action)]"""


def with_login(page):
    return [address for address in page.evaluate(ADDRESSES) if "@127.0.0.1" in address]


@pytest.mark.parametrize(
    ("path", "ends_at"),
    [("", "/gpus"), ("/jobs?state=queued#live", None), ("/tasks", None), ("/workers", None)],
)
def test_no_page_keeps_the_password(lab, visit, path, ends_at):
    address = urlsplit(lab.json("status")["flower_url"])
    page = visit(path)
    expect(page).to_have_url(f"http://127.0.0.1:{address.port}{ends_at or path}")
    with page.expect_response(lambda reply: reply.request.resource_type in ("fetch", "xhr")) as got:
        pass
    assert (got.value.status, "@" in got.value.url, with_login(page)) == (200, False, [])
    page.get_by_role("link", name="Timeline").click()
    expect(page.get_by_role("link", name="Last hour")).to_be_visible()
    page.go_back()
    assert with_login(page) == []


def test_a_token_stays_out_of_links_and_the_history(lab, browser, tmp_path):
    token = lab.run("token", "create", "--for", "ada").stdout.strip()
    address = f"127.0.0.1:{urlsplit(lab.json('status')['flower_url']).port}"
    profile = browser.browser_type.launch_persistent_context(
        tmp_path / "profile", executable_path=PROGRAM
    )
    with contextlib.closing(profile):
        page = profile.new_page()
        page.goto(f"http://me:{token}@{address}")
        expect(page).to_have_url(f"http://{address}/gpus")
        expect(page.locator("#viewer")).to_have_text("ada")
        assert with_login(page) == []
        steps = profile.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
        assert [step["url"] for step in steps] == ["about:blank", f"http://{address}/gpus"]
    history = (tmp_path / "profile" / "Default" / "History").read_bytes()
    assert (address.encode() in history, token.encode() in history) == (True, False)
