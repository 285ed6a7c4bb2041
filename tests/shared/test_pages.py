"""The pages of a shared queue in Chromium, as two users and an admin."""

import contextlib
import re

import pytest
from playwright.sync_api import Error, expect

from tests.support.browser import Visitor, chromium

pytestmark = [pytest.mark.shared, pytest.mark.browser]
FLOWER = True


@pytest.fixture
def log_in(lab):
    """Opens the address that `status` gives a person, with their token."""
    with chromium() as browser, contextlib.ExitStack() as stack:
        visitors = []

        def log_in(person):
            token = person.run("token", "create").stdout.strip()
            url = person.json("status")["flower_url"].replace("//", f"//me:{token}@")
            visitors.append(stack.enter_context(contextlib.closing(Visitor(browser, url))))
            page = visitors[-1]("")
            expect(page).to_have_url(re.compile("/gpus$"))
            expect(page.locator("#viewer")).to_have_text(person.name)
            return page

        yield log_in
        # Chromium reports each refusal, and logging out takes some.
        assert [said for each in visitors for said in each.troubles if "401" not in said] == []


def test_each_person_sees_and_changes_what_is_theirs_and_logs_out(lab, log_in):
    whole = ["--vram", "24G", "--gpus", "2", "--time", "1h"]
    adas = lab.ada.submit("echo secret line; exec sleep 600", "--name", "secret", *whole)
    bobs = lab.bob.submit("sleep 600", "--name", "second", *whole)
    ada, bob, eve = map(log_in, (lab.ada, lab.bob, lab.eve))

    expect(ada.locator("#own .vq-name")).to_have_text([f"{adas} secret"])
    expect(bob.locator("#own .vq-name")).to_have_text([f"{bobs} second"])
    expect(bob.locator(".vq-holders").first).to_contain_text(f"ada {adas} (private): 24.0")
    expect(bob.locator(f"[data-cancel='{adas}']")).to_have_count(0)
    for page, tabs in ((bob, 0), (eve, 1)):
        expect(page.get_by_role("link", name="Workers")).to_have_count(tabs)

    bob.get_by_role("link", name="Timeline").click()
    expect(bob.locator("#starts .vq-name")).to_have_text([f"{bobs} second"])
    bob.locator("#held").get_by_role("link", name=str(adas)).first.click()
    expect(bob.locator("main")).to_contain_text("Only the job's owner and the admins may read")
    assert "secret" not in bob.content()
    ada.locator("#own .vq-name a").click()
    expect(ada.locator("#log")).to_have_text("secret line")

    eve.locator(f"#running [data-cancel='{adas}']").click()
    expect(ada.locator("#state")).to_have_text("cancelled")
    bob.get_by_role("link", name="GPUs").click()
    bob.locator(f"#running [data-cancel='{bobs}']").click()
    expect(bob.locator("#done")).to_contain_text(str(bobs))

    bob.get_by_role("link", name="Manual").click()
    expect(bob.get_by_role("heading", name="vramq", exact=True)).to_be_visible()
    bob.get_by_role("button", name="Log out").click()
    expect(bob.get_by_role("heading", name="You are logged out")).to_be_visible()
    # Without a login, Chromium would ask for one, and without a window it gives up.
    with pytest.raises(Error, match="ERR_INVALID_AUTH_CREDENTIALS"):
        bob.go_back()
