"""Unpacks a job's snapshot on this host, and makes the job take its code from there."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from vramq.broker import disk, sources
from vramq.gpu_worker.job.supervisor import Launch

_SHELL_SCRIPT = re.compile(rb"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|z)?sh)\b *(-\w+)?")
_OTHER_SHELL = re.compile(r"(?:\S*/)?(?:da|z)?sh")
_OTHER_SCRIPT = re.compile(r".+\.(?:jl|R|lua|pl|js)")
_OWN_PATH = re.compile(rb"\$(?:\{BASH_SOURCE(?:\[0\])?\}|BASH_SOURCE\b)")
_MOST_CHECKED = 16

_Stamps = dict[str, tuple[int, int] | None]
# This holds each file's size and change time, for the copies that were checked against the store.
_checked: dict[Path, _Stamps] = {}


def unpack(folder: Path, fetch: Callable[[], str | None], shim: str) -> None:
    """Writes each file of the snapshot that is missing from the folder, or damaged."""
    known = _checked.get(folder)
    if known and known == _stamps(folder, known):
        return
    snapshot = fetch()
    if snapshot is None:
        raise LookupError("the store no longer has its snapshot")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = []
    for name, mode, content in sources.files_in(snapshot):
        is_shell_script = name.endswith(".sh") or _SHELL_SCRIPT.match(content)
        disk.write_if_different(
            folder / name, mode, _adapted(content, shim) if is_shell_script else content
        )
        names.append(name)
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    _checked[folder] = _stamps(folder, names)


def _stamps(folder: Path, names: Iterable[str]) -> _Stamps:
    stamps: _Stamps = dict.fromkeys(names)
    for name in stamps:
        with contextlib.suppress(OSError):
            found = os.stat(f"{folder}/{name}")
            stamps[name] = found.st_size, found.st_ctime_ns
    return stamps


def redirect(launch: Launch, root: str, copy: Path, shim: str) -> Launch:
    """Returns a launch that takes its code from the snapshot.

    The shims redirect Python and bash. Other scripts are replaced by their copies in the command.
    """

    def copied(word: str) -> str | None:
        path = Path(os.path.normpath(Path(os.path.realpath(launch["cwd"]), word)))
        with contextlib.suppress(ValueError, OSError):
            found = copy / path.relative_to(root)
            if found.is_file():
                return str(found)
        return None

    words = [_keeping_shim(word, shim) for word in launch["command"]]
    script = ""
    program = copied(words[0]) if "/" in words[0] else None
    if program:
        first = _first_line(Path(program))
        if shell := _SHELL_SCRIPT.match(first):
            words = [*map(os.fsdecode, filter(None, shell.groups())), *words]
        elif b"python" not in first:
            words[0] = program
    at = next((n for n, word in enumerate(words[1:], 1) if not word.startswith("-")), 0)
    found = copied(words[at]) if at else None
    if found:
        if _OTHER_SHELL.fullmatch(words[0]) and "-c" not in words[:at]:
            # The script is sourced, so that `dirname $0` still leads to the submitter's folder.
            script = found
            words[at:at] = ["-c", '. "$VRAMQ_SCRIPT"']
        elif _OTHER_SCRIPT.fullmatch(found):
            words[at] = found
    env = launch["env"]
    own_bash_env = env.get("BASH_ENV", "")
    ours = {
        "VRAMQ_ROOT": root,
        "VRAMQ_SNAPSHOT": str(copy),
        "VRAMQ_SCRIPT": script,
        "VRAMQ_BASH_ENV": "" if own_bash_env.endswith("/shim/bash_env.sh") else own_bash_env,
        "BASH_ENV": f"{shim}/bash_env.sh",
        "PYTHONPATH": os.pathsep.join(filter(None, [shim, env.get("PYTHONPATH")])),
    }
    return launch | {"command": words, "env": env | ours}


def _adapted(script: bytes, shim: str) -> bytes:
    """Adapts a script to being sourced from the snapshot, where only $0 has its usual path."""
    return os.fsencode(_keeping_shim(os.fsdecode(_OWN_PATH.sub(b"${0}", script)), shim))


def _keeping_shim(text: str, shim: str) -> str:
    """Adds the shim to each assignment to PYTHONPATH, which launch scripts often overwrite."""
    return re.sub(r"(?<![\w{])PYTHONPATH=", lambda match: f"{match[0]}{shlex.quote(shim)}:", text)


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(200)
