"""Installs vramq and Redis from this archive into a virtual environment. It needs no network."""

# This is the archive's __main__.py. Python 3.6 must get as far as the refusal, since it is
# `python3` on Rocky 8.

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path
from typing import Any, Dict, List

_ARCHIVE = Path(__file__).parent
_PYTHON = "{}.{}".format(*sys.version_info)
_SITE_PACKAGES = f"lib/python{_PYTHON}/site-packages"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a new folder, or one that holds an earlier bundle")
    parser.add_argument(
        "--with-tests",
        action="store_true",
        help="add bin/gpu-tests, and let the environment see this Python's packages",
    )
    options = parser.parse_args()
    folder = Path(os.path.abspath(options.folder))
    with zipfile.ZipFile(_ARCHIVE) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        _check_host(manifest)
        _check_folder(folder)
        # In shared mode, everyone must be able to read the files, and only root to change them.
        os.umask(0o022)
        print(f"Installing into {folder}, for Python {_PYTHON}.", flush=True)
        _make_environment(folder)
        packages = manifest["packages"] + (manifest["test_packages"] if options.with_tests else [])
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            archive.extractall(scratch)
            _install_wheels(folder, Path(scratch, "wheels"), packages)
            for name in ["redis", "licences"] + (["source"] if options.with_tests else []):
                shutil.rmtree(folder / "bundle" / name, ignore_errors=True)
                Path(scratch, name).rename(folder / "bundle" / name)
    server = folder / "bundle/redis/bin/redis-server"
    server.chmod(0o755)
    _run(server, "--version")
    print(f"Installed. Start vramq with: {shlex.quote(str(folder / 'bin/vramq'))} up")
    if options.with_tests:
        print(f"Test the cards with: {shlex.quote(str(_add_tests(folder)))}")


def _check_host(manifest: Dict[str, Any]) -> None:
    here, wanted = f"{platform.system()} on {platform.machine()}", f"Linux on {manifest['machine']}"
    if here != wanted:
        sys.exit(
            f"This bundle is for {wanted}, but this is {here}. "
            "Run `make bundle` on Linux with this host's kind of CPU."
        )
    pythons, kind = manifest["pythons"], platform.python_implementation()
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        kind = f"free-threaded {kind}"
    if kind != "CPython" or _PYTHON not in pythons:
        sys.exit(
            f"This bundle is for CPython {pythons[0]} to {pythons[-1]}, but {sys.executable} is "
            f"{kind} {_PYTHON}. Run it with another Python, such as python{pythons[-3]}."
        )
    name, version = platform.libc_ver()
    if name != "glibc" or [int(part) for part in version.split(".")[:2]] < manifest["glibc"]:
        needed = "{}.{}".format(*manifest["glibc"])
        sys.exit(
            f"This bundle needs glibc {needed} or later, but this host has "
            f"{version if name == 'glibc' else 'none'}. Use a container of a newer system."
        )


def _check_folder(folder: Path) -> None:
    """Refuses a folder whose packages or files are someone else's."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not all((folder / name).exists() for name in ("bundle", "pyvenv.cfg")):
        sys.exit(f"{folder} is not empty, and no bundle was installed there. Name a new folder.")
    if not (folder / _SITE_PACKAGES).exists():
        sys.exit(
            f"{folder} was installed with another Python than {_PYTHON}. "
            f"Run this with {folder}/bin/python, or name a new folder."
        )


def _make_environment(folder: Path) -> None:
    if not (folder / "bundle").exists():
        # Debian's Python lacks ensurepip, so pip comes from the archive.
        venv.create(folder, symlinks=True, with_pip=False)
        (folder / "bundle").mkdir()


def _install_wheels(folder: Path, wheels: Path, packages: List[str]) -> None:
    [pip] = wheels.glob("pip-*.whl")
    # Two builds of one version of vramq may differ, so nothing counts as installed already.
    flags = ["--no-index", "--no-deps", "--no-cache-dir", "--force-reinstall"]
    _run(folder / "bin/python", "-I", pip / "pip", "install", *flags, "-f", wheels, *packages)


def _add_tests(folder: Path) -> Path:
    """Returns the script that runs the tests which need a card."""
    # This Python may be a virtual environment's, whose packages --system-site-packages would miss.
    theirs = [os.path.abspath(path) for path in sys.path if path and os.path.isdir(path)]
    lines = [
        f"import site; site.addsitedir({path!a})\n" for path in theirs if not _is_in(path, folder)
    ]
    if lines:
        (folder / _SITE_PACKAGES / "vramq-host-packages.pth").write_text("".join(lines))
    source = folder / "bundle/source"
    # The other files import packages that the archive lacks.
    files = [path for path in source.rglob("test_*.py") if b"mark.gpu" in path.read_bytes()]
    # The host's own plugins stay out, and the tests' forks would need Python 3.11.
    command = [str(folder / "bin/python"), "-m", "pytest", "--disable-plugin-autoload"]
    command += ["-p", "xdist", "-p", "timeout", "--no-forks", "-m", "gpu"]
    command += [
        "-o",
        f"testpaths={' '.join(str(path.relative_to(source)) for path in sorted(files))}",
    ]
    script = folder / "bin/gpu-tests"
    script.write_text(
        f'#!/bin/sh\ncd {shlex.quote(str(source))} && exec {shlex.join(command)} "$@"\n'
    )
    script.chmod(0o755)
    return script


def _is_in(path: str, folder: Path) -> bool:
    return Path(path).resolve().is_relative_to(folder.resolve())


def _run(*command: object) -> None:
    # This host's settings for pip could name an index, constraints or another folder.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    done = subprocess.run(
        [str(word) for word in command],
        env={**variables, "PIP_CONFIG_FILE": os.devnull},
        stdout=subprocess.DEVNULL,
    )
    if done.returncode:
        sys.exit("The installation failed, for the reason above. Correct that, and run this again.")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"Could not install: {error}. Name a folder where you can write and run programs.")
