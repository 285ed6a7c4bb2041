"""The GPUs page, the job list and Flower's own pages."""

import re
from zoneinfo import ZoneInfo

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.processes import kill, until

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>\"'"


def test_a_cards_bar_fills_by_itself_with_jobs_and_outside_use(lab, nvml, gate, visit):
    page = visit("/")
    bar = page.locator("[data-card='lab:0'] .vq-bar")
    holders = page.locator("[data-card='lab:0'] .vq-holders")
    expect(holders).to_have_text("23.6 GiB free")
    outsider = nvml.outsider(6144, gate)
    job = lab.submit(*nvml.command(1000, gate), vram="12G", name=MARKUP, env=lab.variables)
    texts = [
        f"{job.info().owner} {job.id} {MARKUP}: 12.0 GiB",
        re.compile(f"6.0.GiB outside .*{outsider.pid}"),
    ]
    expect(holders.locator("> *")).to_have_text([*texts, "5.6 GiB free"])
    widths = [part.bounding_box()["width"] for part in bar.locator("> *").all()]
    assert widths[0] == pytest.approx(2 * widths[1], abs=2)
    expect(page.locator(".vq-busy")).to_have_text("40%")

    lab.run("drain", "lab:0", "--reason", MARKUP)
    expect(page.locator(".vq-problem")).to_contain_text(MARKUP)
    lab.run("resume", "lab")
    gate.touch()
    outsider.wait(60)
    expect(holders).to_have_text("23.6 GiB free")
    lab.run("reserve", "lab:0", "--for", "ada", "--until", "2030-01-31T18:00Z")
    expect(holders).to_contain_text("reserved for ada until 2030-01-31")
    expect(bar).to_have_text("reserved")
    lab.run("unreserve", lab.json("reservations")[0]["id"])


def test_the_queue_is_in_the_planners_order_and_can_be_cancelled(lab, visit):
    gated = lab.gated(vram=None)
    gated.started()
    held = lab.submit("true", begin="1h", priority=5)
    large, small = (lab.submit("true", vram=size, owner=MARKUP) for size in ("20G", "2G"))
    urgent = lab.submit("true", vram="20G", priority=4)
    page = visit("/gpus")
    order = [f"{job.id} true" for job in (urgent, small, large, held)]
    expect(page.locator("#queue .vq-name")).to_have_text(order)
    expect(page.locator(f"[data-job='{small.id}']")).to_contain_text(f"by job {gated.job.id}")
    expect(page.locator(f"[data-job='{held.id}']")).to_contain_text("Begins at")

    page.locator(f"[data-cancel='{urgent.id}']").click()
    # The browser drops a move while the question is open, and the rows would then hold still.
    expect(page.locator("#done")).to_have_text(f"Cancelled job {urgent.id}.")
    page.mouse.move(0, 0)
    expect(page.locator("#queue .vq-name")).to_have_text(order[1:])
    page.get_by_text(order[1], exact=True).click()
    expect(page.locator("#why")).to_contain_text("needs 2.0 GiB")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert [job.info().state for job in (urgent, small, large)] == [*["cancelled"] * 2, "queued"]


def test_every_waiting_job_is_reached_at_the_place_that_why_gives(lab, busy, visit):
    late = lab.submit("true", vram="20G", time="1h", owner="ada", cpus=0.5)
    held = lab.submit("true", hold=True)
    page = visit("/gpus")
    for first in (51, 101, 151, 201):
        page.get_by_role("link", name="Next").click()
        expect(page.locator(".vq-position").first).to_have_text(f"{first}st")
        assert page.locator("#queue tbody tr").first.get_attribute("data-job") == str(
            [*busy, late][first - 1].id
        )
    expect(page.locator("#queue .vq-name").last).to_have_text(f"{held.id} true")
    page.get_by_text(f"{late.id} true").click()
    expect(page.locator("#why")).to_contain_text("It comes after 200 jobs")
    assert "It comes after 200 jobs" in lab.run("why", late.id).stdout

    page.get_by_label("Find a job").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("#jobs .vq-name")).to_have_text([re.compile("^1 ")])


def test_the_list_keeps_its_filters_in_its_address(lab, busy, visit):
    own = lab.submit("true", owner=MARKUP, group="a/b&c", name="needle")
    page = visit("/jobs", timezone_id="Asia/Tokyo")
    page.get_by_label("Owner").fill("ada")
    page.get_by_label("State").select_option("queued")
    page.get_by_label("Since").fill("2020-01-31")
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="Older").click()
    query = f"owner=ada&state=queued&since=2020-01-31T00%3A00%3A00%2B09%3A00&before={busy[100].id}"
    expect(page).to_have_url(re.compile(re.escape(f"/jobs?{query}") + "$"))
    shared = visit(f"/jobs?{query}")
    expect(shared.locator("#jobs .vq-name")).to_have_text([f"{j.id} echo" for j in busy[99::-1]])

    page = visit("/jobs?group=a%2Fb%26c&since=1h")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_label("Owner")).to_have_value(MARKUP)
    page.get_by_label("Id or name").fill("EED")
    page.keyboard.press("Enter")
    expect(page.locator("#jobs .vq-name")).to_have_text([f"{own.id} needle"])
    page.go_back()
    expect(page.get_by_label("Id or name")).to_have_value("")
    today = f"{own.info().submitted_at.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d}"
    page = visit("/gpus", timezone_id="Asia/Tokyo")
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Until").fill(today)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("until="))
    expect(page.locator("#jobs .vq-name").first).to_have_text(f"{own.id} needle")
    expect(visit("/jobs?since=soon").locator("#problem")).to_contain_text("'soon' is not a time")


def test_rows_hold_still_under_the_pointer_and_cancel_names_the_job(lab, busy, visit):
    page = visit("/gpus")
    button = page.locator(f"[data-cancel='{busy[5].id}']")
    button.hover()
    box = button.bounding_box()
    expect(page.locator("#paused")).to_contain_text("hold still")
    busy[0].cancel()
    urgent, *_ = lab.submit("true", vram="20G", priority=5, array=range(9))
    dependent = lab.submit("true", after=[busy[5].id])
    lab.run("drain", "lab:0", "--reason", "a new line above the table")
    expect(page.locator(".vq-problem")).to_be_visible()
    expect(page.locator("[data-left]")).to_have_count(9)
    expect(page.locator(".vq-gone .vq-name")).to_have_text([f"{busy[0].id} echo"])
    assert button.bounding_box() == pytest.approx(box, abs=1)

    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(page.locator("#done")).to_have_text(f"Cancelled job {busy[5].id}.")
    also = f"That also cancels 1 dependent job: {dependent.id}."
    assert visit.questions == [f"Cancel job {busy[5].id} (echo) of ada? {also}"]
    page.mouse.move(0, 0)
    expect(page.locator("#queue .vq-name").first).to_have_text(f"{urgent.id} true")
    lab.run("resume", "lab")


def test_a_selection_pauses_the_page_and_it_says_so(lab, visit):
    page = visit("/jobs")
    page.locator("#jobs h2").select_text()
    expect(page.locator("#paused")).to_contain_text("paused while text is selected")
    job = lab.submit("true")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#paused")).to_be_hidden()
    expect(page.locator("#jobs .vq-name").first).to_have_text(f"{job.id} true")


def test_a_job_is_found_and_cancelled_by_keyboard(lab, busy, visit):
    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}.")

    page = visit("/gpus")
    tab_to("[name=q]")
    page.keyboard.type(f"{busy[119].id}\n")
    expect(page.locator("#jobs .vq-name")).to_have_count(1)
    tab_to("[data-cancel]")
    page.keyboard.press("Enter")
    expect(page.locator("#jobs .vq-state")).to_have_text("cancelled")


def test_flowers_task_list_is_live_and_finds_a_short_id(lab, visit):
    page = visit("/tasks")
    expect(page.locator("#tasks-table_info")).to_contain_text("tasks")
    gated = lab.gated()
    row = page.locator(f"#tasks-table tr[id='{gated.job.id}']")
    expect(row).to_contain_text("STARTED")
    gated.exit()
    expect(row).to_contain_text("SUCCESS")
    page.get_by_label("Search tasks").fill("1")
    expect(page.locator("#tasks-table .task-uuid-full")).to_have_text(["1"])


def test_terminate_asks_and_a_job_that_still_stops_is_not_called_cancelled(lab, gate, visit):
    job = lab.submit("sh", "-c", f"trap '' TERM; echo; until [ -e {gate} ]; do sleep 0.1; done")
    until(job.logs)
    page = visit(f"/task/{job.id}")
    expect(page).to_have_title(re.compile("· vramq$"))
    page.get_by_role("button", name="Terminate").click()
    expect(page.locator("#done")).to_have_text(f"Job {job.id} is stopping.")
    assert visit.questions == [f"Cancel job {job.id} (sh) of {job.info().owner}?"]
    gate.touch()


def test_long_names_leave_the_reason_and_the_button_in_view(lab, busy, visit):
    names = {name: name[0].upper() * 40 for name in ("name", "owner", "group")}
    job = lab.submit("true", vram="20G", time="1h", priority=5, **names)
    for path in ("/gpus", f"/jobs?q={job.id}"):
        page = visit(path, viewport={"width": 1280, "height": 900})
        expect(page.locator(f"[data-cancel='{job.id}']")).to_be_in_viewport(ratio=1)


def test_no_control_of_a_pool_is_offered(lab, visit):
    until(lambda: "stats" in lab.flower("/api/workers?refresh=1").get("cpu@lab", {}))
    page = visit("/worker/cpu@lab")
    page.get_by_role("tab", name="Pool").click()
    expect(page.get_by_role("heading", name="Worker pool options")).to_be_visible()
    assert page.locator("main :is(button, input, select)").count() == 0


def test_every_page_gives_times_in_the_viewers_zone(lab, visit):
    job = lab.submit("true", begin="2090-01-01T00:00Z")
    there = job.info().submitted_at.astimezone(ZoneInfo("Asia/Kathmandu"))
    for path, text in {
        "/gpus": "2090-01-01 05:45",
        f"/job/{job.id}": f"{there:%Y-%m-%d %H:%M}",
        f"/jobs?q={job.id}": f"{there:%b %d %H:%M}",
        f"/task/{job.id}": f"{there:%Y-%m-%d %H:%M}",
        "/tasks": f"{there:%Y-%m-%d %H:%M}",
    }.items():
        main = visit(path, timezone_id="Asia/Kathmandu").locator("main")
        expect(main).to_contain_text(text)
        expect(main).not_to_contain_text("UTC")


def test_every_page_fits_a_phone_in_the_dark(lab, busy, visit):
    job = lab.submit("echo", "y" * 300, name="x" * 100, owner="o" * 50, group="g" * 50, priority=5)
    group = f"/sweep?owner=ada&group={busy[0].info().group}"
    sticking_out = """() => [...document.querySelectorAll("main :is(td, dd, h1, .btn, input)")]
        .filter((e) => e.getBoundingClientRect().right > innerWidth).map((e) => e.outerHTML)"""
    for path in ("/gpus", "/jobs", "/timeline", "/tasks", f"/job/{job.id}", group):
        page = visit(path, viewport={"width": 360, "height": 740}, color_scheme="dark")
        expect(page.locator("main :is(td, dd):visible").nth(5)).to_be_visible()
        assert (path, page.evaluate(sticking_out)) == (path, [])
        expect(page.locator("html")).to_have_attribute("data-bs-theme", "dark")


def test_a_page_says_when_it_is_out_of_date_and_then_recovers(lab, visit):
    page = visit("/workers")
    page.get_by_role("link", name="GPUs").click()
    flower = psutil.Process(lab.home.daemon_pid("flower"))
    flower.suspend()
    try:
        expect(page.locator("#trouble")).to_have_text(
            re.compile(r"is \d+ s old. The server is slow")
        )
    finally:
        flower.resume()
    page.locator("#queue h2").select_text()
    kill(lab.home.daemon_pid("up"), lab.home.daemon_pid("redis"))
    expect(page.locator("#trouble")).to_have_text(re.compile("old. Cannot reach Redis"))
    until(lambda: "vramq_up 0.0" in lab.flower("/metrics"))
    lab.up(cards=None, flower=True)
    expect(page.locator("#trouble")).to_be_hidden()
    assert all("503" in trouble for trouble in visit.troubles)
    visit.troubles.clear()
