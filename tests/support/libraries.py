"""Compiles the C files of this folder."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


@functools.cache
def compiled(*flags, **sources):
    """Returns a folder with a shared library of each name. It is built once in a process."""
    if not shutil.which("cc"):
        pytest.skip("the stand-ins need a C compiler")
    folder = Path(tempfile.mkdtemp(prefix="vramq-test-"))
    atexit.register(shutil.rmtree, folder)
    for library, source in sources.items():
        command = ["cc", "-shared", "-fPIC", "-Wall", *flags, "-o", folder / library]
        subprocess.run([*command, Path(__file__).with_name(source)], check=True)
    return folder
