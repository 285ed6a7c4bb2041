"""Unpacks a job's snapshot on this host, and makes the job take its code from there."""

import contextlib
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from broker import sources
from broker.store import Store
from gpu_worker.supervisor import Order
from gpu_worker.workspace import Workspace

_SHIM = Path(__file__).with_name("shim")
_SHELL_SCRIPT = re.compile(rb"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|z)?sh)\b *(-\w+)?")
_OTHER_SHELL = re.compile(r"(?:\S*/)?(?:da|z)?sh")
_OTHER_SCRIPT = re.compile(r".+\.(?:jl|R|lua|pl|js)")
_OWN_PATH = re.compile(rb"\$(?:\{BASH_SOURCE(?:\[0\])?\}|BASH_SOURCE\b)")


def unpacked(store: Store, workspace: Workspace, digest: str) -> Path:
    folder = workspace.path / "snapshots" / digest
    if not folder.exists() and (snapshot := store.jobs.blob(digest)):
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as draft:
            Path(draft, "code").mkdir()
            sources.unpack(snapshot, Path(draft, "code"))
            for path in Path(draft, "code").rglob("*"):
                if path.is_file() and (
                    path.suffix == ".sh" or _SHELL_SCRIPT.match(_first_line(path))
                ):
                    _adapt(path)
            # Another job may have got there first.
            with contextlib.suppress(OSError):
                Path(draft, "code").rename(folder)
    return folder


def expire(store: Store, workspace: Workspace) -> None:
    for folder in (workspace.path / "snapshots").glob("[!.]*"):
        if not store.jobs.has_blob(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def redirect(order: Order, root: str, copy: Path) -> Order:
    """Python and bash find their way there through the shims. Other scripts are named outright."""

    def copied(word: str) -> str | None:
        path = Path(os.path.normpath(Path(os.path.realpath(order["cwd"]), word)))
        with contextlib.suppress(ValueError, OSError):
            if (found := copy / path.relative_to(root)).is_file():
                return str(found)
        return None

    words, script = [_keeping_shim(word) for word in order["command"]], ""
    if "/" in words[0] and (program := copied(words[0])):
        first = _first_line(Path(program))
        if shell := _SHELL_SCRIPT.match(first):
            words = [*map(os.fsdecode, filter(None, shell.groups())), *words]
        elif b"python" not in first:
            words[0] = program
    at = next((n for n, word in enumerate(words[1:], 1) if not word.startswith("-")), 0)
    if at and (found := copied(words[at])):
        if _OTHER_SHELL.fullmatch(words[0]) and "-c" not in words[:at]:
            # Sourced, so that `dirname $0` still leads to the submitter's folder.
            script, words[at:at] = found, ["-c", '. "$VRAMQ_SCRIPT"']
        elif _OTHER_SCRIPT.fullmatch(found):
            words[at] = found
    env = order["env"]
    ours = {
        "VRAMQ_ROOT": root,
        "VRAMQ_SNAPSHOT": str(copy),
        "VRAMQ_SCRIPT": script,
        "VRAMQ_BASH_ENV": "" if str(_SHIM) in env.get("BASH_ENV", "") else env.get("BASH_ENV", ""),
        "BASH_ENV": str(_SHIM / "bash_env.sh"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SHIM), env.get("PYTHONPATH")])),
    }
    return order | {"command": words, "env": env | ours}


def _adapt(script: Path) -> None:
    """It will be sourced under its usual name, which only $0 can have."""
    mode, text = script.stat().st_mode, _OWN_PATH.sub(b"${0}", script.read_bytes())
    script.unlink()
    script.write_bytes(os.fsencode(_keeping_shim(os.fsdecode(text))))
    script.chmod(mode)


def _keeping_shim(text: str) -> str:
    """Launch scripts often set PYTHONPATH afresh."""
    return re.sub(
        r"(?<![\w{])PYTHONPATH=", lambda match: f"{match[0]}{shlex.quote(str(_SHIM))}:", text
    )


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(200)
