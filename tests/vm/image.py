"""Builds the guest's disk: Debian 12 with systemd, Docker, and the working tree in /opt/vramq."""

import fcntl
import hashlib
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support import conda
from tests.support.processes import run
from tests.support.site import JOBS, ROOT

CACHE = Path.home() / ".cache" / "vramq" / "vm"
PACKAGES = (
    "systemd,systemd-sysv,udev,dbus,python3,python3-venv,redis-server,sudo,openssl,"
    "procps,linux-image-cloud-amd64"
)
# Docker needs AppArmor's tools on this kernel. Compose 2 builds without buildx, which Debian 12
# lacks.
DOCKER = ("docker.io apparmor", "docker-compose <5")
PIP = [sys.executable, "-m", "pip"]
GUEST_PIP = "/opt/vramq/bin/pip --isolated --no-cache-dir install --no-index"
UNIT = """\
[Service]
ExecStart=/usr/bin/python3 /opt/tests/listener.py
[Install]
WantedBy=multi-user.target
"""


def build(folder, files=()):
    """Writes `disk`, `vmlinuz` and `initrd.img` into the folder. The files go to /opt/tests."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = _debian()
        _install_docker(root)
        _install_dependencies(root)
        _install_vramq(root)
        _configure(root, files)
        run("mkfs.ext4", "-q", "-d", root, folder / "disk", "3G")
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)


def wheels_for(python):
    """Returns the options with which pip downloads wheels for that version of Debian's Python."""
    platforms = (f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_28", "_2_34"))
    return ["--only-binary=:all:", f"--python-version={python}", *platforms]


def _debian():
    root = CACHE / hashlib.sha256(PACKAGES.encode()).hexdigest()[:12]
    if not root.exists():
        draft = CACHE / "draft"
        # A debootstrap that was killed may have left /proc mounted in there.
        run("rm", "-rf", "--one-file-system", draft)
        run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", draft)
        _inside(draft, "apt-get clean")
        draft.rename(root)
    return root


def _install_docker(root):
    stamp = root / "opt/docker"
    if stamp.exists() and stamp.read_text() == str(DOCKER):
        return
    engine, compose = DOCKER
    _inside(
        root,
        f"""
        # Without this policy, the packages would start their daemons on the host.
        printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {engine}
        apt-get clean
        # Only the tests that need Docker pay for its start.
        systemctl disable docker.service docker.socket containerd.service apparmor.service
        """,
    )
    with tempfile.TemporaryDirectory() as prefix:
        found = Path(conda.install(compose, prefix)).rglob("docker-compose")
        plugins = root / "usr/libexec/docker/cli-plugins"
        plugins.mkdir(parents=True, exist_ok=True)
        shutil.copy(next(filter(Path.is_file, found)), plugins)
    stamp.write_text(str(DOCKER))


def _install_dependencies(root):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    stamp = root / "opt/vramq/dependencies"
    if not stamp.exists() or stamp.read_text() != str(wanted):
        run(*PIP, "download", *wheels_for("3.11"), "--dest", _emptied(root / "wheels"), *wanted)
        _inside(root, f"python3 -m venv --clear /opt/vramq; {GUEST_PIP} --no-deps /wheels/*")
        stamp.write_text(str(wanted))


def _install_vramq(root):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", _emptied(root / "wheels"), ROOT)
    _inside(root, f"{GUEST_PIP} --no-deps --force-reinstall /wheels/*")


def _configure(root, files):
    programs = _emptied(root / "opt/tests")
    listener = Path(__file__).with_name("listener.py")
    for path in (listener, JOBS / "gated.sh", JOBS / "saver.py", *files):
        shutil.copy(path, programs)
    (root / "etc/systemd/system/listener.service").write_text(UNIT)
    (root / "etc/hostname").write_text("guest\n")
    (root / "etc/hosts").write_text("127.0.0.1 localhost guest\n")
    _inside(
        root,
        """
        chmod -R a+rX /opt/tests
        ln -sf /opt/vramq/bin/vramq /opt/vramq/bin/submit /usr/local/bin
        for user in ada bob; do id $user || useradd --create-home --shell /bin/bash $user; done
        systemctl enable listener
        systemctl disable redis-server
        """,
    )


def _inside(root, script):
    variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    run("chroot", root, "sh", "-ec", script, env=variables, umask=0o022)


def _emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder
