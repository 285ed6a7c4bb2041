"""Copies the programs that run beside a job into the state folder.

A job may load them again days after it started, and an upgrade must not take them away or change
them meanwhile. The copy is named by its content, so each release has its own.
"""

import hashlib
import shutil
from pathlib import Path

from vramq.broker.disk import write_if_different

_PACKAGE = Path(__file__).parents[2]
_NAMES = (
    "broker/disk.py",
    "broker/limits.py",
    "broker/log_files.py",
    "gpu_worker/job/notice.py",
    "gpu_worker/job/output.py",
    "gpu_worker/job/pickle_runner.py",
    "gpu_worker/job/processes.py",
    "gpu_worker/job/runner.py",
    "gpu_worker/job/shim/bash_env.sh",
    "gpu_worker/job/shim/sitecustomize.py",
    "gpu_worker/job/stand_in.py",
    "gpu_worker/job/supervisor.py",
    "gpu_worker/job/termination.py",
)
# The files are read at import, so that they match this process's code even after an upgrade.
FILES = {name: (_PACKAGE / name).read_bytes() for name in _NAMES}


class Programs:
    def __init__(self, parent: Path, *, public: bool = False) -> None:
        """With `public`, every account can read the copy, as shared mode needs."""
        self._public = public
        digest = hashlib.sha256(b"".join(FILES.values())).hexdigest()[:16]
        self.root = parent / "programs" / digest
        """The folder that holds the copy's `vramq` package."""
        self._is_checked = False

    def path(self, name: str) -> str:
        """Returns the path of the copy of a file or folder in gpu_worker/job/."""
        if not (self._is_checked and self.root.exists()):
            self._write()
        return f"{self.root}/vramq/gpu_worker/job/{name}"

    def shim_folder(self) -> str:
        copy = self.path("shim")
        # PYTHONPATH cannot hold a colon, and bash expands BASH_ENV. If the copy's path has such
        # characters, the installed shim is used instead.
        return str(_PACKAGE / "gpu_worker/job/shim") if set(copy) & set(":$`\\") else copy

    def _write(self) -> None:
        """Writes or repairs the copy, and drops bytecode that a power cut may have damaged."""
        for name, content in FILES.items():
            path = self.root / "vramq" / name
            write_if_different(path, 0o444 if self._public else 0o400, content)
            shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        if self._public:
            for folder in [self.root.parent, *self.root.glob("**/")]:
                folder.chmod(0o755)
        self._is_checked = True
