"""Signals a job so that it can save its work: its --signal ahead of a stop, and then SIGTERM."""

import math
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping

from vramq.gpu_worker.job import processes
from vramq.gpu_worker.job.processes import Process

Tree = Mapping[int, Process]
"""The live processes of one job, by pid."""

ROLE_VARIABLE = "VRAMQ_ROLE"
"""A launcher sets this to `script` or `tasks` for the processes that it starts."""

_SHELL = re.compile(r"(ba|da|z|k|tc|c|fi)?sh|busybox")
_WORKER_COMMAND = re.compile(rb"from multiprocessing\.|loky\.backend\.|torch_shm_manager")
_APPTAINER = b"Apptainer runtime parent"
_RANK_VARIABLE = "TORCHELASTIC_RUN_ID"
_SCAN_INTERVAL_S = 0.1
# torchrun looks at its ranks every 100 ms, and must be suspended before it sees one end.
_RANK_INTERVAL_S = 0.005


class Termination:
    def __init__(
        self, read_tree: Callable[[], Tree], leader: int | None, grace_s: float = 0
    ) -> None:
        """Prepares to end a job. `leader` is the pid of the process that runs its command."""
        # A trap may be what tells the trainer to stop, so it must run while there is still time.
        self._traps_due_at = time.monotonic() + grace_s / 2
        self._read_tree = read_tree
        self._leader = leader
        self._first_tree: Tree | None = None
        self._signalled: dict[int, int] = {}
        """The start times of the processes that were sent SIGTERM, by pid."""
        self._ranks: dict[int, int] = {}
        """For each rank that is being watched, the pid of its launcher."""
        self._scan_at = 0.0

    def advance(self) -> float:
        """Signals the processes whose turn has come. Returns the seconds until the next call."""
        self._suspend_launchers()
        if time.monotonic() >= self._scan_at:
            self._signal(self._read_tree())
            self._scan_at = time.monotonic() + _SCAN_INTERVAL_S
        return _RANK_INTERVAL_S if self._ranks else _SCAN_INTERVAL_S

    def _signal(self, tree: Tree) -> None:
        self._signalled = {p: born for p, born in self._signalled.items() if _is_in(tree, p, born)}
        ranks = _ranks(tree)
        shells = _shells_with_traps(tree) if time.monotonic() < self._traps_due_at else set()
        if self._first_tree is None:
            self._first_tree = tree
            self._ranks = ranks
            # A rank with no handler dies at once, so its torchrun is suspended beforehand.
            for launcher in {ranks[pid] for pid in ranks if not tree[pid].handles_sigterm}:
                self._suspend(launcher)
            # These are suspended, or their scripts would go on when their children exit.
            processes.send_signal(shells | _timeouts(tree), signal.SIGSTOP)
        spared = _workers(tree) | _pipe_readers(tree) | _launchers(tree, ranks) | shells
        spared |= _of_apptainer(tree)
        due = tree.keys() - self._signalled.keys() - spared - self._newcomers(tree)
        # Parents go first, or one might see its child die and exit before it can save.
        order = sorted(due, key=lambda pid: len(list(_ancestors(tree, pid))))
        processes.send_signal(order, signal.SIGTERM)
        self._signalled |= {pid: tree[pid].born for pid in due}

    def _newcomers(self, tree: Tree) -> set[int]:
        """Returns the processes started since the signal, such as a `cp` that saves the work."""
        first = self._first_tree or {}
        old = {pid for pid, process in tree.items() if _is_in(first, pid, process.born)}
        if self._leader in old and self._leader in self._signalled:
            return tree.keys() - old
        return processes.descendants(tree, self._signalled) - old

    def _suspend_launchers(self) -> None:
        """Suspends torchrun when a rank exits, or it would end the ranks that are still saving.

        It is not suspended sooner, since the ranks may need its key-value store to save.
        """
        for rank, launcher in list(self._ranks.items()):
            process = processes.describe_process(rank)
            if rank in self._ranks and (process is None or process.is_exiting):
                self._suspend(launcher)

    def _suspend(self, launcher: int) -> None:
        self._ranks = {rank: pid for rank, pid in self._ranks.items() if pid != launcher}
        process = processes.describe_process(launcher)
        if process and _is_in(self._first_tree or {}, launcher, process.born):
            processes.send_signal([launcher], signal.SIGSTOP)


def recipients(tree: Tree, leader: int, number: int, to: str | None) -> set[int]:
    """Returns who gets a signal for the job's launcher, its script, its tasks, or the whole job."""
    if to == "launcher":
        return tree.keys() & {leader}
    if not to:
        return _listeners(tree, number)
    if to == "both":
        return set().union(*(recipients(tree, leader, number, r) for r in ("script", "tasks", "")))
    roles = {pid: processes.variable(pid, ROLE_VARIABLE) for pid in tree}
    # Children inherit the variable, so the process that was given a role is the first to have it.
    heads = {
        pid
        for pid, process in tree.items()
        if roles[pid] == to.encode() and roles.get(process.parent, roles[pid]) != roles[pid]
    }
    if to == "script":
        return heads
    found = set()
    for head in heads:
        task = {pid: tree[pid] for pid in {head} | processes.descendants(tree, [head])}
        found |= _listeners(task, number) or set(task)
    return found


def _listeners(tree: Tree, number: int) -> set[int]:
    """Returns the processes that are to get a job's --signal. Any other would die of it."""
    handlers = {pid for pid, process in tree.items() if process.handles(number)}
    return handlers - _workers(tree, number) - _launchers(tree, _ranks(tree)) - _of_apptainer(tree)


def _workers(tree: Tree, number: int = signal.SIGTERM) -> set[int]:
    """Returns the forked and `multiprocessing` workers of the processes that handle the signal."""
    workers = {
        pid
        for pid, process in tree.items()
        if process.parent in tree
        and tree[process.parent].handles(number)
        and not _is_shell(process.parent)
        and (process.is_fork or any(map(_WORKER_COMMAND.search, processes.arguments(pid))))
    }
    return workers | processes.descendants(tree, workers)


def _pipe_readers(tree: Tree) -> set[int]:
    """Returns readers like the `tee` in `train | tee`, without which a print would kill the job."""
    written = {processes.pipe_at(pid, fd) for pid in tree for fd in (1, 2)} - {None}
    return {
        pid
        for pid, process in tree.items()
        if not process.handles_sigterm and processes.pipe_at(pid, 0) in written
    }


def _launchers(tree: Tree, ranks: Mapping[int, int]) -> set[int]:
    """Returns torchrun, `timeout` and their wrappers, which would also signal the data loaders."""
    launchers = set(ranks.values())
    timeouts = _timeouts(tree)
    # A wrapper with a handler, such as `uv run`, would pass the signal to the launcher.
    wrappers = {pid for pid in _above(tree, launchers) if tree[pid].handles_sigterm}
    # If the parent of a suspended `timeout` died, the kernel would send SIGHUP to its children.
    return launchers | wrappers | timeouts | _above(tree, timeouts)


def _of_apptainer(tree: Tree) -> set[int]:
    """Returns what serves a container. It would repeat a signal, or unmount the job's programs."""
    parents = {pid for pid in tree if processes.arguments(pid)[0].startswith(_APPTAINER)}
    children = {pid for pid, process in tree.items() if process.parent in parents}
    return parents | {pid for pid in children if "fuse" in processes.program(pid)}


def _shells_with_traps(tree: Tree) -> set[int]:
    """Returns the shells whose trap, such as `kill 0`, could kill a program that is saving."""
    handlers = {pid for pid, process in tree.items() if process.handles_sigterm}
    shells = set(filter(_is_shell, handlers))
    return shells & _above(tree, handlers - shells - _timeouts(tree))


def _timeouts(tree: Tree) -> set[int]:
    """Returns the `timeout` commands whose children are still running."""
    parents = {process.parent for process in tree.values()} & tree.keys()
    return {pid for pid in parents if processes.program(pid) == "timeout"}


def _ranks(tree: Tree) -> dict[int, int]:
    """Returns the processes that torchrun has started, each with the pid of its torchrun."""
    runs = {pid: processes.variable(pid, _RANK_VARIABLE) for pid in tree}
    return {
        pid: process.parent
        for pid, process in tree.items()
        if runs[pid] is not None
        and process.parent in tree
        and runs[process.parent] is None
        and tree[process.parent].handles_sigterm
        and not process.is_fork
    }


def _is_shell(pid: int) -> bool:
    return bool(_SHELL.fullmatch(processes.program(pid)))


def _above(tree: Tree, pids: set[int]) -> set[int]:
    return {ancestor for pid in pids for ancestor in _ancestors(tree, pid)}


def _ancestors(tree: Tree, pid: int) -> Iterator[int]:
    while tree[pid].parent in tree:
        pid = tree[pid].parent
        yield pid


def _is_in(tree: Tree, pid: int, born: int) -> bool:
    return pid in tree and tree[pid].born == born


class Notice:
    def __init__(self, notify: Callable[[], bool], lead_s: float, deadline: float) -> None:
        """`notify` sends the signal, and tells whether any process handles it."""
        self._notify, self._lead_s, self._deadline = notify, lead_s, deadline
        self.is_heard = False
        self._is_given = False
        self._ends_at = -math.inf

    def follow(self, deadline: float) -> None:
        """Takes up a changed time limit. A job that gets more time gets its signal again."""
        if deadline > self._deadline:
            self._is_given = False
        self._deadline = deadline

    def next_moment(self) -> float:
        """Returns the monotonic time at which the notice is due, or the job must be stopped."""
        if self.is_running:
            return self._ends_at
        due_at = self._deadline - self._lead_s
        return due_at if time.monotonic() < due_at else self._deadline

    def give_if_due(self, is_preempted: bool) -> None:
        """Sends the signal once. If no process handles it yet, a later call tries again."""
        now = time.monotonic()
        is_due = is_preempted or now >= self._deadline - self._lead_s
        if self._lead_s and is_due and not self._is_given:
            self._is_given = self._notify()
            self.is_heard |= self._is_given
            self._ends_at = min(now + self._lead_s, self._deadline)

    @property
    def is_running(self) -> bool:
        return self._is_given and time.monotonic() < self._ends_at
