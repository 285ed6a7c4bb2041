import contextlib
import http.client
import re
import socket
import sys
from base64 import b64encode
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import alive, kill, until
from tests.support.site import ROOT, Site


@pytest.fixture(scope="module")
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory, taken_port):
    site = Site(tmp_path_factory.mktemp("flower"), VRAMQ_FLOWER_PORT=taken_port)
    with contextlib.closing(site):
        yield site.up(flower=True)


def task(site, job, state):
    def find():
        found = site.flower("/api/tasks").get(str(job.id), {})
        return found.get("state") == state and found

    return until(find)


def test_it_takes_the_next_free_port_and_wants_the_password(site, taken_port):
    url = urlsplit(site.json("status")["flower_url"])
    assert (url.hostname, url.port > taken_port) == ("127.0.0.1", True)
    pages = ["/", "/tasks", "/gpus", "/job/1", "/job/1/log", "/api/vramq/status", "/jobs"]
    pages += ["/timeline", "/sweep", "/sweep.csv", "/job/1/lines", "/workers", "/api/tasks"]
    for path, method in [*((page, "GET") for page in pages), ("/api/task/revoke/1", "POST")]:
        with pytest.raises(HTTPError, match="401"):
            site.flower(path, method, login=False)
    assert url.password not in site.home.daemon_file("flower", "log").read_text()


@pytest.mark.parametrize("login", ["vramq:pässword".encode(), b"vramq:p\xe4ss", b"\xff", b":"])
def test_a_wrong_password_of_any_bytes_is_only_refused(site, login):
    url = urlsplit(site.json("status")["flower_url"])
    with contextlib.closing(http.client.HTTPConnection(url.hostname, url.port)) as connection:
        for path in ("/gpus", "/tasks", "/api/workers"):
            connection.request("GET", path, headers={"Authorization": b"Basic " + b64encode(login)})
            reply = connection.getresponse()
            assert (reply.status, b"vramq token create" in reply.read()) == (401, True)


def test_a_daemons_log_is_cut_while_it_runs(site):
    log = site.home.daemon_file("flower", "log")
    with log.open("ab") as file:
        file.write(b"x" * (11 << 20) + b"the last words\n")
    earlier = site.home.daemon_file("flower", "log.1")
    until(lambda: earlier.exists() and earlier.read_bytes().endswith(b"the last words\n"))
    assert earlier.stat().st_size == 10 << 20
    with pytest.raises(HTTPError, match="401"):
        site.flower("/gpus", login=False)
    until(lambda: "401 GET /gpus" in log.read_text())
    assert log.stat().st_size < 1000


def test_no_page_shows_a_secret(site):
    job = site.submit("true", env={"API_KEY": "the-jobs-own-secret"})
    task(site, job, "SUCCESS")
    until(
        lambda: {"stats", "conf"} <= site.flower("/api/workers?refresh=1").get("cpu@lab", {}).keys()
    )
    paths = f"""/workers /workers?json=1 /worker/cpu@lab /worker/gpu0@lab /broker /tasks /gpus
        /task/{job.id} /job/{job.id} /api/workers /api/tasks /api/task/info/{job.id} /metrics
        /api/queues/length /api/vramq/status /api/vramq/workers"""
    secrets = ["the-jobs-own-secret", *map(site.home.secret, ["redis", "flower", "identity"])]
    pages = {path: str(site.flower(path)) for path in paths.split()}
    assert [(path, text) for path in pages for text in secrets if text in pages[path]] == []
    assert str(site.home.redis_socket) in pages["/worker/cpu@lab"]


def test_the_page_of_a_worker_lists_the_jobs_on_its_card(site):
    gated = site.gated(name="<b>trainer</b>")
    worker = task(site, gated.job, "STARTED")["worker"]
    until(lambda: "stats" in site.flower("/api/workers?refresh=1").get(worker, {}))
    # Flower waits a second for a worker's answer, which a busy machine may miss.
    until(lambda: "&lt;b&gt;trainer&lt;/b&gt;" in site.flower(f"/worker/{worker}"))
    gated.exit()
    gated.job.wait(60)
    assert "trainer" not in site.flower(f"/worker/{worker}")


def test_it_shows_each_true_state(site):
    waiting = site.submit("true", begin="1h", name="later")
    assert task(site, waiting, "PENDING")["name"] == "later"
    assert "/worker/" not in site.flower(f"/task/{waiting.id}")
    waiting.cancel()
    task(site, waiting, "REVOKED")
    assert (
        "time limit" in task(site, site.submit("sleep", 600, time="0.1s"), "FAILURE")["exception"]
    )

    gated = site.gated()
    assert task(site, gated.job, "STARTED")["worker"] == "gpu0@lab"
    until(
        lambda: sum(row.get("active") or 0 for row in site.flower("/workers?json=1")["data"]) == 1
    )
    gated.exit()
    task(site, gated.job, "SUCCESS")
    gated.exit(3)
    site.run("retry", gated.job.id)
    assert task(site, gated.job, "FAILURE")["exception"] == "exited with code 3"


def test_progress_keeps_the_terminate_button_which_cancels(site):
    code = "import os, time, vramq; print(os.getpid()); vramq.progress(0.4, '<b>'); time.sleep(600)"
    job = site.python(code, name="<script>x</script>")
    until(lambda: task(site, job, "STARTED")["result"] == "40% <b>")
    assert task(site, job, "STARTED")["started"] == pytest.approx(job.info().started_at.timestamp())
    page = site.flower(f"/task/{job.id}")
    assert "Terminate" in page
    assert "<script>x" not in page

    site.flower(f"/api/task/revoke/{job.id}?terminate=true", "POST")
    assert job.wait(60).reason == "cancelled by a Flower user"
    assert not alive(int(job.logs()))
    assert task(site, job, "REVOKED")["result"].count("cancelled") == 1


def test_it_lists_one_worker_for_each_card(site):
    def online():
        return {row["hostname"] for row in site.flower("/workers?json=1")["data"] if row["status"]}

    until(lambda: online() == {"gpu0@lab", "gpu1@lab", "cpu@lab"})
    until(lambda: set(site.flower("/api/workers")) == online())


def test_a_second_flower_leaves_the_stacks_own_alone(site):
    before = site.json("status")["flower_url"]
    second = site.spawn("flower")
    until(lambda: "Flower: http" in second.log.read_text())
    assert site.json("status")["flower_url"] == before


def assert_that_workers_and_tasks_agree(site):
    """Each figure on /workers links to a list of tasks, and so does each total."""
    rows = site.flower("/workers?json=1")["data"]
    columns = {"active": "STARTED", "task-failed": "FAILURE", "task-succeeded": "SUCCESS"}
    for column, state in (columns | {"task-received": ""}).items():
        for row in rows:
            query = urlencode({"workername": row["hostname"], "state": state})
            assert row[column] == len(site.flower(f"/api/tasks?{query}")), query
        if state:
            assert sum(row[column] for row in rows) == len(site.flower(f"/api/tasks?state={state}"))


def test_its_jobs_and_counts_are_right_after_retries_and_after_a_restart(site):
    gated = site.gated()
    gated.started()
    task(site, gated.job, "STARTED")
    retried = site.submit("sh", "-c", "[ $VRAMQ_ATTEMPT = 3 ]")
    late = site.submit("true", hold=True, deadline="0.1s")
    for attempt in (0, 1):
        until(lambda attempt=attempt: task(site, retried, "FAILURE")["retries"] == attempt)
        site.run("retry", retried.id)
    task(site, retried, "SUCCESS")
    assert task(site, late, "FAILURE")["worker"] == "(never started)"
    assert_that_workers_and_tasks_agree(site)
    assert "tasks-table" in site.flower("/worker/(never%20started)")

    address = site.home.daemon_file("flower", "json")
    before = address.read_text()
    kill(site.home.daemon_pid("flower"))
    until(lambda: address.read_text() != before)
    task(site, gated.job, "STARTED")
    assert_that_workers_and_tasks_agree(site)
    gated.exit()
    gated.job.wait(60)


TRIAL = """import os, pathlib, time, vramq
print(os.environ["CUDA_VISIBLE_DEVICES"], end="")
vramq.progress(0.5)
while not pathlib.Path(os.environ["VRAMQ_JOB_ID"]).exists():
    time.sleep(0.05)
"""


def test_twelve_jobs_share_two_cards_by_priority(site, tmp_path):
    sizes = [4, 8, 20, 6, 12, 16, 4, 10, 8, 14, 6, 12]
    priorities = [1, 2, 3, 3, 5, 4, 3, 2, 5, 1, 4, 3]
    jobs = site.client.submit_many(
        {
            "command": [sys.executable, "-c", TRIAL],
            "vram": f"{gib}G",
            "priority": p,
            "cwd": tmp_path,
        }
        for gib, p in zip(sizes, priorities, strict=True)
    )
    size = {job.id: gib for job, gib in zip(jobs, sizes, strict=True)}
    seen, most_at_once = {}, 0
    for _ in jobs:
        site.barrier()
        infos = [job.info() for job in jobs]
        placed = [info for info in infos if info.state in ("starting", "running")]
        free = [24 - sum(size[i.id] for i in placed if i.gpus == [card]) for card in (0, 1)]
        assert min(free) >= 0
        for waiting in (info for info in infos if info.state == "queued"):
            # It would not fit even without the less urgent jobs that have just passed it.
            passers = [i for i in placed if i.id not in seen and i.priority < waiting.priority]
            room = [free[c] + sum(size[i.id] for i in passers if i.gpus == [c]) for c in (0, 1)]
            assert size[waiting.id] > max(room)
        seen |= {info.id: info.gpus for info in placed}
        most_at_once = max(most_at_once, len(placed))

        job = site.client.job(placed[0].id)
        until(lambda job=job: task(site, job, "STARTED")["result"] == "50%")
        rows = {line.split()[0]: line for line in site.run("ls").stdout.splitlines()}
        assert "50%" in rows[str(job.id)]
        (tmp_path / str(job.id)).touch()
        assert job.wait(60).state == "complete"
        assert [int(job.logs())] == seen[job.id]
    assert most_at_once > 2


def metrics(site):
    families = text_string_to_metric_families(site.flower("/metrics", login=False))
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_metrics_count_jobs_and_name_none(site):
    before = metrics(site)
    secret = {"name": "secret-name", "owner": "secret-owner"}
    assert site.submit("false", priority=2, **secret).wait(60).state == "failed"
    gated = site.gated(gpus=2, vram="20G")
    gated.started()
    waiting = [site.submit("true", vram="8G", priority=5), site.submit("true", begin="1h")]
    now = until(lambda: (found := metrics(site))["vramq_queue_blocked",] == 1 and found)
    assert now["vramq_queue_length", "5"] == 1
    assert now["vramq_vram_booked_bytes", "1", "lab"] == 20 << 30
    assert now["vramq_vram_free_bytes", "1", "lab"] == 4 << 30
    for key in [("vramq_jobs_ended_total", "failed"), ("vramq_wait_seconds_bucket", "+Inf", "2")]:
        assert now[key] == before[key] + 1
    until(lambda: metrics(site)["vramq_scheduler_pass_seconds_count",] > 0)

    task(site, gated.job, "STARTED")
    text = site.flower("/metrics", login=False)
    assert "secret" not in text
    documented = (ROOT / "docs" / "watching.md").read_text()
    names = re.findall(r"TYPE (vramq_\w+)", text)
    assert "vramq_queue_length" in names
    assert [name for name in names if f"`{name}`" not in documented] == []
    waiting[1].cancel()
    gated.exit()
    site.client.wait(waiting, 60)


def test_hosts_and_totals_are_served_as_the_commands_give_them(site):
    served, printed = site.flower("/api/vramq/workers"), site.json("workers")
    assert (served["total"], served["workers"][0].keys()) == (1, printed["workers"][0].keys())
    local = {"url", "api_url", "flower_url", "processes"}
    assert site.flower("/api/vramq/status").keys() == site.json("status").keys() - local
    assert site.flower("/?json=1")["data"]


def test_an_unknown_job_is_not_found(site):
    for path, method in (("/job/999999", "GET"), ("/api/task/revoke/999999", "POST")):
        with pytest.raises(HTTPError, match="404") as caught:
            site.flower(path, method)
        assert b"There is no job 999999" in caught.value.read()
