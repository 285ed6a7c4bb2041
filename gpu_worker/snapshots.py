"""Unpacks a job's snapshot on this host, and makes the job take its code from there."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from broker import sources
from broker.store import Store
from gpu_worker.supervisor import Order
from gpu_worker.workspace import Workspace

_SHIM = Path(__file__).with_name("shim")
_SHELL = re.compile(r"(?:\S*/)?(?:ba|da|z)?sh")
_SHELL_SCRIPT = re.compile(rb"#! ?(?:/usr/bin/env +)?(\S*sh)\b")
# Other arguments may be data or outputs, which stay in the submitter's folder.
_READ_ONLY = re.compile(r"(.*=)?([^=]+\.(?:sh|yaml|yml|toml|gin|cfg|ini|jl|R|lua|pl|js))")


def unpacked(store: Store, workspace: Workspace, digest: str) -> Path:
    folder = workspace.path / "snapshots" / digest
    if not folder.exists() and (snapshot := store.jobs.blob(digest)):
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as draft:
            Path(draft, "code").mkdir()
            sources.unpack(snapshot, Path(draft, "code"))
            # Another job may have got there first.
            with contextlib.suppress(OSError):
                Path(draft, "code").rename(folder)
    return folder


def expire(store: Store, workspace: Workspace) -> None:
    for folder in (workspace.path / "snapshots").glob("[!.]*"):
        if not store.jobs.has_blob(folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def redirect(order: Order, root: str, copy: Path) -> Order:
    """Python finds its way there through the shim. Other scripts are named outright."""

    def copied(word: str) -> str | None:
        path = Path(os.path.realpath(order["cwd"]), word)
        inside = Path(os.path.normpath(path))
        with contextlib.suppress(ValueError, OSError):
            if (found := copy / inside.relative_to(root)).is_file():
                return str(found)
        return None

    def argument(word: str) -> str:
        match = _READ_ONLY.fullmatch(word)
        found = match and copied(match[2])
        return (match[1] or "") + found if match and found else word

    words = order["command"]
    if "/" in words[0] and (program := copied(words[0])):
        with open(program, "rb") as file:
            first = file.readline(200)
        if shell := _SHELL_SCRIPT.match(first):
            words = [os.fsdecode(shell[1]), *words]
        elif b"python" not in first:
            words = [program, *words[1:]]
    if len(words) > 1 and _SHELL.fullmatch(words[0]) and (script := copied(words[1])):
        # Sourced, so that `dirname $0` still leads to the submitter's folder.
        command = [words[0], "-c", '. "$VRAMQ_SCRIPT"', words[1], *map(argument, words[2:])]
    else:
        script, command = "", [words[0], *map(argument, words[1:])]
    path = os.pathsep.join(filter(None, [str(_SHIM), order["env"].get("PYTHONPATH")]))
    ours = {"VRAMQ_ROOT": root, "VRAMQ_SNAPSHOT": str(copy), "VRAMQ_SCRIPT": script or ""}
    return order | {"command": command, "env": order["env"] | ours | {"PYTHONPATH": path}}
