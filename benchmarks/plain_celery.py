"""The baseline: eight one-slot threads workers, a queue each, on a Redis with no persistence."""

import contextlib
import os
import subprocess
import sys

import redis
from celery import Celery

WORKERS = 8
_SOCKET = os.environ.get("PLAIN_CELERY_SOCKET", "")
app = Celery("plain", broker=f"redis+socket://{_SOCKET}")
app.conf.task_ignore_result = True
_ends = redis.Redis(unix_socket_path=_SOCKET)


@app.task(name="run")
def run(command):
    """One push tells of the end, which costs less than a result backend would."""
    _ends.rpush("ends", subprocess.run(command, stdout=subprocess.PIPE).stdout if command else "")


class Baseline:
    def __init__(self, server):
        self.server = server
        self.env = os.environ | {"PLAIN_CELERY_SOCKET": f"{server.folder}/socket"}
        self.celery = [sys.executable, "-m", "celery", "-A", __name__]
        self.app = Celery(broker=f"redis+socket://{server.folder}/socket")
        flags = ["--pool", "threads", "--concurrency", "1", "--without-gossip", "--without-mingle"]
        self.workers = [
            subprocess.Popen(
                [*self.celery, "worker", *flags, "-Q", f"q{n}", "-n", f"w{n}"],
                env=self.env,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for n in range(WORKERS)
        ]

    def send(self, command, number, queue=None):
        for n in range(number):
            self.app.send_task("run", [command], queue=queue or f"q{n % WORKERS}")

    def run(self, command, number):
        """Returns the output of each."""
        self.send(command, number)
        outputs = []
        while len(outputs) < number:
            outputs += self.server.client.blmpop(0, 1, "ends", direction="LEFT", count=number)[1]
        return outputs

    def pids(self):
        return [self.server.process.pid, *(worker.pid for worker in self.workers)]

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()


@contextlib.contextmanager
def running():
    # Not at the top, or the workers would load it too.
    from tests.support.redis_server import RedisServer

    with contextlib.closing(RedisServer()) as server, contextlib.closing(Baseline(server)) as plain:
        plain.run(["true"], WORKERS)
        yield plain
