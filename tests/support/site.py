"""One host as its user meets it: a state folder, the real commands, and a client."""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import psutil

import vramq
from tests.support.processes import until
from vramq.broker.host.home import Home
from vramq.broker.store import Store

ROOT = Path(__file__).parents[2]
JOBS = ROOT / "tests" / "jobs"
BIN = Path(sys.executable).parent


def copy_without_sockets(folder, target):
    def sockets(parent, names):
        return [name for name in names if Path(parent, name).is_socket()]

    shutil.copytree(folder, target, ignore=sockets)


class Gated:
    """A job that notes each start, and then runs until it is told how to exit."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.command = ["sh", str(JOBS / "gated.sh"), str(folder)]

    def starts(self):
        """The pid of each."""
        path = self.folder / "starts"
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    def started(self, times=1):
        until(lambda: len(self.starts()) >= times)
        return self.starts()[times - 1]

    def exit(self, code=0):
        (self.folder / "draft").write_text(str(code))
        (self.folder / "draft").rename(self.folder / "exit")


class Site:
    forks = None
    """If set, it runs each command that needs no fresh process."""

    def __init__(self, folder, prefix=(), bin=BIN, **variables):
        """`prefix` goes before every command, to run it in a namespace or under a limit."""
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.prefix, self._bin = list(prefix), bin
        self.variables = {
            "VRAMQ_HOME": str(folder / "home"),
            "VRAMQ_NAME": "lab",
            "VRAMQ_HEARTBEAT_S": "0.5",
            "VRAMQ_FLOWER_PORT": "0",
        } | {name: str(value) for name, value in variables.items()}
        self.home = Home(Path(self.variables["VRAMQ_HOME"]))
        self._gated = []
        self._foreground = []
        self._client = self._store = None
        self._lock = threading.Lock()

    def run(self, *words, status=0, env=None, cwd=None, text=True):
        """Runs `vramq WORDS`, or `submit`. A status of None accepts any."""
        command, env = self._command(words), os.environ | self.variables | (env or {})
        options = {"env": env, "cwd": cwd or self.folder, "text": text, "timeout": 150}
        if self.forks and not self.prefix and self._bin == BIN and self.forks.can_run(env):
            done = self.forks.run(command, **options)
        else:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in str(done.stderr)
        return done

    def spawn(self, *words, env=None, **options):
        """A command that runs until the test ends. Unless piped, its output goes to a file."""
        log = self.folder / f"{words[0]}-{len(self._foreground)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._command(words),
                env=os.environ | self.variables | (env or {}),
                cwd=self.folder,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
            )
        process.log = log
        self._foreground.append(process)
        return process

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def up(self, *options, cards="2x24G", flower=False):
        cards = ["--fake-gpus", cards] if cards else []
        self.run("up", *cards, *([] if flower else ["--no-flower"]), *options)
        return self

    @property
    def client(self):
        # Patching empties the environment for a moment, which no other thread may see.
        with self._lock:
            if self._client is None:
                with mock.patch.dict(os.environ, self.variables):
                    self._client = vramq.Client()
        return self._client

    @property
    def store(self):
        self._store = self._store or Store(self.variables.get("VRAMQ_URL") or self.home.redis_url)
        return self._store

    def submit(self, *command, **options):
        return self.client.submit(command, **{"vram": "1G", "cwd": self.folder} | options)

    def python(self, code, *arguments, **options):
        return self.submit(sys.executable, "-c", code, *arguments, **options)

    def gated(self, **options):
        gated = Gated(self.folder / f"gate-{len(self._gated)}")
        self._gated.append(gated)
        gated.job = self.submit(*gated.command, **options)
        return gated

    def barrier(self):
        """Returns once the scheduler has planned on all that came before."""
        assert self.submit("true", gpus=0, vram=None, cpus=0.01, priority=1).result(60) is None

    def worker_pid(self, queue):
        return self.store.hosts.find(queue.partition("@")[2]).processes[queue]

    def supervisor_of(self, pid):
        return psutil.Process(pid).ppid()

    def flower(self, path, method="GET", login=True):
        url = urlsplit(json.loads(self.home.daemon_file("flower", "json").read_text())["url"])
        request = urllib.request.Request(f"http://{url.hostname}:{url.port}{path}", method=method)
        if login:
            secret = base64.b64encode(f"{url.username}:{unquote(url.password)}".encode()).decode()
            request.add_header("Authorization", f"Basic {secret}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            body = reply.read().decode()
            return json.loads(body) if "json" in reply.headers["Content-Type"] else body

    def open_gates(self):
        for gated in self._gated:
            gated.exit()

    def forget_count(self):
        for path in self.home.outside("").parent.glob(self.home.outside("*").name):
            path.unlink(missing_ok=True)

    def close(self):
        self.open_gates()
        for process in self._foreground:
            process.terminate()
        for process in self._foreground:
            process.wait(30)
        if (self.home.path / "daemons" / "layout.json").exists():
            self.run("down", "--kill")
        self.forget_count()
        for connection in filter(None, [self._client, self._store]):
            connection.close()

    def _command(self, words):
        program, *rest = words if words[0] == "submit" else ("vramq", *words)
        return [
            *self.prefix,
            self._bin / program,
            *(w if isinstance(w, bytes) else str(w) for w in rest),
        ]
