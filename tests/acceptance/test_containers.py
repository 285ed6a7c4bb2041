"""--image, with the real Apptainer and a registry on loopback."""

import contextlib
import os

import pytest

from tests.support import containers
from tests.support.processes import until
from tests.support.site import JOBS, Site

pytestmark = pytest.mark.installs


@pytest.fixture(scope="module")
def registry():
    with contextlib.closing(containers.Registry()) as registry:
        yield registry


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("lab"), containers.installed("apptainer")
    variables = {"PATH": f"{os.environ['PATH']}:{path}", "HOME": folder} | containers.NO_TLS
    with contextlib.closing(Site(folder, **variables)) as site:
        yield site.up()


def submit(lab, image, script, *flags, **options):
    words = ["--parsable", "--vram", "1G", "--image", image, *flags, "--", "sh", "-c", script]
    return [lab.client.job(int(id)) for id in lab.run("submit", *words, **options).stdout.split()]


def test_a_sweep_asks_the_registry_once_and_each_job_has_what_a_job_has(lab, registry):
    script = """echo "$IN_IMAGE ${PATH%%:*} $CUDA_VISIBLE_DEVICES $A $B $PWD" > out{n}
    echo 0.5 half >> "$VRAMQ_PROGRESS"; echo '{"loss": 2}' >> "$VRAMQ_REPORT"; test ! -e /usr/sbin
    """
    flags = ["--param", "n=1,2,3", "--env", "A=$(a) 'b'", "--group", "pulled"]
    jobs = submit(lab, registry.image, script, *flags, env={"B": "2", "IN_IMAGE": "no"})
    assert [job.wait(60).state for job in jobs] == ["complete"] * 3, jobs[0].logs()
    assert sum("is getting" in job.logs() for job in jobs) == 1
    cards = [lab.store.jobs.get(job.id).attempts[0].members[0].bookings[0].index for job in jobs]
    assert [(lab.folder / f"out{n}").read_text() for n in (1, 2, 3)] == [
        f"yes /bin {card} $(a) 'b' 2 {lab.folder}\n" for card in cards
    ]
    assert [(job.info().progress_message, job.info().figures) for job in jobs] == [
        ("half", {"loss": 2})
    ] * 3


def test_it_is_entered_by_exec_and_stopped_with_its_grace_time(lab, registry):
    script = "trap 'sleep 1; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    [job] = submit(lab, registry.image, script, "--prepare", 'echo "prepared $IN_IMAGE"')
    until(lambda: "prepared yes\nready" in job.logs())
    assert lab.run("exec", job.id, "--", "sh", "-c", "echo $IN_IMAGE").stdout == "yes\n"
    job.cancel()
    assert job.wait(60).state == "cancelled"
    assert "saved" in job.logs()


def test_it_gets_its_card_and_its_vram_is_measured(lab, registry, new_site, nvml, tmp_path):
    nvml.set_cards({"bus": 2}, {"bus": 9, "total": 81920})
    inherited = {name: lab.variables[name] for name in ("PATH", "HOME")}
    site = new_site(**inherited, **nvml.variables).up(cards=None)
    lent = {"APPTAINER_BIND": f"{containers.WITH_PYTHON['APPTAINER_BIND']},{JOBS},{tmp_path}"}
    command, env = nvml.command(30000, tmp_path / "gate"), nvml.variables | lent | containers.NO_TLS
    job = site.submit(*command, vram="40G", image=registry.image, env=env)
    until(lambda: job.info().peak_vram_mb == 30000 or job.info().finished_at)
    assert (job.info().peak_vram_mb, job.logs().splitlines()[-1]) == (30000, "GPU-9")


def test_a_batch_script_an_upload_and_run_take_an_image_too(lab, registry, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\necho $IN_IMAGE $SLURM_JOB_NAME\n")
    lab.run("sbatch", "--wait", "--container", registry.image, "-o", "out", "job.sh", cwd=tmp_path)
    assert (tmp_path / "out").read_text().endswith("yes job.sh\n")
    [job] = submit(lab, registry.image, "grep -c . job.sh > lines", "--upload", cwd=tmp_path)
    assert job.wait(60).state == "complete", job.logs()
    assert [file.read_text() for file in job.fetch(tmp_path)] == ["2\n"]
    done = lab.run("run", "--image", registry.image, "sh", "-c", "echo $IN_IMAGE; exit 3", status=3)
    assert done.stdout == "yes\n"


def test_a_wrong_name_is_told(lab, registry):
    assert "docker://" in lab.run("submit", "--image", "ubuntu:24.04", "true", status=2).stderr
    [job] = submit(lab, registry.image.replace(":1", ":2"), "true")
    assert job.wait(60).state == "failed"
    assert "Check its name" in job.logs()


def test_a_host_without_apptainer_gets_no_such_job(site):
    site.up()
    refused = site.run("submit", "--image", "docker://x", "true", status=2).stderr
    assert "Apptainer" in refused
    assert "conda-forge" in site.run("doctor", status=None).stdout
