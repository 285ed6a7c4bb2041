"""Puts a recorded sample back, without opening its store through vramq."""

import contextlib
import gzip
import json
import os
import shutil
import socket
import sysconfig
import tarfile
from pathlib import Path

import vramq
from tests.support.redis_server import RedisServer

FOLDER = Path(__file__).parent
HOSTNAME = "recorded-host"
PERSONAL_HOME = f"/home/ada/.local/state/vramq/{HOSTNAME}"
MAKE_DAEMON_ACCOUNT = (
    "groupadd --gid 58000 vramq; "
    "useradd --no-log-init --uid 58000 --gid vramq --home-dir /var/lib/vramq vramq"
)
# A call is recorded with these folders as its import path, in place of the recorder's own.
IMPORT_PATH = {
    "/python/stdlib": sysconfig.get_path("stdlib"),
    "/python/extensions": sysconfig.get_config_var("DESTSHARED"),
    "/python/packages": sysconfig.get_path("purelib"),
    "/python/vramq": Path(vramq.__file__).parents[1],
}
LISTINGS = ("token ls", "reservations", "audit")
WRITERS = {
    "string": lambda client, key, value: client.set(key, value),
    "hash": lambda client, key, value: client.hset(key, mapping=value),
    "set": lambda client, key, value: client.sadd(key, *value),
    "zset": lambda client, key, value: client.zadd(key, value),
    "list": lambda client, key, value: client.rpush(key, *value),
    "stream": lambda client, key, value: [client.xadd(key, fields, id) for id, fields in value],
}


def write_keys(client, dump):
    for key, (kind, value, *left_ms) in dump.items():
        WRITERS[kind](client, key, value)
        if left_ms:
            client.pexpire(key, *left_ms)


class Sample:
    def __init__(self, name, moves=()):
        """`moves` maps recorded folders to those that take their places."""
        self._folder = FOLDER / name
        self._changes = {old: str(new) for old, new in (IMPORT_PATH | dict(moves)).items()}
        self._changes[HOSTNAME] = socket.gethostname()
        self.answers = json.loads(self._adapted(self._read("answers.json.gz")))

    def restore(self, root=Path("/"), *, keep_owners=False):
        """Writes the files under `root`, and the store into the files of the private Redis."""
        with tarfile.open(self._folder / "files.tar.gz") as archive:
            for entry in archive:
                path = root / self._adapted(f"/{entry.name}").lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                if entry.isdir():
                    path.mkdir(exist_ok=True)
                elif entry.issym():
                    path.symlink_to(self._adapted(entry.linkname))
                    continue
                else:
                    text = os.fsdecode(archive.extractfile(entry).read())
                    path.write_bytes(os.fsencode(self._adapted(text)))
                if keep_owners:
                    os.chown(path, entry.uid, entry.gid)
                path.chmod(entry.mode)
                if path.name == "redis.conf":
                    self._write_store(path.parent)

    def _write_store(self, folder):
        # A blob is named by the digest of its text, so it stays as it is.
        dump = {
            key: entry if ":blob:" in key else json.loads(self._adapted(json.dumps(entry)))
            for key, entry in json.loads(self._read("store.json.gz")).items()
        }
        options = ["--appendonly", "yes", "--appendfsync", "no"]
        with contextlib.closing(RedisServer(*options)) as server:
            write_keys(server.client, dump)
            server.process.terminate()
            server.process.wait()
            copy = shutil.copytree(server.folder / "appendonlydir", folder / "appendonlydir")
        for path in [copy, *copy.iterdir()]:
            os.chown(path, folder.stat().st_uid, folder.stat().st_gid)

    def _read(self, name):
        return gzip.decompress((self._folder / name).read_bytes()).decode()

    def _adapted(self, text):
        for old, new in self._changes.items():
            text = text.replace(old, new)
        return text
