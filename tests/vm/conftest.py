import contextlib
import os
import shutil

import pytest

from tests.vm import image
from tests.vm.guest import Guest


@pytest.fixture(scope="module", autouse=True)
def _tools():
    if os.geteuid() != 0:
        pytest.skip("building the guest's disk needs root")
    for program in ("qemu-system-x86_64", "debootstrap", "mkfs.ext4"):
        if not shutil.which(program):
            pytest.skip(f"the guest needs {program}")


@pytest.fixture(scope="module")
def guest_files():
    """A module overrides this to have more files in the guest's /opt/tests."""
    return []


@pytest.fixture(scope="module")
def guest(tmp_path_factory, guest_files):
    """A running Debian with the users ada and bob, on which vramq is installed but not set up."""
    folder = tmp_path_factory.mktemp("guest")
    image.build(folder, guest_files)
    try:
        with contextlib.closing(Guest(folder)) as guest:
            guest.boot()
            yield guest
    finally:
        # pytest keeps its last few folders, and the disk is large.
        (folder / "disk").unlink()
