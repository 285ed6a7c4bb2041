"""A second baseline: HyperQueue, with one worker of eight slots and no journal.

Its server listens on every address, and has no setting for that. So the server, the worker and the
client run in a child process, in a network namespace that has only loopback.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SLOTS = 8
_POLL_S = 0.01
_ISOLATED = ["unshare", "--map-root-user", "--net"]
_ISOLATED += ["sh", "-ec", 'ip link set lo up; exec "$@"', "-"]


class Peer:
    def __init__(self, folder):
        self.process = subprocess.Popen(
            [*_ISOLATED, sys.executable, __file__, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, command, number):
        """Returns the path of each one's standard output."""
        print(json.dumps([command, number]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError("HyperQueue or one of its tasks failed. Its error is above.")
        return [*map(Path, json.loads(reply))]

    def close(self):
        self.process.kill()
        self.process.communicate()


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Peer(folder)) as peer:
        peer.run(["true"], SLOTS)
        yield peer


def _wait(client, submitted):
    """HyperQueue's own wait looks once a second, which would round each time up to a second."""

    def give_up_unless_ended(jobs):
        if not jobs[submitted.id]["completed"]:
            raise BlockingIOError

    while True:
        try:
            failed = client.connection.wait_for_jobs([submitted.id], give_up_unless_ended)
        except BlockingIOError:
            time.sleep(_POLL_S)
        else:
            assert not failed, client.get_failed_tasks(submitted)
            return


def _serve(folder):
    # Only the child needs the `bench` extra.
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    # HyperQueue prints a banner, which must not mix with the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with LocalCluster(folder, WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()
        for turn, line in enumerate(sys.stdin):
            command, number = json.loads(line)
            logs = [f"{folder}/{turn}-{n}.log" for n in range(number)]
            job = Job(default_workdir=folder)
            for log in logs:
                # In one file, the two streams would overwrite each other. vramq makes only one.
                job.program(command, stdout=log, stderr=None)
            _wait(client, client.submit(job))
            print(json.dumps(logs), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
