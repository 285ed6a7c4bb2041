"""A lab's main job, from an install under conda's Python, beside unruly jobs."""

import contextlib
import subprocess
import sys

import pytest

from tests.support import conda
from tests.support.namespaces import Namespace
from tests.support.processes import until
from tests.support.site import JOBS, ROOT, Site

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]
TRAINER = JOBS / "trainer.py"
LAUNCHES = {
    "alone": ([sys.executable, TRAINER], 1),
    "bash": (["bash", "run.sh"], 1),
    "torchrun": (["torchrun", "--nproc-per-node", 2, TRAINER], 2),
    # On its own, torchrun would kill its ranks 30 s after the signal.
    "torchrun with a slow disk": (["torchrun", "--nproc-per-node", 2, TRAINER, 35], 2),
}
UNRULY = [
    ["--deadline", "9999-12-31", "--gpus", 2, "--force", "true"],
    ["--begin", "9999-12-31", "true"],
    ["--gpus", 0, "--cpus", 0.1, "sh", "-c", "mkfifo $VRAMQ_REPORT; sleep 3600"],
    ["--gpus", 0, "--cpus", 0.1, "sh", "-c", "ln -s /dev/zero $VRAMQ_REPORT; sleep 3600"],
    ["--gpus", 0, "--cpus", 0.1, "sh", "-c", "while seq 100000; do sleep 0.2; done"],
    ["--gpus", 0, "--cpus", 0.1, "--retries", 3, "false"],
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """In a network of its own, since PyTorch listens on every interface."""
    folder = tmp_path_factory.mktemp("lab")
    bin = conda.install("python=3.12", folder / "conda") / "bin"
    subprocess.run([bin / "python", "-m", "ensurepip"], check=True, capture_output=True)
    subprocess.run([bin / "python", "-m", "pip", "install", "--quiet", ROOT], check=True)
    variables = {"VRAMQ_MAX_LOG_SIZE": "1M", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        contextlib.closing(Namespace("--net", setup="ip link set lo up")) as network,
        contextlib.closing(Site(folder / "site", network.prefix, bin, **variables)) as site,
    ):
        site.up(cards="1x24G", flower=True)
        assert site.json("workers")["workers"][0]["worker_metadata"]["python"].startswith("3.12.")
        for words in UNRULY:
            site.run("submit", *words)
        site.run("submit", "--begin", "1h", "true")
        site.store.connection.command("HSET", "vramq:job:7", "priority", "junk")
        yield site


def look_around(lab, job):
    for words in (["ls"], ["top"], ["status"], ["why", 1], ["why", 7], ["why", job]):
        assert lab.run(*words).stdout
    fetch = ["curl", "--silent", "--fail", "--noproxy", "*"]
    for page in ("gpus", "job/1", "job/7", f"job/{job}"):
        url = f"{lab.json('status')['flower_url']}/{page}"
        assert b"</html>" in subprocess.check_output([*lab.prefix, *fetch, url])


@pytest.mark.parametrize(("command", "ranks"), LAUNCHES.values(), ids=LAUNCHES)
def test_a_preempted_trainer_goes_on_from_a_whole_checkpoint(lab, tmp_path, command, ranks):
    (tmp_path / "run.sh").write_text(f"{sys.executable} {TRAINER}\necho done\n")
    options = ["--parsable", "--preemptible", "--grace", "5m", "--cwd", tmp_path]
    job = lab.run("submit", *options, "--", *command).stdout.strip()
    until(lambda: len([*tmp_path.glob("half-way-*")]) == ranks, timeout=300)
    until(lambda: lab.json("show", job)["progress"] == 0.5)
    look_around(lab, job)

    lab.run("submit", "--priority", 5, "--wait", "--", "test", "-s", tmp_path / "checkpoint.pt")
    lab.run("wait", job)
    log, shown = lab.run("logs", job).stdout, lab.json("show", job)
    assert (shown["state"], shown["attempts"], shown["reason"]) == ("complete", 2, None)
    assert log.count("resumed at step 100") == log.count("with loss 0.000") == ranks
    assert "DataLoader worker" not in log
    look_around(lab, job)
