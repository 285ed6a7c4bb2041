"""The earlier releases, which the tests take from this repository's history."""

import subprocess
import venv

import pytest

from tests.support.processes import run
from tests.support.site import ROOT

COMMITS = {"0.2.0": "03b859b", "0.3.0": "49b73a3"}


def archive(version, path):
    """Writes the release's files to a tar file."""
    if subprocess.run(["git", "cat-file", "-e", COMMITS[version]], cwd=ROOT).returncode:
        pytest.skip(f"this shallow clone lacks release {version}")
    path.write_bytes(subprocess.check_output(["git", "archive", COMMITS[version]], cwd=ROOT))
    return path


def install(version, folder):
    """Installs the release with pip into a new environment, and returns that one's bin folder."""
    venv.create(folder, with_pip=True)
    run(folder / "bin" / "pip", "install", archive(version, folder / "release.tar"))
    return folder / "bin"
