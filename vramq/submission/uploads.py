"""Packs and sends the folders of jobs that have --upload."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from vramq.broker.errors import InputError
from vramq.broker.host import sources
from vramq.broker.host.images import is_pulled
from vramq.broker.text import quoted
from vramq.service import Service
from vramq.service.models import JobRequest
from vramq.submission import payloads

OnProgress = Callable[[str, int, int], object]
"""Takes the name of a step, the bytes that are done, and those in all."""

_MOST_FILES = 200_000
_Rules = list[tuple[Path, GitIgnoreSpec]]


def send(service: Service, job: JobRequest, on_progress: OnProgress) -> str:
    """Returns the Payload of the job's folder."""
    # A job that would be refused is refused before its files have travelled.
    start = service.preview([job]).explanation.start
    likely_host = start.placement.members[0].host if start else job.options.host or ""
    root = Path(job.spec.cwd)
    names, links = _contents(root)
    _check_image_is_sent(job.options.image, [*names, *links])
    size, packed = sources.check_size("upload", root, names, sources.LARGEST_UPLOAD_MB), 0

    def advance(more: int) -> None:
        nonlocal packed
        packed += more
        on_progress("Packing", packed, size)

    with tempfile.TemporaryFile() as file:
        sources.pack(root, names, file, links, advance)
        file.flush()
        read, total = functools.partial(os.pread, file.fileno()), file.tell()
        return payloads.send(
            service, read, total, likely_host, lambda done: on_progress("Sending", done, total)
        )


def _check_image_is_sent(image: str | None, names: list[str]) -> None:
    if not image or is_pulled(image) or image[0] in "/~":
        return
    if not any(Path(name).is_relative_to(image) for name in names):
        raise InputError(
            f"The image {quoted(image)} is not in the upload. "
            "Take it out of .gitignore, or give its full path on the hosts."
        )


def _contents(root: Path) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the files to send, and the target of each link."""
    if not root.is_dir():
        raise InputError(
            f"{quoted(root)} is not a folder here. --upload sends one of this machine."
        )
    is_rebuilt = functools.cache(lambda folder: sources.is_rebuilt(root / folder))
    names, links = [], {}
    for number, path in enumerate(sources.listed_by_git(root) or _walk(root, [])):
        if number == _MOST_FILES:
            raise InputError(f"The folder has over {_MOST_FILES:,} files. Put data in .gitignore.")
        name = path.relative_to(root)
        if any(map(is_rebuilt, name.parents[:-1])):
            continue
        if not str(name).isprintable():
            raise InputError(f"{quoted(name)} has an unusual name. Rename it, or ignore it in git.")
        if not path.is_symlink():
            names.append(str(name))
        elif sources.stays_inside(root, path):
            links[str(name)] = os.path.relpath(os.path.realpath(path), path.parent.resolve())
        else:
            raise InputError(
                f"{quoted(name)} is a link that leads outside the folder. "
                "Put it in .gitignore with no slash at its end, or copy in what it leads to."
            )
    return sorted(set(names)), dict(sorted(links.items()))


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    """Yields what git would list, for a folder that is no repository or a machine without git."""
    if (file := folder / ".gitignore").is_file():
        lines = file.read_text("utf-8-sig", errors="surrogateescape").splitlines()
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if _is_ignored(path, is_folder, rules):
            continue
        if is_folder and not sources.is_rebuilt(path):
            yield from _walk(path, rules)
        elif path.is_file() or path.is_symlink():
            yield path


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    # The nearest file that has a matching line decides.
    for folder, spec in reversed(rules):
        found = spec.check_file(f"{path.relative_to(folder)}{'/' if is_folder else ''}")
        if found.include is not None:
            return found.include
    return False
