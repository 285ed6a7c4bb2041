"""Makes the images that the Compose file would pull, from Debian's packages.

So the tests need no registry of images. Unpacking the packages takes seconds, while installing
them with debootstrap would take minutes.
"""

import contextlib
import os
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest

from tests.support.processes import run
from tests.support.site import ROOT
from tests.vm.image import PIP, wheels_for

BASE = "localhost/base:latest"
REDIS = "docker.io/library/redis:8"
BUILD_ARGUMENTS = {"BASE": BASE, "JOB_USER": "1001:1001"}
BASE_VARIABLES = {
    "CUDA_HOME": "/opt/cuda",
    "LD_LIBRARY_PATH": "/opt/cuda/lib64",
    "PYTHONPATH": "/opt/library",
}
FACTS = Path(__file__).with_name("container_facts.py")
_ESSENTIAL = ["base-files", "coreutils", "dash", "grep"]


def check_facts(facts):
    """Checks what container_facts.py has printed."""
    assert facts["ids"] == BUILD_ARGUMENTS["JOB_USER"]
    assert facts["names"] == ["user1001"] * 2
    assert facts["homes"] == ["/var/lib/vramq/user1001"] * 2
    # vramq needs a later tomli than the base has, and jobs must still get the base's.
    assert facts["tomli"] == "/usr/lib/python3/dist-packages/tomli.py"
    for name, value in BASE_VARIABLES.items():
        # vramq puts its shim before a job's PYTHONPATH.
        assert facts["variables"][name].split(":")[-1] == value


@contextlib.contextmanager
def podman():
    if os.geteuid() != 0 or not shutil.which("podman"):
        pytest.skip("building an image needs root and podman")
    # Podman refuses a folder whose path is as long as pytest's.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Podman(Path(folder))


class Podman:
    def __init__(self, folder):
        self._folder = folder

    def run(self, *words):
        own = [f"--{name}={self._folder / name}" for name in ("root", "runroot", "tmpdir")]
        # These work inside a container too, and without systemd.
        plain = ["--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"]
        return run("podman", *own, *plain, *words, umask=0o022)

    def build(self, context, *options):
        plain = ["--isolation=chroot", "--layers=false", "--format=docker", "--pull-never"]
        self.run("build", *plain, *options, context)

    def make_base(self, *, compiled=False):
        """Makes a hard base. Its Python refuses pip (PEP 668), and lacks python3-venv.

        It also has an entrypoint, a user and constraints for pip that are all of no use to vramq.
        Compiling every module makes the build slower, and the containers faster.
        """
        root = self._unpack("python3-pip")
        [library] = root.glob("usr/lib/python3.*")
        assert (library / "EXTERNALLY-MANAGED").exists()
        assert not (library / "ensurepip").exists()
        (root / "usr/lib/python3/dist-packages/tomli.py").touch()
        (root / "etc/constraints.txt").write_text("tomli<2\n")
        if compiled:
            run("chroot", root, "/usr/bin/python3", "-m", "compileall", "-q", "/usr/lib")
        # A build may have no network, so the base holds the wheels.
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
        version = library.name.removeprefix("python")
        run(*PIP, "download", *wheels_for(version), "--dest", root / "wheels", *wanted)
        variables = BASE_VARIABLES | {
            "PIP_CONSTRAINT": "/etc/constraints.txt",
            "PIP_FIND_LINKS": "/wheels",
            "PIP_NO_INDEX": "1",
            "PIP_COMPILE": str(compiled),
        }
        settings = [f"ENV {name}={value}" for name, value in variables.items()]
        self._import(root, BASE, *settings, 'ENTRYPOINT ["false"]', "USER 65534")

    def make_redis(self):
        """Like the official image, it has the account `redis`, which owns the working folder."""
        root = self._unpack("redis-server")
        with (root / "etc/passwd").open("a") as accounts:
            accounts.write("redis:*:999:999::/data:/bin/sh\n")
        (root / "data").mkdir()
        os.chown(root / "data", 999, 999)
        self._import(root, REDIS, "WORKDIR /data")

    def _unpack(self, package):
        """Returns a folder with the package's files, and those of all that it depends on."""
        root, archives = self._folder / package, self._folder / f"{package}-archives"
        (archives / "partial").mkdir(parents=True)
        nothing_installed = ["-o", "Dir::State::status=/dev/null", "-o", "Dir::Cache::pkgcache="]
        options = [*nothing_installed, "-o", f"Dir::Cache::archives={archives}"]
        only_fetch = ["--download-only", "--no-install-recommends", "-o", "Debug::NoLocking=1"]
        run("apt-get", "install", "--yes", *options, *only_fetch, package, *_ESSENTIAL)
        for archive in sorted(archives.glob("*.deb")):
            run("dpkg", "--extract", archive, root)
        shutil.rmtree(root / "usr/share")
        (root / "etc/passwd").write_text("root:*:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:*:0:\n")
        return root

    def _import(self, root, name, *settings):
        archive = root.with_suffix(".tar")
        run("tar", "--create", "--file", archive, "--directory", root, ".")
        path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.run("import", *(f"--change={each}" for each in (path, *settings)), archive, name)
