"""A machine for shared mode: a mount namespace with its own /etc, /home, /run and /var.

Its accounts, settings and queue exist only in there, and vanish with it.
"""

import contextlib
import http.client
import json
import os
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespaces import Namespace
from tests.support.processes import free_port, until
from tests.support.site import BIN, JOBS, ROOT
from vramq.broker.host import accounts
from vramq.broker.store import Store
from vramq.stack import install_check

HOME = "/var/lib/vramq"
# These uids are far from any that the real machine is likely to use.
UIDS = {"ada": 58001, "bob": 58002, "cy": 58003, "eve": 58004}


class Machine:
    """ada and bob are users, who share the group `lab`. cy is a user, and eve an admin."""

    def __init__(self, settings=""):
        if os.geteuid() != 0:
            pytest.skip("shared mode needs root")
        needed = [Path(sys.base_prefix), Path(sys.prefix), ROOT, _redis_prefix()]
        if problem := next(filter(None, map(install_check.changeable, needed)), None):
            pytest.skip(f"shared mode needs an installation that is root's alone: {problem}")
        self._namespace = Namespace("--mount", setup="; ".join(_setup(needed)))
        self._processes = []
        self.root = Person(self, "root")
        self.root.sh("groupadd --gid 58100 lab; groupadd --gid 58101 keepers")
        for name, groups in {"ada": "lab", "bob": "lab", "cy": "", "eve": "keepers"}.items():
            flags = f"--no-log-init --create-home --uid {UIDS[name]} --groups '{groups}'"
            self.root.sh(f"useradd {flags} {name}; chmod 700 /home/{name}")
            setattr(self, name, Person(self, name))
        self.path("/etc/vramq.toml").write_text(
            f'admins = ["@keepers"]\nheartbeat_s = 0.5\nflower_port = 0\n{settings}'
        )
        self.port = free_port()

    def up(self, *options, flower=False):
        listen = ["--api-listen", f"127.0.0.1:{self.port}"]
        flags = ["--name", "lab", "--fake-gpus", "2x24G", *([] if flower else ["--no-flower"])]
        self.root.run("up", "--shared", *listen, *flags, *options)
        return self

    @contextlib.contextmanager
    def paused(self):
        """No job starts until the block ends."""
        assert (
            self.root.request("POST", "/v1/operations/drain", '{"where": "lab", "reason": null}')[0]
            == 200
        )
        yield
        assert self.root.request("POST", "/v1/operations/resume", '{"where": "lab"}')[0] == 200

    def path(self, inside):
        """The path by which this process reaches a file of the machine."""
        return Path(f"/proc/{self._namespace.holder.pid}/root{inside}")

    def store(self):
        password = self.path(f"{HOME}/secrets/redis").read_text()
        return contextlib.closing(Store(f"unix://:{password}@{self.path(HOME)}/redis/socket"))

    def pids(self):
        return {p["role"]: p["pid"] for p in self.root.json("status")["processes"]}

    def start(self, command, **options):
        self._processes.append(subprocess.Popen([*self._namespace.prefix, *command], **options))
        return self._processes[-1]

    def close(self):
        try:
            for process in self._processes:
                process.kill()
                process.wait()
            for marker in self.path("/var/lib").glob("*/shared"):
                self.root.run(
                    "down", "--kill", env={"VRAMQ_HOME": f"/var/lib/{marker.parent.name}"}
                )
        finally:
            self._namespace.close()


class Person:
    def __init__(self, machine, name, **variables):
        self.machine, self.name = machine, name
        self.uid = UIDS.get(name, {"root": 0, "nobody": 65534}.get(name))
        self.home = f"/home/{name}" if name in UIDS else "/run"
        self.variables = {"PATH": os.environ["PATH"], "HOME": self.home, "USER": name} | variables
        self.prefix = []

    def over_tls(self):
        """The same person on a laptop, where only the token says who they are."""
        token = self.run("token", "create").stdout.strip()
        laptop = Person(
            self.machine,
            "nobody",
            VRAMQ_URL=f"https://localhost:{self.machine.port}",
            VRAMQ_API_TOKEN=token,
            VRAMQ_API_CA=f"{HOME}/api.crt",
        )
        laptop.token = token
        return laptop

    def spawn(self, *command, env=None, cwd=None, **options):
        group = "65534" if self.name == "nobody" else self.name
        become = ["setpriv", f"--reuid={self.name}", f"--regid={group}", "--init-groups"]
        return self.machine.start(
            [*self.prefix, *become, "env", "-C", cwd or self.home, *map(str, command)],
            env=self.variables | (env or {}),
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True} | options,
        )

    def execute(self, *command, status=0, **options):
        process = self.spawn(*command, stderr=subprocess.PIPE, errors="replace", **options)
        done = subprocess.CompletedProcess(command, None, *process.communicate(timeout=150))
        done.returncode = process.returncode
        assert done.returncode in (status if isinstance(status, tuple) else [status]), done
        return done

    def run(self, *words, **options):
        """Runs `vramq WORDS`. It must exit with `status`, or with one of a tuple."""
        done = self.execute(BIN / "vramq", *words, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def sh(self, script, **options):
        return self.execute("sh", "-ec", script, **options).stdout

    def python(self, code, **options):
        start = f"import sys, vramq; sys.path.append({str(JOBS)!r}); client = vramq.Client()\n"
        return self.execute(sys.executable, "-B", "-c", start + code, **options).stdout

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def submit(self, script, *flags, **options):
        words = ["submit", "--parsable", "--vram", "1G", *flags, "sh", "-ec", script]
        return int(self.run(*words, **options).stdout.split()[0])

    def output(self, script, *flags, **options):
        """Runs the script as a job, and returns what it printed."""
        return self.run(
            "submit", "--follow", "--vram", "1G", *flags, "sh", "-ec", script, **options
        ).stdout

    def file(self, name):
        return self.machine.path(f"{self.home}/{name}")

    def await_file(self, name):
        return until(lambda: self.file(name).exists() and self.file(name).read_text())

    def connect(self):
        """A connection to the API: over TLS for a laptop, and else on the Unix socket."""
        if "VRAMQ_API_CA" in self.variables:
            context = ssl.create_default_context(cafile=self.machine.path(f"{HOME}/api.crt"))
            return http.client.HTTPSConnection("localhost", self.machine.port, context=context)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        folder = os.open(self.machine.path(HOME), os.O_PATH)
        with accounts.acting_as(self.uid, self.uid):
            connection.sock.connect(f"/proc/self/fd/{folder}/api.sock")
        os.close(folder)
        return connection

    def request(self, method, path, body=None, **headers):
        """Returns the status and the text of the answer. Of `watch`, only one line is read."""
        if token := self.variables.get("VRAMQ_API_TOKEN"):
            headers["Authorization"] = f"Bearer {token}"
        with contextlib.closing(self.connect()) as connection:
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                connection.request(method, path, body, headers)
            answer = connection.getresponse()
            text = answer.readline() if path.endswith("/watch") else answer.read()
            return answer.status, text.decode(errors="replace")


def _redis_prefix():
    return Path(shutil.which("redis-server")).resolve().parents[1]


def _setup(needed):
    """Yields the commands that make the namespace's private folders."""
    # Python may lie in root's home, so each closed folder gives way to one with what we need.
    shown = {}
    for path in needed:
        path = path.resolve()
        hidden = [f for f in path.parents if not f.stat().st_mode & 1 or f == Path("/home")]
        if hidden:
            shown.setdefault(hidden[-1], []).append(path)
    shown.setdefault(Path("/home"), [])
    yield "mount -t tmpfs -o mode=755 none /run; mount -t tmpfs -o mode=755 none /var/lib"
    yield "mount -t tmpfs none /var/tmp"
    yield "cp -a /etc /run/etc; mount --bind /run/etc /etc; rm -f /etc/vramq.*"
    for number, (folder, paths) in enumerate(shown.items()):
        stand_in = Path(f"/run/shown{number}")
        yield f"mkdir {stand_in}"
        for path in sorted(paths):
            source, target = map(shlex.quote, map(str, (path, stand_in / path.relative_to(folder))))
            yield f"mkdir -p {target}; mount --bind {source} {target}"
        yield f"mount --rbind {stand_in} {shlex.quote(str(folder))}"
