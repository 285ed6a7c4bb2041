import os
import shutil

import pytest

from tests.support.processes import run
from tests.support.site import ROOT


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree, without what git ignores."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        run(*git, *words, cwd=clone)
    return clone


@pytest.fixture
def fresh_machine(tmp_path):
    """The variables of an account with no vramq, and on most machines no Redis."""
    folders = {f"XDG_{kind}_HOME": str(tmp_path / kind) for kind in ("DATA", "STATE")}
    return os.environ | folders | {"PATH": "/usr/bin:/bin", "VRAMQ_FLOWER_PORT": "0"}
