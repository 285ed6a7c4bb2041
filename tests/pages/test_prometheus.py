"""A real Prometheus scrapes /metrics, and evaluates the alert rules in examples/."""

import json
import re
import subprocess
import urllib.request
from urllib.parse import urlsplit

import pytest

from tests.support.processes import free_port, kill, run, until
from tests.support.site import ROOT

pytestmark = pytest.mark.browser
RULES = ROOT / "examples" / "alerts.yml"


@pytest.fixture
def alerts(lab, tmp_path):
    """Yields a reader of the alerts whose conditions hold, with their hosts and cards."""
    url, address = urlsplit(lab.json("status")["flower_url"]), f"127.0.0.1:{free_port()}"
    [config] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/watching.md").read_text(), re.DOTALL)
    config = config.replace("5555", str(url.port)).replace("alerts.yml", str(RULES))
    config += "global: {scrape_interval: 1s, evaluation_interval: 1s}\n"
    (tmp_path / "prometheus.yml").write_text(config)
    run("promtool", "check", "config", tmp_path / "prometheus.yml")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def read():
        try:
            with opener.open(f"http://{address}/api/v1/alerts") as reply:
                labels = [each["labels"] for each in json.load(reply)["data"]["alerts"]]
        except OSError:
            return None
        return {(each["alertname"], each.get("host"), each.get("gpu")) for each in labels}

    flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    command = ["prometheus", *flags, "--storage.tsdb.path=data", "--log.level=error"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        yield read
        server.kill()


def test_promtool_accepts_the_metrics(lab):
    lab.submit("true").wait(60)
    until(lambda: "flower_task_runtime_seconds_count" in lab.flower("/metrics"))
    run("promtool", "check", "metrics", input=lab.flower("/metrics", login=False))


def test_each_trouble_raises_its_alert(lab, nvml, new_site, alerts):
    shared = {"VRAMQ_URL": lab.home.redis_url}
    stopped, lost = (new_site(VRAMQ_NAME=name, **shared) for name in ("stopped", "lost"))
    agents = [site.spawn("worker", "--fake-gpus", "1x1G") for site in (stopped, lost)]
    until(lambda: lab.json("workers")["active"] == 3)
    until(lambda: alerts() == set())

    gated = lab.gated(vram="8G")
    until(lambda: alerts() == {("VramqIdleBookedCard", "lab", "0")})
    gated.exit()
    gated.job.wait(60)
    nvml.send_xid("GPU-1", 79)
    agents[0].terminate()
    agents[0].wait(60)
    kill(*lab.store.hosts.find("lost").processes.values())
    lab.store.connection.command("ZADD", "vramq:heartbeats", "XX", 1, "lost")
    lab.store.connection.command("HSET", "vramq:meta", "leading_since", 1)
    until(lambda: alerts() == {("VramqFaultyCard", "lab", "0"), ("VramqLostHost", "lost", None)})
