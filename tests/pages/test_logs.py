"""What only a browser shows: how a log is copied and read back, and the tab that a worker opens."""

import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.browser


def copied(page):
    page.locator("#log").select_text()
    page.keyboard.press("Control+C")
    return page.evaluate("navigator.clipboard.readText()").rstrip("\n")


def test_long_lines_are_copied_whole(lab, visit):
    code = """def words(size): return " ".join(f"{n:8}" for n in range(size // 9))
print("first", words(50_000), "", words(2500), words(2500), "short", words(70_000), sep="\\n")"""
    job = lab.python(code)
    job.wait(60)
    page = visit(f"/job/{job.id}", permissions=["clipboard-read"])
    # The last line is longer than a window, so the page reads back to its start unasked.
    expect(page.locator("#log > div").first).to_have_text("first")
    assert copied(page) == job.logs().rstrip("\n")


def test_a_click_gives_a_screenful_of_a_log_of_bars(lab, visit):
    code = """for epoch in range(70):
    print(*(f"\\repoch {epoch}: {step:3} {'#' * 80}" for step in range(300)), sep="")
print(*range(10), sep="\\n")"""
    job = lab.python(code)
    job.wait(60)
    page = visit(f"/job/{job.id}")
    lines, earlier = page.locator("#log > div"), page.locator("#log-earlier")
    expect(lines.last).to_have_text("9")
    before = lines.count()
    earlier.click()
    expect(earlier).to_have_text("Show earlier lines")
    bars = [line[:-82] for line in lines.all_text_contents()[:-10]]
    assert before + 30 <= lines.count() < 70
    assert bars == [f"epoch {epoch}: 299" for epoch in range(70 - len(bars), 70)]


def test_a_busy_cards_worker_opens_on_its_jobs(lab, visit):
    lab.gated(name="trainer").started()
    until(lambda: "stats" in lab.flower("/api/workers?refresh=1").get("gpu0@lab", {}))
    page = visit("/workers")
    page.get_by_role("link", name="gpu0@lab").click()
    job = page.get_by_role("cell", name="trainer")
    expect(page.get_by_text("Active tasks")).to_be_visible()
    # Flower waits a second for a worker's answer, which a busy machine may miss.
    until(lambda: job.is_visible() or not page.reload())
