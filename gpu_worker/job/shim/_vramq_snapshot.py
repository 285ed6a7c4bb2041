"""Makes any Python in a --snapshot job take the project's code from the snapshot.

Modules keep the `__file__` that they have in the submitter's folder, so that paths built from it
still lead to the real data and outputs.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from importlib import machinery
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ROOT = os.environ.get("VRAMQ_ROOT", "")
_COPY = os.environ.get("VRAMQ_SNAPSHOT", "")
_READ_FROM_COPY = (".py", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)


def _copied(path: str) -> str | None:
    real = os.path.realpath(path)
    copy = _COPY + real[len(_ROOT) :]
    return copy if (real + "/").startswith(_ROOT + "/") and os.path.exists(copy) else None


class _Finder:
    """Finds a folder's modules in the snapshot, or else in the folder, as for a built extension."""

    def __init__(self, folder: str) -> None:
        copy = _copied(folder)
        if copy is None or not os.path.isdir(copy):
            raise ImportError(folder)
        self._folder = os.path.abspath(folder)
        self._copy = copy
        self._finders = [machinery.FileFinder(each, *_LOADERS) for each in (copy, self._folder)]

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        spec = self._finders[0].find_spec(name, target)
        if spec is None:
            return self._finders[1].find_spec(name, target)
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = [os.path.join(self._folder, name.rpartition(".")[2])]
        if spec.origin and isinstance(spec.loader, machinery.SourceFileLoader):
            spec.origin = self._folder + spec.origin[len(self._copy) :]
        return spec

    def invalidate_caches(self) -> None:
        self._finders[1].invalidate_caches()

    def iter_modules(self, prefix: str = "") -> object:
        import pkgutil

        return ((prefix + each.name, each.ispkg) for each in pkgutil.iter_modules([self._copy]))


def run_script() -> None:
    import runpy

    del sys.argv[0]
    script = os.path.abspath(sys.argv[0])
    # The script's folder replaces the empty entry that `python -c` puts first.
    if sys.path[0] == "":
        del sys.path[0]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    runpy.run_path(script, run_name="__main__")


def _redirect_reads() -> None:
    """Redirects reads of configuration, and of source, which tracebacks and JIT compilers open."""
    real_open = io.open
    get_code = machinery.SourceFileLoader.get_code
    written = set()

    def redirected_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        copy = _copied(path) if isinstance(path, str) and path.endswith(_READ_FROM_COPY) else None
        if copy:
            if set(mode) & set("wax+"):
                written.add(copy)
            elif copy not in written:
                file = copy
        return real_open(file, mode, *args, **kwargs)

    def redirected_code(loader: machinery.SourceFileLoader, name: str) -> CodeType | None:
        copy = _copied(loader.path)
        return get_code(machinery.SourceFileLoader(loader.name, copy) if copy else loader, name)

    builtins.open = io.open = redirected_open
    machinery.SourceFileLoader.get_code = redirected_code  # type: ignore[assignment, method-assign]


def install() -> None:
    _redirect_reads()
    sys.path_hooks.insert(0, _Finder)
    sys.path_importer_cache.clear()
    # runpy reads scripts through this, also for multiprocessing's children.
    open_code = io.open_code
    io.open_code = lambda path: open_code(_copied(path) or path)

    # The interpreter would open the main script itself, so it is restarted with `run_script`.
    script = getattr(sys, "argv", [""])[0]
    if script not in ("", "-", "-c", "-m") and os.path.isfile(_copied(script) or ""):
        with open("/proc/self/cmdline", "rb") as file:
            flags = [os.fsdecode(w) for w in file.read().split(b"\0")[1 : -1 - len(sys.argv)]]
        start = ["-c", f"import {__name__}; {__name__}.run_script()"]
        os.execv(sys.executable, [sys.executable, *flags, *start, *sys.argv])
