"""Checks that only root can change the code that shared mode runs, and that all can read it."""

import os
import site
import stat
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from vramq.broker.config.settings import MACHINE_FILE, read_file
from vramq.broker.host import accounts
from vramq.stack import redis_server

_SECRET_SETTINGS = {"url", "flower_password", "api_token"}
_FIX = (
    "Install vramq as root, outside any home folder: sudo python3 -m venv /opt/vramq, and then "
    "sudo /opt/vramq/bin/pip install with the path of vramq's source."
)


def problem() -> str | None:
    """Returns what is wrong with this installation, with the fix, or None."""
    paths = sysconfig.get_paths()
    folders = [
        Path(__file__).parents[1],
        *(Path(paths[n]) for n in ("purelib", "platlib", "stdlib")),
    ]
    folders += filter(Path.exists, [*map(Path, site.getsitepackages()), redis_server.BUNDLED])
    files = [Path(sys.executable), Path(sys.prefix, "pyvenv.cfg"), Path(sys.argv[0]).absolute()]
    seen: set[Path] = set()
    for start in [*filter(Path.exists, files), *folders]:
        if found := next(_problems(start, seen), None):
            return f"{found}, so shared mode cannot use this installation. {_FIX}"
    for server in redis_server.programs_on_path():
        if found := changeable(Path(server)):
            return f"{found}. Take {server} off root's PATH, or install Redis as root."
    return _settings_problem()


def _settings_problem() -> str | None:
    if not MACHINE_FILE.exists():
        return None
    if found := changeable(MACHINE_FILE):
        return f"{found}, and it names the admins. Let only root change it."
    if not MACHINE_FILE.stat().st_mode & stat.S_IROTH:
        return f"Every user's commands read {MACHINE_FILE}. Run chmod 644 on it."
    settings = read_file(MACHINE_FILE)
    with_login = {"smtp_url"} if "@" in str(settings.get("smtp_url")) else set()
    if secrets := sorted(settings.keys() & _SECRET_SETTINGS | with_login):
        return (
            f"Every user can read `{secrets[0]}` in {MACHINE_FILE}. "
            "Move it to root's ~/.config/vramq/config.toml."
        )
    return None


def trusted_path(search_path: str) -> str:
    """Returns a search path without the folders in which an ordinary user could put a file."""
    folders = (Path(entry) for entry in search_path.split(os.pathsep) if os.path.isabs(entry))
    return os.pathsep.join(str(f) for f in folders if f.is_dir() and not changeable(f))


def changeable(path: Path) -> str | None:
    """Says who besides root could change or replace what is at the path, if anyone could."""
    return _changeable(path, path.stat()) or replaceable(path)


def replaceable(path: Path) -> str | None:
    """Says who besides root could put something else at the path, if anyone could."""
    for folder in (*path.parents, *path.resolve().parents):
        if found := _changeable(folder, folder.stat(), may_be_sticky=True):
            return found
    return None


def closed(path: Path) -> str | None:
    """Names a folder that keeps ordinary users from reaching the path, if one does."""
    for folder in (*path.parents, *path.resolve().parents):
        if not folder.stat().st_mode & stat.S_IXOTH:
            return f"Ordinary users cannot enter {folder}"
    return None


def _problems(start: Path, seen: set[Path]) -> Iterator[str]:
    if start.resolve() in seen:
        return
    seen.add(start.resolve())
    if found := changeable(start) or closed(start):
        yield found
    for folder, folders, files in os.walk(start):
        for path in (Path(folder, name) for name in folders + files):
            about = path.lstat()
            if stat.S_ISLNK(about.st_mode):
                yield from _problems(path, seen) if path.exists() else ()
            elif found := _changeable(path, about):
                yield found
            elif path.suffix in (".py", ".so", ".lua") and not about.st_mode & stat.S_IROTH:
                yield f"Ordinary users cannot read {path}"


def _changeable(path: Path, about: os.stat_result, *, may_be_sticky: bool = False) -> str | None:
    if about.st_uid != 0:
        owner = accounts.find(about.st_uid)
        return f"{path} belongs to {owner.pw_name if owner else f'uid {about.st_uid}'}, not to root"
    by_group = about.st_mode & stat.S_IWGRP and about.st_gid != 0
    # In a folder like /tmp, anyone may add an entry, but nobody may replace one of root's.
    is_sticky = may_be_sticky and about.st_mode & stat.S_ISVTX
    if (by_group or about.st_mode & stat.S_IWOTH) and not is_sticky:
        return f"Ordinary users can change {path}"
    return None
