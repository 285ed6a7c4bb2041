"""Records what this release stores, from a real stack in each mode. Run it as root."""

import contextlib
import ctypes
import gzip
import hashlib
import io
import json
import os
import signal
import socket
import tarfile
from importlib import metadata
from pathlib import Path

import redis

from tests.formats import samples, workload
from tests.support.machine import HOME, Machine, Person
from tests.support.processes import kill, until
from tests.support.receivers import MailServer
from tests.support.site import BIN
from vramq.broker.store import Store, keys
from vramq.gpu_worker import spool
from vramq.gpu_worker.job.processes import pid_space
from vramq.stack.redis_server import find_program

CLONE_NEWUTS = 0x04000000
SYSTEM_PATH = "/usr/sbin:/usr/bin:/bin"
SETTINGS = 'keep_for = "3650d"\nnotify_hosts = ["@example.org"]\n'
READERS = {
    "string": lambda client, key: client.get(key),
    "hash": lambda client, key: client.hgetall(key),
    "set": lambda client, key: sorted(client.smembers(key)),
    "zset": lambda client, key: dict(client.zrange(key, 0, -1, withscores=True)),
    "list": lambda client, key: client.lrange(key, 0, -1),
    "stream": lambda client, key: client.xrange(key),
}
# These hold this machine's paths, or are made again. The store is recorded apart from its files.
LEFT_OUT = {"programs", "appendonlydir", "program", "__pycache__", ".git", "slurm", ".cache"}
# These change with the time, or with the place of the state folder.
UNSTEADY = {"eta_s", "progress_per_s", "observed", "log_path", "at_risk", "notification"}


class Recording:
    def __init__(self, machine, mail, is_shared):
        self.machine, self.is_shared = machine, is_shared
        self.home = HOME if is_shared else samples.PERSONAL_HOME
        plain = {"PATH": "/usr/bin:/bin", "GREETING": "hello"}
        self.ada = Person(machine, "ada", **plain)
        self.bob = Person(machine, "bob", **plain) if is_shared else self.ada
        self.people = {"ada": self.ada, "bob": self.bob}
        self.admin = machine.eve if is_shared else self.ada
        self.operator = machine.root if is_shared else machine.ada
        if is_shared:
            self.settings = "/etc/vramq.toml"
            machine.path(self.settings).write_text(f'admins = ["@keepers"]\n{SETTINGS}')
            machine.root.sh(samples.MAKE_DAEMON_ACCOUNT)
        else:
            self.settings = "/home/ada/.config/vramq/config.toml"
            machine.path("/etc/vramq.toml").unlink()
            self.ada.sh(f"mkdir -p .config/vramq; printf '{SETTINGS}' > {self.settings}")
        flags = ["--name", "lab", "--fake-gpus", "3x24G", "--capability", "zone=east"]
        mode = ["--shared"] if is_shared else []
        relay = {"VRAMQ_SMTP_URL": f"smtp://{mail.host}"}
        self.operator.run("up", *mode, *flags, "--no-flower", env=relay)
        home = machine.path(self.home)
        url = f"unix://:{(home / 'secrets/redis').read_text()}@{home}/redis/socket"
        self.store = Store(url)
        self.client = redis.Redis.from_url(url, decode_responses=True, protocol=2)

    def close(self):
        self.store.close()
        self.client.close()
        self.operator.run("down", "--kill")

    def fill(self):
        ada, bob, admin = self.ada, self.bob, self.admin
        workload.set_up(ada, admin)
        self.tokens = {
            name: person.run("token", "create", "--for", name).stdout.strip()
            for name, person in self.people.items()
        }
        workload.add_ended(ada, bob, admin)
        running = workload.add_running(ada)
        workload.add_waiting(ada, bob)
        self._teach_size()

        daemons = {each["role"]: each["pid"] for each in self.operator.json("status")["processes"]}
        processes = self.store.hosts.find("lab").processes
        workers = [pid for name, pid in processes.items() if name != "agent"]
        # If `up` were gone already, the next submission would start it again.
        for pid in (daemons["up"], *workers):
            os.kill(pid, signal.SIGSTOP)
        workload.add_starting(ada)
        kill(daemons["scheduler"], daemons["agent"], *workers)

        ada.run("cancel", running["stopping"])
        ada.sh("touch project/gate")
        until(lambda: "exit" in self._marks(running["exited unrecorded"]))
        for name in ("lost", "stopping"):
            marks = self._marks(running[name])
            kill(marks["supervisor"])
            kill(marks["pid"])
        workload.add_unscheduled(ada)
        kill(daemons["up"])

    def _teach_size(self):
        """Simulated cards measure nothing, so this notes a peak as `learn_peak` would."""
        [id] = [job["id"] for job in self.ada.json("ls", "--all") if job["name"] == "auto"]
        key = keys.PEAKS + hashlib.sha1(self.store.jobs.get(id).shape.kind.encode()).hexdigest()
        self.client.lpush(key, 5120)
        self.client.expire(key, 90 * 86400)
        self.client.sadd(keys.CHANGED_KINDS, key.removeprefix(keys.PEAKS))

    def _marks(self, id):
        [path] = self.machine.path(self.home).glob(f"hosts/*/*/spool/{id}-*")
        return spool.peek(path)

    def save(self, folder):
        parts = {"store.json": self._store(), "answers.json": self._answers()}
        packed = {
            name: neutral(json.dumps(part, indent=1).encode()) for name, part in parts.items()
        }
        for name, data in (packed | {"files.tar": self._files()}).items():
            check_is_neutral(name, data)
            folder.mkdir(exist_ok=True)
            (folder / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))

    def _answers(self):
        people, jobs = self.people, []
        for row in sorted(self.admin.json("ls", "--all"), key=lambda row: row["id"]):
            shown = people[row["owner"]].json("show", row["id"])
            jobs.append({field: shown[field] for field in shown if field not in UNSTEADY})
        logs = {
            job["id"]: people[job["owner"]].run("logs", job["id"]).stdout
            for job in jobs
            if job["finished_at"] and job["attempts"]
        }
        lists = {words: self.admin.json(*words.split()) for words in samples.LISTINGS}
        return {"tokens": self.tokens, "jobs": jobs, "logs": logs} | lists

    def _store(self):
        dump = {}
        for key in sorted(self.client.keys()):
            kind, left_ms = self.client.type(key), self.client.pttl(key)
            dump[key] = [kind, READERS[kind](self.client, key), *([left_ms] if left_ms > 0 else [])]
        return dump

    def _files(self):
        packed, root = io.BytesIO(), self.machine.path("/")
        tops = [self.machine.path(path) for path in (self.home, workload.PROJECT, self.settings)]
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for path in sorted(path for top in tops for path in [top, *top.rglob("*")]):
                name = path.relative_to(root)
                is_daemon_log = path.parent.name == "daemons" and ".log" in path.suffixes
                if is_daemon_log or path.is_socket() or LEFT_OUT.intersection(name.parts):
                    continue
                entry = archive.gettarinfo(path, str(name))
                data = neutral(path.read_bytes()) if entry.isfile() else b""
                entry.size, entry.uname, entry.gname = len(data), "", ""
                archive.addfile(entry, io.BytesIO(data))
        return packed.getvalue()


def identifiers():
    """Returns what identifies this machine and this boot, each with its replacement."""
    boot_tag = hashlib.sha256(pid_space().encode()).hexdigest()[:8]
    boot_id, pid_namespace = pid_space().split()
    machine_id = Path("/etc/machine-id")
    found = {
        str(BIN / "python3"): "python3",
        os.environ["PATH"]: SYSTEM_PATH,
        f"-{boot_tag}": "-00000000",
        boot_id: "00000000-0000-0000-0000-000000000000",
        pid_namespace: "pid:[1]",
        os.readlink("/proc/self/ns/uts"): "uts:[1]",
        machine_id.read_text().strip() if machine_id.exists() else "": "0" * 32,
    }
    return {old.encode(): new.encode() for old, new in found.items() if old}


def neutral(data):
    for old, new in identifiers().items():
        data = data.replace(old, new)
    return data


def check_is_neutral(name, data):
    for path in (BIN.parent, Path(__file__).parents[2], f"{Path.home()}/"):
        at = data.find(os.fsencode(path))
        assert at < 0, f"{name} names {path}: {data[max(0, at - 200) : at + 200]}"


def main():
    if ctypes.CDLL(None).unshare(CLONE_NEWUTS):
        raise SystemExit("Recording needs namespaces. Run it as root.")
    socket.sethostname(samples.HOSTNAME)
    os.environ["PATH"] = f"{BIN}:{Path(find_program(print)).parent}:{SYSTEM_PATH}"
    for suffix in ("", "-shared"):
        with (
            contextlib.closing(MailServer()) as mail,
            contextlib.closing(Machine()) as machine,
            contextlib.closing(Recording(machine, mail, is_shared=bool(suffix))) as recording,
        ):
            recording.fill()
            recording.save(samples.FOLDER / f"{metadata.version('vramq')}{suffix}")


if __name__ == "__main__":
    main()
