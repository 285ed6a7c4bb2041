"""Real trainers go through an upgrade from the last release, and then through an outage."""

import contextlib
import re
import sys

import pytest

from tests.support import releases
from tests.support.processes import run, until
from tests.support.site import JOBS, ROOT, Site

pytestmark = [pytest.mark.torch, pytest.mark.timeout(1200)]
OFFLINE_AFTER_S = 6


class Trainer:
    """It stays at half-way until it is let go."""

    def __init__(self, site, folder, *options):
        folder.mkdir()
        self.site, self.folder = site, folder
        command = [
            "sh",
            "-c",
            'echo $$ >> starts; exec "$@"',
            "sh",
            sys.executable,
            JOBS / "trainer.py",
        ]
        words = ["submit", "--parsable", "--cwd", folder, *options, "--", *command]
        self.id = site.run(*words).stdout.strip()
        until((folder / "half-way-0").exists, timeout=300)

    def check_that_it_finishes_as_its_first_attempt(self):
        (self.folder / "go-on").touch()
        self.site.run("wait", self.id)
        assert self.site.json("show", self.id)["attempts"] == 1
        assert len((self.folder / "starts").read_text().split()) == 1
        assert "with loss 0.000" in self.site.run("logs", self.id).stdout


def test_trainers_outlast_an_upgrade_and_an_outage(new_namespace, tmp_path):
    bin = releases.install("0.3.0", tmp_path / "venv")
    here, there = new_namespace("--net"), new_namespace("--net")
    here.connect(there)
    with contextlib.ExitStack() as sites:
        head = Site(tmp_path / "head", here.prefix, bin, VRAMQ_OFFLINE_AFTER_S=OFFLINE_AFTER_S)
        sites.enter_context(contextlib.closing(head))
        said = head.run("up", "--listen", "10.7.0.1:6380", "--fake-gpus", "1x24G", "--no-flower")
        [url] = re.findall(r"VRAMQ_URL=(\S+) vramq worker", said.stdout)
        far = Site(tmp_path / "far", there.prefix, bin, VRAMQ_URL=url, VRAMQ_NAME="far")
        sites.enter_context(contextlib.closing(far)).up("--no-scheduler", cards="1x24G")

        first = Trainer(head, tmp_path / "first", "--host", "lab")
        # With the old default of --on-lost, a copy of this one would start on the first one's card.
        second = Trainer(head, tmp_path / "second")
        run(bin / "pip", "install", ROOT)
        said = head.run("up")
        assert "The store is migrated" in said.stdout
        [far.variables["VRAMQ_URL"]] = re.findall(r"VRAMQ_URL=(\S+) vramq worker", said.stdout)
        far.run("up")
        first.check_that_it_finishes_as_its_first_attempt()

        sweep = ["--array", "1-30", "--vram", "2G", "--group", "behind", "--cwd", second.folder]
        head.run("submit", *sweep, "--hold", "true")
        there.run("ip link set cable down")
        second.folder.rename(tmp_path / "away")
        head.run("release", "--group", "behind")
        until(lambda: "vramq give-up far" in head.run("why", second.id).stdout, timeout=300)

        def behind():
            return head.json("ls", "--group", "behind")

        until(lambda: all("cannot enter" in (job["reason"] or "") for job in behind()))
        (tmp_path / "away").rename(second.folder)
        head.run("wait", "--group", "behind")
        assert {(job["host"], job["attempts"]) for job in behind()} == {("lab", 1)}

        there.run("ip link set cable up")
        second.check_that_it_finishes_as_its_first_attempt()
