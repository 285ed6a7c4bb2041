"""A job's page and its log, a sweep's page, and the timeline."""

import csv
import re
import sys

import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>"
WAIT = """import os, sys, time
def wait(name):
    sys.stdout.flush()
    while not os.path.exists(sys.argv[1] + name): time.sleep(0.05)
"""


def test_a_jobs_page_follows_its_attempts_vram_progress_and_log(lab, nvml, gate, visit):
    script = r"""[ $VRAMQ_ATTEMPT = 1 ] && { echo first try; exit 3; }
        "$@"; printf '10%%\r\033[1m90%% <b>\n'; echo 0.9 >> $VRAMQ_PROGRESS; sleep 600"""
    command = ["sh", "-c", script, "-", *nvml.command(5120, gate)]
    job = lab.submit(*command, vram="10G", retries=1, env=lab.variables)
    until(lambda: str(job.id) in lab.flower("/api/tasks"))
    page = visit(f"/task/{job.id}")
    page.get_by_text("Progress and log").click()
    # Half of its booking, on a scale that ends a tenth above that.
    expect(page.locator("path.vq-used")).to_have_attribute("d", re.compile("V54.55"))
    expect(page.locator("#attempts")).to_contain_text("exited with code 3")
    gate.touch()
    expect(page.locator("#log")).to_have_text("GPU-1\n90% <b>")
    expect(page.locator(".vq-title progress")).to_have_attribute("value", "0.9")
    expect(page.locator("path.vq-used")).to_have_attribute("d", re.compile("V100.00"))

    page.get_by_role("link", name="attempt 1").click()
    expect(page.locator("#log")).to_have_text("first try")
    assert lab.flower(f"/job/{job.id}/log").startswith("first try\nGPU-1\n10%")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("cancelled")


def test_a_queued_jobs_log_says_so_and_then_shows_what_a_terminal_would(lab, gate, visit):
    code = r"""import tqdm
print("\x1b[31mred\x1b[0m <b>")
shape = {"mininterval": 0, "ncols": 200, "bar_format": "{desc} {n}/{total} {bar}"}
for epoch in tqdm.trange(3, desc="epoch", **shape):
    for batch in tqdm.trange(400, desc="batch", leave=False, **shape):
        if (epoch, batch) == (0, 0): wait("")
        if (epoch, batch) == (2, 200): wait("never")"""
    job = lab.python(WAIT + code, gate, hold=True)
    page = visit(f"/job/{job.id}")
    expect(page.locator("#log-note")).to_contain_text("has not started")
    lab.run("release", job.id)
    expect(page.locator("#log")).to_contain_text("batch 0/400")
    expect(page.locator("#log").get_by_text("red")).to_have_css("color", "rgb(255, 123, 114)")
    gate.touch()
    lines = ["red <b>", re.compile(r"^epoch 2/3 \W+$"), re.compile(r"^batch 200/400 \W+$")]
    expect(page.locator("#log > div")).to_have_text(lines)
    # A reader who comes later starts in the middle of the bars, and must see the same.
    expect(visit(f"/job/{job.id}").locator("#log > div")).to_have_text(lines)


def test_a_late_reader_gets_richs_bars_once_and_what_came_before_them(lab, visit):
    code = """from rich.console import Console
from rich.progress import Progress
print("the settings")
with Progress("{task.description} {task.completed}", console=Console(force_terminal=True)) as bars:
    tasks = [bars.add_task(name * 60) for name in "abc"]
    for step in range(1, 1001):
        for task in tasks: bars.update(task, completed=step)
        bars.refresh()"""
    job = lab.python(code, env={"TERM": "xterm"})
    job.wait(60)
    lines = ["the settings", *(f"{name * 60} 1000" for name in "abc")]
    expect(visit(f"/job/{job.id}").locator("#log > div")).to_have_text(lines)


def test_a_long_log_stays_put_and_gives_its_earlier_parts(lab, gate, visit):
    code = """for n in range(3000):
    if n == 1500: wait("")
    print(f"line {n}.", "x" * 60)
wait("never")"""
    job = lab.python(WAIT + code, gate)
    until(lambda: "line 1499." in job.logs())
    page = visit(f"/job/{job.id}")
    lines, box = page.locator("#log > div"), page.locator("#log-box")
    expect(lines.last).to_contain_text("line 1499.")
    assert "line 0." not in box.inner_text()

    def offset():
        return read.bounding_box()["y"] - box.bounding_box()["y"]

    read = page.get_by_text("line 1000.")
    read.scroll_into_view_if_needed()
    read.select_text()
    before = offset()
    gate.touch()
    expect(lines.last).to_contain_text("line 2999.")
    page.get_by_role("button", name="Show earlier lines").dispatch_event("click")
    expect(lines.first).to_contain_text("line 0.")
    assert offset() == pytest.approx(before, abs=1)
    assert page.evaluate("String(getSelection())").startswith("line 1000.")
    assert page.locator("#log").text_content() == job.logs()

    page.get_by_role("button", name="Follow the end").click()
    box.scroll_into_view_if_needed()
    expect(lines.last).to_be_in_viewport()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == job.logs()


def test_a_sweeps_page_sorts_plots_exports_retries_and_cancels(lab, gate, visit):
    code = f"""import vramq
lr = float(sys.argv[2])
if lr == 1 and not os.path.exists(sys.argv[1]): raise ValueError({MARKUP!r})
if lr == 1: wait("never")
vramq.report(loss=abs(lr - 0.01), note="=1+1")"""
    options = {"param": "lr=0.001,0.01,0.1,1", "group": "lr/1 & 2", "owner": "ada"}
    jobs = lab.submit(sys.executable, "-c", WAIT + code, gate, "{lr}", **options)
    page = visit(f"/job/{jobs[0].id}")
    page.get_by_role("link", name="Group lr/1 & 2").click()
    expect(page.locator("#tally")).to_contain_text("4 of 4 ended 3 complete, 1 failed")
    expect(page.locator(f"[data-job='{jobs[3].id}']")).to_contain_text(f"ValueError: {MARKUP}")
    places = page.locator("#plot circle").evaluate_all("all => all.map(c => c.getAttribute('cx'))")
    assert places == ["5.0%", "50.0%", "95.0%"]
    page.get_by_role("combobox", name="Against").select_option("(time)")
    page.get_by_role("button", name="Plot").click()
    expect(page.get_by_role("img", name="loss against (time)")).to_be_visible()

    for order in ([1, 0, 2, 3], [2, 0, 1, 3]):
        page.get_by_role("link", name="loss", exact=True).click()
        expect(page.locator("#trials .vq-name")).to_have_text([str(jobs[n].id) for n in order])
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    text = download.value.path().read_text()
    words = ["lr/1 & 2", "--owner", "ada", "--csv", "--sort", "loss", "--desc"]
    assert text == lab.run("results", *words).stdout
    assert next(csv.DictReader(text.splitlines()))["note"] == "'=1+1"

    gate.touch()
    page.get_by_role("button", name="Retry the failed").click()
    expect(page.locator("#tally")).to_contain_text("1 running")
    page.get_by_role("button", name="Cancel the rest").click()
    expect(page.locator("#tally")).to_contain_text("3 complete, 1 cancelled")
    assert visit.questions[1] == "Cancel 1 job of ada's group lr/1 & 2?"


def test_a_sweeps_page_puts_complete_jobs_first(lab, visit):
    code = "import sys, vramq; n = int(sys.argv[1]); vramq.report(loss=n); sys.exit(n == 1)"
    jobs = lab.python(code, "{n}", param="n=1,3,2", group="best", owner="ada")
    lab.client.wait(jobs, 60)
    for sort, order in (("", [1, 2, 0]), ("loss", [2, 1, 0]), ("id", [0, 1, 2])):
        page = visit(f"/sweep?owner=ada&group=best&sort={sort}")
        expect(page.locator("#trials .vq-name")).to_have_text([str(jobs[n].id) for n in order])


def test_the_timeline_shows_what_is_booked_what_is_used_and_who_is_next(lab, nvml, gate, visit):
    options = {"vram": "20G", "time": "10m", "env": lab.variables}
    job = lab.submit(*nvml.command(5120, gate), owner=MARKUP, **options)
    until(lambda: job.info().peak_vram_mb == 5120)
    waiting = lab.submit("sleep", "600", owner="bob", **options)
    page = visit("/timeline")
    page.get_by_role("link", name="Last hour").click()
    lane = page.locator("[data-card='lab:0']")
    held = lane.locator(f"a[href='/job/{job.id}']:not(.vq-expected)")
    expect(held).to_have_attribute("title", re.compile("20.0 GiB booked, 5.0 used"))
    expect(page.locator("#usage tr", has_text=MARKUP)).to_contain_text("25%")
    expect(page.locator("#starts .vq-name")).to_have_text([f"{waiting.id} sleep"])
    page.get_by_label("Job id", exact=True).fill(str(job.id))
    page.get_by_role("button", name="Find").click()
    expect(page.locator("#held tbody tr")).to_have_text([re.compile("lab:0\\s+20.0 GiB")])
    lane.locator(f"a.vq-expected[href='/job/{waiting.id}']").click()
    expect(page.locator("#why")).to_contain_text("Estimated start")


def test_curves_are_overlaid_and_a_trial_is_pruned_from_the_sweeps_page(lab, visit):
    code = """import sys, time, vramq
for step in range(50): vramq.report(step=step, loss=float(sys.argv[1]) ** -step, rate=step)
vramq.report(step=50, loss=float("nan" if sys.argv[1] == "1.1" else 0.001))
time.sleep(600)"""
    slow, quick = lab.python(code, "{base}", param="base=1.1,1.3", group="curves")
    page = visit(f"/sweep?group=curves&owner={slow.info().owner}")
    expect(page.locator(".vq-curve text")).to_have_text([str(slow.id), str(quick.id)])
    expect(page.locator("#plot")).to_contain_text(f"Job {slow.id} is not drawn")
    page.locator("select[name=scale]").select_option("log")
    page.get_by_role("button", name="Draw").click()
    expect(page.locator("#curves svg text").get_by_text("0.0001", exact=True)).to_be_visible()
    page.locator(f"tr[data-job='{slow.id}']").get_by_role("button", name="Prune").click()
    assert slow.wait(60).pruned

    quick.cancel()
    page = visit(f"/job/{quick.id}?curve=rate")
    expect(page.locator(".vq-curve title")).to_have_text(f"Job {quick.id}: 49 at step 49")
    page.get_by_role("button", name="Retry").click()
    until(lambda: quick.info().attempts == 2)
