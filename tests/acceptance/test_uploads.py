"""--upload and `fetch`. tests/unit/test_upload_files.py has the rules for names and links."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import vramq
from tests.support.processes import until

pytestmark = [pytest.mark.slow, pytest.mark.transports]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    (folder / ".gitignore").write_text("data/\n")
    (folder / "data" / "set").write_text("large")
    (folder / "config").write_text("lr=1\n")
    (folder / "train.sh").write_text("#!/bin/sh\nmkdir -p out; cat config > out/model\n")
    (folder / "train.sh").chmod(0o755)
    return folder


def submit(lab, project, script, *flags):
    words = ["--json", "--wait", "--upload", "--vram", "1G", *flags, "--", "sh", "-ec", script]
    return json.loads(lab.run("submit", *words, cwd=project).stdout)["ids"]


def test_a_job_runs_in_its_own_copy_and_what_it_wrote_comes_back(lab, project):
    [id] = submit(lab, project, './train.sh; ls -A; echo "$PWD"; ln -s model out/last')
    *names, folder = lab.client.job(id).logs().splitlines()
    assert names == [".gitignore", "config", "out", "train.sh"]
    assert folder != str(project)
    assert not (project / "out").exists()

    assert "Fetched 2 files" in lab.run("fetch", id, cwd=project).stdout
    assert (project / "out" / "last").read_text() == "lr=1\n"
    assert "2 more had not changed" in lab.run("fetch", id, cwd=project).stdout

    (project / "out" / "model").write_text("mine")
    refused = lab.run("fetch", id, cwd=project, status=1).stderr
    assert "out/model" in refused
    assert "--overwrite" in refused
    assert (project / "out" / "model").read_text() == "mine"
    lab.run("fetch", id, "out/model", "--overwrite", cwd=project)
    assert (project / "out" / "model").read_text() == "lr=1\n"
    for path, problem in {"../x": "outside", "/etc": "outside", "typo": "has no typo"}.items():
        assert problem in lab.run("fetch", id, path, status=1).stderr

    lab.run("rm", id)
    until(lambda: not os.path.exists(folder))


def test_a_sweep_sends_its_files_once_and_each_trial_has_its_own_folder(lab, project, tmp_path):
    weights = os.urandom(3 << 20)
    (project / "weights").write_bytes(weights)
    before = set(lab.home.path.glob("hosts/**/payloads/*"))
    ids = submit(lab, project, "echo {n} >> config; cp weights copy", "--param", "n=1,2,3")
    assert len(set(lab.home.path.glob("hosts/**/payloads/*")) - before) == 1
    for n, id in enumerate(ids, 1):
        config, copy = lab.client.job(id).fetch(tmp_path / str(n))
        assert (config.read_text(), copy.read_bytes() == weights) == (f"lr=1\n{n}\n", True)
    with pytest.raises(vramq.JobError, match="overwrite=True"):
        lab.client.job(ids[0]).fetch(tmp_path / "2")


def test_a_later_attempt_finds_what_the_first_one_saved(lab, project):
    script = "test -e saved || { touch saved; exit 1; }"
    [id] = submit(lab, project, script, "--retries", "1")
    assert lab.store.jobs.get(id).shape.request.host == "lab"


def test_a_full_path_into_the_folder_leads_into_the_copy(lab, project):
    (project / "m.py").write_text("print('as sent')")
    (project / "data" / "main.py").write_text("import m")
    flags = ["--parsable", "--upload", "--hold", "--env", f"PYTHONPATH={project}"]
    scripts = [project / "m.py", project / "data" / "main.py"]
    ids = [
        int(lab.run("submit", *flags, sys.executable, each, cwd=project).stdout) for each in scripts
    ]
    (project / "m.py").write_text("print('edited')")
    lab.run("release", *ids), lab.run("wait", *ids)
    assert [lab.client.job(id).logs() for id in ids] == ["as sent\n"] * 2


def test_the_laptops_environment_stays_on_the_laptop(lab, project):
    words = ["--follow", "--upload", "--env", "B=2", "--", "sh", "-c", 'echo "${A-none} $B"']
    is_laptop = lab.variables.get("VRAMQ_URL", "").startswith("https")
    shown = lab.run("submit", *words, cwd=project, env={"A": "1"}).stdout
    assert shown == ("none 2\n" if is_laptop else "1 2\n")


def test_an_executor_imports_from_the_copy(lab, project):
    (project / "local.py").write_text("import os\ndef where(): return __file__, os.getcwd()\n")
    code = """import local, vramq, sys
with vramq.Executor(upload=True, vram="1G", python=sys.executable) as pool:
    print(*pool.submit(local.where).result())"""
    with mock.patch.dict(os.environ, lab.variables):
        shown = subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True)
    file, folder = shown.split()
    assert os.path.realpath(file) == f"{os.path.realpath(folder)}/local.py" != f"{project}/local.py"


def test_a_job_without_its_folder_or_without_an_upload_is_told_the_way(lab, project):
    job = lab.submit("true", cwd=project / "data", hold=True)
    assert "no --upload" in lab.run("fetch", job.id, status=2).stderr
    (project / "data").rename(project / "gone")
    lab.run("release", job.id)
    until(lambda: "--upload" in lab.run("why", job.id).stdout)
