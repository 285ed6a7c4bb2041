"""Copies the programs that run beside a job into the state folder.

A job may load them again days after it started, and an upgrade must not take them away or change
them meanwhile. The copy is named by its content, so each release has its own.
"""

import hashlib
import shutil
import sys
from pathlib import Path

from vramq.broker.host.disk import write_if_different

_PACKAGE = Path(__file__).parents[2]
# The programs import only the standard library, and those of these files that need no more.
_PATTERNS = ("broker/*.py", "broker/host/*.py", "gpu_worker/job/**/*.py", "gpu_worker/job/**/*.sh")
# The files are read at import, so that they match this process's code even after an upgrade.
FILES = {
    str(path.relative_to(_PACKAGE)): path.read_bytes()
    for pattern in _PATTERNS
    for path in sorted(_PACKAGE.glob(pattern))
}
# The interpreter starts without site-packages, which is quicker, so it cannot yet find vramq.
_RUN_MODULE = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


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
        self._ensure_written()
        return f"{self.root}/vramq/gpu_worker/job/{name}"

    def command(self, module: str, *arguments: str) -> list[str]:
        """Returns the command that runs a module: from the copy, if that has it."""
        self._ensure_written()
        is_copied = f"{module.removeprefix('vramq.').replace('.', '/')}.py" in FILES
        root = str(self.root if is_copied else _PACKAGE.parent)
        return [
            sys.executable,
            "-I",
            "-S",
            "-X",
            "utf8",
            "-c",
            _RUN_MODULE,
            root,
            module,
            *arguments,
        ]

    def shim_folder(self) -> str:
        copy = self.path("shim")
        # PYTHONPATH cannot hold a colon, and bash expands BASH_ENV. If the copy's path has such
        # characters, the installed shim is used instead.
        return str(_PACKAGE / "gpu_worker/job/shim") if set(copy) & set(":$`\\") else copy

    def _ensure_written(self) -> None:
        """Writes or repairs the copy, and drops bytecode that a power cut may have damaged."""
        if self._is_checked and self.root.exists():
            return
        for name, content in FILES.items():
            path = self.root / "vramq" / name
            write_if_different(path, 0o444 if self._public else 0o400, content)
            shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        if self._public:
            for folder in [self.root.parent, *self.root.glob("**/")]:
                folder.chmod(0o755)
        self._is_checked = True
