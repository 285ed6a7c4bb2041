"""A backup: a zip file with a manifest, Redis's dump, and the settings files of its maker."""

import contextlib
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import IO, BinaryIO

from redis.connection import parse_url

from vramq.broker.config.settings import settings_files
from vramq.broker.errors import Error, InputError
from vramq.broker.host import disk
from vramq.broker.host.state_files import StateFile
from vramq.broker.model.hosts import Host
from vramq.broker.store import Store, backups, keys

_MANIFEST, _DUMP, _SETTINGS = "manifest.json", "dump.rdb", "settings.toml"
_LARGEST_TEXT = 1 << 20
# zipfile has no one error for a damaged file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Manifest(StateFile):
    format: int
    version: str
    made_at: int
    store_uuid: str
    is_shared: bool
    redis_version: str
    database: int
    jobs: int


def write(
    url: str, path: Path, with_its_rights: contextlib.AbstractContextManager[None]
) -> tuple[Manifest, list[Host]]:
    """Writes a file that only the caller can read. Returns the hosts, whose files it lacks.

    The URL may come from the daemons' account, so it is followed only `with_its_rights`.
    """
    _check_is_free(path)
    found = (each for each in settings_files() if each.is_file())
    settings = b"".join(b"# From %s\n%s\n" % (bytes(each), each.read_bytes()) for each in found)
    version = metadata.version("vramq")
    with (
        _replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        with_its_rights,
        contextlib.closing(Store(url)) as store,
    ):
        manifest = Manifest(
            format=keys.FORMAT,
            version=version,
            made_at=store.connection.now(),
            store_uuid=store.connection.uuid,
            is_shared=store.mode.is_shared(),
            redis_version=str(store.connection.command("INFO")["redis_version"]),
            database=dict(parse_url(url)).get("db", 0),  # type: ignore[no-untyped-call]
            jobs=sum(store.jobs.counts().values()),
        )
        archive.writestr(_MANIFEST, manifest.dumps())
        archive.writestr(_SETTINGS, settings)
        with archive.open(_DUMP, "w", force_zip64=True) as dump:
            for data in backups.dump(store.connection):
                # Redis may be on this disk.
                disk.require_room(file.fileno(), len(data))
                dump.write(data)
        return manifest, store.hosts.all()


def _check_is_free(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, like {path / 'vramq.backup'}.")
    if path.exists() and (not path.is_file() or path.stat().st_size):
        try:
            with disk.open_regular(str(path)) as file, zipfile.ZipFile(file) as archive:
                archive.getinfo(_DUMP)
        except (OSError, *_DAMAGE):
            raise InputError(f"{path} exists, and is no backup. Give another name.") from None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """An earlier backup of that name stays until the new one is whole."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
            try:
                yield draft
                draft.flush()
                os.fsync(draft.fileno())
                os.replace(draft.name, path)
            finally:
                Path(draft.name).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


class Backup:
    """An open backup, of which every byte has been checked."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        try:
            self._archive = zipfile.ZipFile(file)
            text = self._read(_MANIFEST)
            if json.loads(text)["format"] > keys.FORMAT:
                raise Error(f"{name} is from a newer vramq. Upgrade vramq on this host.")
            self.manifest = Manifest.loads(text.decode())
            self.settings = self._read(_SETTINGS).decode(errors="replace")
            with self.dump() as dump:
                while dump.read(1 << 20):
                    pass
        except (OSError, TypeError, *_DAMAGE):
            raise InputError(
                f"{name} is damaged, or is no backup of vramq. Nothing was changed. "
                "Copy it again, or take an earlier one."
            ) from None

    def dump(self) -> IO[bytes]:
        return self._archive.open(_DUMP)

    def _read(self, name: str) -> bytes:
        with self._archive.open(name) as file:
            return file.read(_LARGEST_TEXT)
