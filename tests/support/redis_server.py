"""A real Redis on a Unix socket, as a user would supply it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import until


class RedisServer:
    def __init__(self, *options, program="redis-server", variables=()):
        # Not under pytest's folder, whose path may be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="vramq-test-"))
        self.url = f"unix://{self.folder}/socket"
        self.command = [program, "--port", "0", "--unixsocket", f"{self.folder}/socket"]
        self.command += ["--dir", str(self.folder), "--save", "", *map(str, options)]
        self.client = redis.Redis.from_url(
            self.url, decode_responses=True, protocol=2, retry=Retry(NoBackoff(), 1)
        )
        self._variables = os.environ | dict(variables)
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.DEVNULL, env=self._variables
        )
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.client.close()
        self.kill()
        shutil.rmtree(self.folder)

    def _answers(self):
        assert self.process.poll() is None, f"{self.command} failed"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
