"""The bundle, installed where there is no network, no Redis and nothing in the home folder."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import conda
from tests.support.processes import run
from tests.support.site import ROOT
from vramq.bundle import build

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "vramq.bundle.build", folder, cwd=ROOT)
    [archive] = folder.iterdir()
    return archive


@pytest.fixture
def offline(new_namespace, tmp_path):
    """Runs a command on such a host, where PATH has only a shell."""
    enter, *namespace = new_namespace("--net", setup="ip link set lo up").prefix
    for name in ("home", "path"):
        (tmp_path / name).mkdir()
    (tmp_path / "path/sh").symlink_to("/bin/sh")
    env = {"HOME": tmp_path / "home", "PATH": tmp_path / "path", "VRAMQ_HOME": tmp_path / "state"}
    there = {"env": env | {"PIP_TARGET": tmp_path / "home"}, "cwd": tmp_path, "umask": 0o077}
    return lambda *command: run(shutil.which(enter), *namespace, *command, **there)


@pytest.mark.parametrize(
    "version", ["ours", *(pytest.param(v, marks=pytest.mark.release) for v in ("3.10", "3.14"))]
)
def test_it_runs_a_job_and_the_gpu_tests_with_no_network(archive, offline, tmp_path, version):
    base = sys.executable
    if version != "ours":
        base = conda.install(f"python={version}", tmp_path / "conda") / "bin/python"
    # The host's Python has a framework, and a package that would break vramq.
    run(base, "-m", "venv", "--without-pip", tmp_path / "theirs")
    [packages] = tmp_path.glob("theirs/lib/python?.??/site-packages")
    (packages / "framework.py").touch()
    (packages / "click.py").write_text("raise ImportError")

    folder = tmp_path / "vramq"
    offline(tmp_path / "theirs/bin/python", archive, "--with-tests", folder)
    assert sorted(os.listdir(packages)) == ["click.py", "framework.py"]
    assert os.listdir(tmp_path / "home") == []
    # Shared mode needs files that others can read but not change.
    assert {path.stat().st_mode & 0o006 for path in folder.rglob("*")} == {0o004}

    try:
        offline(folder / "bin/vramq", "up", "--fake-gpus", "1x24G")
        job = [folder / "bin/python", "-c", "import framework; print('hi')"]
        assert offline(folder / "bin/submit", "--vram", "1G", "--follow", "--", *job) == "hi\n"
    finally:
        offline(folder / "bin/vramq", "down", "--kill")
    assert Path((tmp_path / "state/redis/program").read_text()).is_relative_to(folder)
    assert "test_real_gpu.py" in offline(folder / "bin/gpu-tests", "--setup-plan")


def test_it_has_the_licences_and_no_path_of_this_machine(archive):
    with zipfile.ZipFile(archive) as files:
        assert b"Redistribution and use" in files.read("licences/redis-server/COPYING")
        assert b"Apache License" in files.read("licences/openssl/LICENSE.txt")
        assert b'OPENSSLDIR: "/nonexistent' in files.read("redis/lib/libcrypto.so.3")
        assert [name for name in files.namelist() if bytes(ROOT) + b"/" in files.read(name)] == []


@pytest.mark.parametrize(
    ("pretence", "refusal"),
    [
        ("platform.machine = lambda: 'riscv64'", "but this is Linux on riscv64"),
        ("sys.version_info = (3, 9, 0)", "is CPython 3.9. Run it with another Python"),
        ("platform.libc_ver = lambda: ('glibc', '2.17')", "but this host has 2.17"),
        ("pass", "is not empty"),
    ],
)
def test_a_wrong_host_or_folder_is_refused(archive, tmp_path, pretence, refusal):
    venv.create(tmp_path / "theirs")
    before = sorted(tmp_path.rglob("*"))
    start = f"import platform, runpy, sys; {pretence}\n"
    start += f"runpy.run_path({str(archive)!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", start, tmp_path / "theirs"], capture_output=True, text=True
    )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert refusal in line
    assert sorted(tmp_path.rglob("*")) == before


def test_an_archive_that_is_too_large_is_not_written(tmp_path, monkeypatch):
    def add_noise(folder, own):
        (folder / "noise").write_bytes(os.urandom(40 << 20))
        return {}

    monkeypatch.setattr(build, "_add_wheels", add_noise)
    monkeypatch.setattr(build, "_add_redis", lambda content, _: (content / "licences").mkdir())
    with pytest.raises(SystemExit, match="must stay under 40"):
        build.build(tmp_path)
    assert os.listdir(tmp_path) == []
