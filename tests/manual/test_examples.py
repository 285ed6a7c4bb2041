"""Follows each page as a reader would: in order, in one shell, in a folder with the examples."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.manual.pages import PAGES, examples
from tests.support.processes import until
from tests.support.site import ROOT
from vramq.broker.model.states import STATES

pytestmark = [pytest.mark.manual, pytest.mark.timeout(900)]
_END = "--end of step--"
# These differ from run to run. Ids, sizes, exit codes and figures must be as the page shows them.
_VARYING = re.compile(
    r"""\d{4}-\d\d-\d\d | \d\d:\d\d(:\d\d)?  # A date, or a time of day.
    | (?<!up\ to\ )\b(\d+(\.\d+)?[dhms])+\b  # A length of time, unless it is a limit.
    | (?<=127\.0\.0\.1:)\d+ | (?<=pid\ )\d+""",
    re.VERBOSE,
)


def fingerprint(line):
    return _VARYING.sub("0", " ".join(line.split()))


def follow(site, page):
    shutil.copytree(ROOT / "examples", site.folder / "examples")
    steps = [
        step
        for example in examples(page)
        if example.runs
        for step in example.steps() or [(f"python -c {shlex.quote(example.text)}", [])]
    ]
    script = "".join(f"{command}\necho; echo {_END}\n" for command, _ in steps)
    done = subprocess.run(
        [*site.prefix, "bash", "-e", "-c", script],
        env=os.environ | site.variables,
        cwd=site.folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    for (command, shown), printed in zip(steps, done.stdout.split(_END)[:-1], strict=True):
        missing = set(map(fingerprint, shown)) - set(map(fingerprint, printed.splitlines()))
        assert not missing, f"$ {command}\n{printed}"
    if site.home.daemon_pid("redis"):
        ids = site.store.jobs.in_states(STATES)
        cancelled = ",".join(re.findall(r"(?m)^vramq cancel (\S+)", script)).split(",")
        for info in site.client.wait([site.client.job(id) for id in ids], 600):
            state = "cancelled" if str(info.id) in cancelled else "complete"
            assert info.state == state, site.client.job(info.id).logs()


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if any(each.runs for each in examples(p)) and p.stem != "distributed"],
    ids=lambda page: page.stem,
)
def test_a_page_does_what_it_says(site, page):
    if "$ vramq up" not in page.read_text():
        site.up()
    follow(site, page)


@pytest.mark.torch
def test_the_page_on_several_hosts(new_site, new_namespace):
    """In a network of their own, since PyTorch listens on every interface."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    hf_hub_download(name, "config.json")
    prefix = new_namespace("--net", setup="ip link set lo up").prefix
    head = new_site(prefix=prefix, HF_HUB_OFFLINE=1, GLOO_SOCKET_IFNAME="lo").up(cards="1x24G")
    far = new_site(prefix=prefix, VRAMQ_URL=head.home.redis_url, VRAMQ_NAME="far")
    far.spawn("worker", "--fake-gpus", "1x24G")
    until(lambda: [host.status for host in head.store.hosts.all()] == ["active"] * 2)
    follow(head, ROOT / "docs" / "distributed.md")
