"""A real store, spool and supervisor, with the worker in the test's own process."""

import contextlib
import threading
from pathlib import Path

from broker.home import Home
from gpu_worker import spool
from gpu_worker.worker import Worker
from gpu_worker.workspace import Workspace
from tests.support import builders
from tests.support.processes import until
from tests.support.site import Gated


class Crash(BaseException):
    """Like kill -9, it leaves nothing of the worker's but closed files."""


class Stage:
    def __init__(self, rig, folder):
        self.rig = rig
        self.workspace = Workspace(Home(folder / "home"), "a", "store")
        self.gated = Gated(folder / "gate")
        self._workers = []

    def place(self, command=None, **options):
        self.job_id = self.rig.submit(command=command or self.gated.command, **options)
        self.rig.place()
        self.token = self.rig.member(self.job_id).token
        self.file = Path(self.workspace.spool(self.token))

    def worker(self, queue="gpu0@a"):
        url = self.rig.store.connection.url
        self._workers.append(
            Worker(url, self.rig.seat(), builders.inventory(), self.workspace, queue)
        )
        return self._workers[-1]

    def knock(self, worker=None):
        def tend():
            with contextlib.suppress(Crash):
                worker.tend(self.token)

        worker = worker or self.worker()
        thread = threading.Thread(target=tend, daemon=True)
        thread.start()
        return thread

    def run(self, command, **options):
        """Returns the job once it has ended."""
        self.place(command, **options)
        self.knock().join()
        return self.job()

    def log(self):
        return Path(self.workspace.log(self.token)).read_text()

    def found(self):
        with spool.SpoolFile(self.file) as file:
            return file.found

    def job(self):
        return self.rig.job(self.job_id)

    def ends_once_with(self, exit_code):
        self.gated.exit(exit_code)
        until(lambda: self.job().ended and not self.file.exists())
        assert (self.job().exit_code, len(self.job().attempts)) == (exit_code, 1)
        assert len(self.gated.starts()) == 1

    def close(self):
        self.gated.exit()
        until(lambda: not any(worker._tenders for worker in self._workers))
        for worker in self._workers:
            worker.close()
