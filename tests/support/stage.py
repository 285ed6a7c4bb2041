"""A real store, spool and supervisor, with the worker in the test's own process."""

import contextlib
import threading
from pathlib import Path

from tests.support import builders
from tests.support.processes import until
from tests.support.site import Gated
from vramq.broker.host.home import Home
from vramq.gpu_worker import spool
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.main import Worker
from vramq.gpu_worker.worker.programs import Programs
from vramq.gpu_worker.worker.supervisor_pool import SupervisorPool
from vramq.gpu_worker.workspace import Workspace


def context_of(rig, workspace):
    programs, inventory = Programs(workspace.path), builders.inventory()
    supervisors, closing = SupervisorPool(programs), threading.Event()
    return WorkerContext(
        rig.store, rig.host_id(), inventory, workspace, programs, supervisors, closing, False
    )


class Crash(BaseException):
    """Like kill -9, it leaves nothing of the worker's but closed files."""


class Stage:
    def __init__(self, rig, folder):
        self.rig = rig
        self.workspace = Workspace(Home(folder / "home"), "a", "store")
        self.programs = Programs(self.workspace.path)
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
            Worker(url, self.rig.host_id(), builders.inventory(), self.workspace, queue)
        )
        return self._workers[-1]

    def wake(self, worker=None):
        def run_monitor():
            with contextlib.suppress(Crash):
                worker.run_monitor(self.token)

        worker = worker or self.worker()
        thread = threading.Thread(target=run_monitor, daemon=True)
        thread.start()
        return thread

    def run(self, command, **options):
        """Returns the job once it has ended."""
        self.place(command, **options)
        self.wake().join()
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
        until(lambda: not any(worker._monitors for worker in self._workers))
        for worker in self._workers:
            worker.close()
