"""Runs members, one at a time, so that they outlive every daemon.

A supervisor is started by path, in a session of its own, and uses only the standard library. A
worker sends it a `Launch` and the member's locked spool file. The supervisor writes the log,
enforces the time limit, ends every descendant, and writes the exit status to the spool file.
Workers know that it is alive because it holds the file's lock.
"""

import contextlib
import errno
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

if __name__ == "__main__":
    # The interpreter starts without site-packages, which is quicker, so it cannot yet find vramq.
    sys.path.append(sys.argv[1])

from vramq.broker.host import accounts, limits
from vramq.gpu_worker.job import exec_socket, processes
from vramq.gpu_worker.job.launch import Launch, receive_launch
from vramq.gpu_worker.job.marks import append_marks, read_marks
from vramq.gpu_worker.job.output import Output
from vramq.gpu_worker.job.termination import Notice, Termination, recipients

# A worker asks for a stop through the spool file, which also works after the worker has restarted.
_SPOOL_POLL_S = 0.5
_KILL_POLL_S = 0.05
_SHUTDOWN_SKEW_S = 1
_READ_BYTES = 64 << 10
# Helpers such as `tee` or multiprocessing's resource tracker end by themselves just after the job.
_SETTLE_S = 0.5
_MOST_LEFTOVERS_NOTED = 500

ACCOUNT = "its account"
"""This takes the place of a file's name in an error that is about the job's account."""


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


class Supervisor:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._terminated = False
        self._exited_before_signal = False
        self._is_alone = False
        """Whether the worker has gone."""
        self._leader = 0
        """The pid of the member's command. It is 0 while idle, and -1 until the command starts."""
        self._started_at = 0.0
        self._time_s: float | None = None
        self._status: int | None = None
        self._output: Output | None = None
        self._listener: socket.socket | None = None
        self._launch = Launch([], {}, "")
        self._execs: set[int] = set()
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._events = select.poll()
        self._events.register(self._signals, select.POLLIN)
        self._events.register(connection, select.POLLIN)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # These signals get empty handlers, because a job would inherit SIG_IGN.
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_terminate)
        processes.adopt_orphans()

    def serve(self) -> None:
        """Runs members until the worker closes the connection or SIGTERM comes."""
        with contextlib.suppress(ConnectionError):
            while not self._terminated:
                received = self._receive()
                if received is None:
                    return
                launch, spool = received
                self._run(launch, spool)
                os.close(spool)
                self._connection.sendall(b".")

    def _receive(self) -> tuple[Launch, int] | None:
        self._leader = 0
        message, fds, _, _ = socket.recv_fds(self._connection, _READ_BYTES, 1)
        while message and not fds:
            self._answer(message)
            message, fds, _, _ = socket.recv_fds(self._connection, _READ_BYTES, 1)
        if not fds:
            return None
        os.set_inheritable(fds[0], False)
        launch = receive_launch(self._connection, message)
        return (launch, fds[0]) if launch else None

    def _answer(self, question: bytes) -> None:
        """Answers a message that is no launch. Only a root supervisor gets any."""

    def _run(self, launch: Launch, spool: int) -> None:
        self._leader = -1
        self._started_at, self._time_s = time.monotonic(), launch.time_s
        ending: dict[str, object]
        marks = {
            "supervisor": os.getpid(),
            "grace_s": launch.grace_s,
            "caller": launch.caller,
            "monotonic": self._started_at,
        }
        append_marks(spool, started=True, **marks)
        cpu_before = _children_cpu_s()
        try:
            self._output = Output(launch.log, launch.max_log_bytes)
            self._events.register(self._output.source, select.POLLIN)
            ending = self._prepare(launch, spool) or self._execute(launch.command, launch, spool)
            ending |= {
                "time_s": self._time_s,
                "ran_ms": round(1000 * (time.monotonic() - self._started_at)),
                "cpu_s": round(_children_cpu_s() - cpu_before, 2),
            }
        except OSError as error:
            culprit = os.fsdecode(error.filename or launch.log)
            ending = {"cause": "unstartable", "errno": error.errno, "path": culprit}
            roles = {launch.program_folder: "program_folder", ACCOUNT: "account"}
            roles |= {launch.cwd: "folder", launch.log: "log"}
            ending["about"] = roles.get(culprit, "program")
        if self._output:
            self._events.unregister(self._output.source)
            self._output.close()
            ending["dropped"] = self._output.dropped
            self._output = None
        self._write_exit(spool, ending | {"at": time.time()})

    def _prepare(self, launch: Launch, spool: int) -> dict[str, object] | None:
        """Runs --prepare and waits for the gang. Returns an ending if the command must not run."""
        if launch.prepare:
            ending = self._execute(launch.prepare, launch, spool)
            if (ending["cause"], ending["status"]) != ("exited", 0):
                return ending | {"preparing": True}
            with contextlib.suppress(OSError, KeyError):
                os.truncate(launch.env["VRAMQ_PROGRESS"], 0)
        if launch.prepare or launch.gang:
            assert self._output
            self._sleep(0)
            append_marks(spool, prepared=self._output.size(), awaits_gang=launch.gang)
        while launch.gang:
            marks = read_marks(spool)
            if "go" in marks:
                break
            if cause := self._interruption(marks):
                return {"cause": cause, "status": -signal.SIGTERM}
            self._sleep(_KILL_POLL_S)
        return None

    def _execute(self, command: list[str], launch: Launch, spool: int) -> dict[str, object]:
        shares_port = launch.gang and not launch.port_is_given
        added = read_marks(spool).get("go", {}) if shares_port else {}
        assert self._output
        self._status, self._exited_before_signal = None, False
        with processes.tagging_children(launch.env.get(processes.TOKEN_VARIABLE)):
            self._leader = self._spawn(command, launch.env | added, launch, self._output.sink)
        self._launch, self._execs = launch._replace(env=launch.env | added, files=()), set()
        with contextlib.suppress(OSError):
            if process := processes.describe_process(self._leader):
                append_marks(spool, pid=self._leader, born=process.born)
        cause = self._await_leader(launch, spool)
        if self._listener:
            self._events.unregister(self._listener)
            self._listener.close()
            self._listener = None
        left_at_notice = cause == "time_limit" and self._status is not None
        if cause == "time_limit" and launch.has_launcher and command is launch.command:
            self._notify(signal.SIGXCPU, "launcher")
        leftovers = 0
        if cause == "exited" and self._reap():
            # Ending the leftovers may take long, so the exit status is saved first.
            if command is launch.command:
                self._note_leader_exit(spool)
            leftovers = self._count_leftovers()
        if self._reap():
            self._end_tree(min(launch.grace_s, read_marks(spool).get("hurry_s", float("inf"))))
        ending: dict[str, object] = {"cause": cause, "status": self._status, "leftovers": leftovers}
        return ending | {"left_at_notice": True} if left_at_notice else ending

    def _spawn(self, command: list[str], env: dict[str, str], launch: Launch, output: int) -> int:
        """Starts a process and returns its pid. conda's posix_spawn cannot do setsid."""
        changes = limits.changes_for(launch.limits)
        os.stat(launch.program_folder or "/")
        try:
            process = subprocess.Popen(
                command,
                env=env,
                cwd=launch.cwd,
                umask=launch.umask,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # When there is no preexec_fn, subprocess can use vfork, which is quicker.
                preexec_fn=functools.partial(limits.apply, changes) if changes else None,
            )
        except ValueError:
            raise OSError(errno.EINVAL, "", command[0]) from None
        # The supervisor reaps all its children itself, so subprocess must not wait for this one.
        process.returncode = 0
        return process.pid

    def _note_leader_exit(self, spool: int) -> None:
        ending = {"cause": "exited", "status": self._status, "at": time.time()}
        # Once the leader is gone, this list may be the only proof of whose processes these are.
        left = [(pid, process.born) for pid, process in processes.own_descendants().items()]
        with contextlib.suppress(OSError):
            append_marks(spool, leader_exit=ending, left=left[:_MOST_LEFTOVERS_NOTED])

    def _count_leftovers(self) -> int:
        settled_at = time.monotonic() + _SETTLE_S
        while self._reap() and time.monotonic() < settled_at:
            self._sleep(settled_at - time.monotonic())
        tree = processes.own_descendants()
        return len(tree.keys() - self._execs - processes.descendants(tree, self._execs))

    def _start_exec(self, listener: socket.socket) -> None:
        launch = self._launch
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            if accounts.peer_uid(connection) == self._uid_of(launch):
                with processes.tagging_children(launch.env.get(processes.TOKEN_VARIABLE)):
                    command = [*launch.exec_command]
                    self._execs.add(self._spawn(command, launch.env, launch, connection.fileno()))

    def _uid_of(self, launch: Launch) -> int:
        return os.getuid()

    def _write_exit(self, spool: int, ending: dict[str, object]) -> None:
        """Retries while the disk is full, since this is the only copy of the exit status."""
        while True:
            try:
                append_marks(spool, exit=ending)
                # Without a worker to store it at once, a power cut would make the job run again.
                if self._is_alone:
                    os.fsync(spool)
                return
            except OSError:
                self._sleep(_SPOOL_POLL_S)
                with contextlib.suppress(OSError):
                    os.write(spool, b"\n")

    def _await_leader(self, launch: Launch, spool: int) -> str:
        number, lead_s = launch.notice or (0, 0)
        notify = functools.partial(self._notify, number, launch.notice_to)
        notice = Notice(notify, lead_s, self._deadline())
        signals_sent = 0
        while True:
            self._sleep(min(_SPOOL_POLL_S, notice.next_moment() - time.monotonic()))
            self._reap()
            # A host that shuts down signals the supervisor and the job, in either order. The job
            # then counts as lost whatever its exit status, unless it had already finished.
            was_terminated = self._status in (-signal.SIGTERM, 128 + signal.SIGTERM)
            if was_terminated:
                self._await_own_signal()
            has_finished = self._exited_before_signal and not was_terminated
            if self._status is not None and (has_finished or not self._terminated):
                if notice.is_heard and "stop" in read_marks(spool):
                    return "stopped"
                return "time_limit" if notice.is_heard and launch.keeps_work else "exited"
            # The socket is made only now, so that a tiny job does not pay for it.
            if launch.exec_socket and not self._listener:
                self._listener = exec_socket.listen(launch.exec_socket)
                if self._listener:
                    self._events.register(self._listener, select.POLLIN)
            marks = read_marks(spool)
            # One signal is sent at a time, so that a process can act on each.
            if asked := marks.get(f"signal:{signals_sent}"):
                self._notify(*asked)
                signals_sent += 1
            cause = self._interruption(marks)
            notice.follow(self._deadline())
            is_preempted = cause == "stopped" and marks["stop"] == "preempted"
            if is_preempted or not cause:
                notice.give_if_due(is_preempted)
            if cause and not (is_preempted and notice.is_running):
                return cause

    def _notify(self, number: int, to: str | None) -> bool:
        pids = recipients(processes.own_descendants(), self._leader, number, to)
        processes.send_signal(pids, number)
        return bool(pids)

    def _interruption(self, marks: dict[str, Any]) -> str | None:
        self._time_s = marks.get("time_s", self._time_s)
        if self._terminated:
            return "lost"
        if "stop" in marks:
            return "stopped"
        return "time_limit" if time.monotonic() >= self._deadline() else None

    def _deadline(self) -> float:
        return self._started_at + (self._time_s or float("inf"))

    def _await_own_signal(self) -> None:
        give_up = time.monotonic() + _SHUTDOWN_SKEW_S
        while not self._terminated and time.monotonic() < give_up:
            self._sleep(give_up - time.monotonic())

    def _end_tree(self, grace_s: float) -> None:
        kill_at = time.monotonic() + grace_s
        termination = Termination(processes.own_descendants, self._leader, grace_s)
        while self._reap() and time.monotonic() < kill_at:
            self._sleep(min(kill_at - time.monotonic(), termination.advance()))
        while self._reap():
            self._kill_tree()
            self._sleep(_KILL_POLL_S)

    def _kill_tree(self) -> None:
        processes.send_signal(processes.own_descendants(), signal.SIGKILL)

    def _reap(self) -> bool:
        """Reaps the children that have exited. Returns True while any descendant lives."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self._leader and self._status is None:
                    self._status = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False

    def _sleep(self, seconds: float) -> None:
        """Waits for this long or until a signal comes, and copies the job's output meanwhile."""
        wake_at = time.monotonic() + min(max(seconds, 0), 3600)
        while True:
            for fd, _ in self._events.poll(max(0, wake_at - time.monotonic()) * 1000):
                if fd == self._signals:
                    os.read(fd, 4096)
                    return
                if self._output and fd == self._output.source:
                    self._output.copy()
                elif self._listener and fd == self._listener.fileno():
                    self._start_exec(self._listener)
                else:
                    # The worker is gone, and the job goes on.
                    self._events.unregister(fd)
                    self._is_alone = True
            if time.monotonic() >= wake_at:
                return

    def _on_terminate(self, *_: object) -> None:
        if not self._leader:
            sys.exit()
        if not self._terminated and self._leader > 0:
            self._exited_before_signal = processes.describe_process(self._leader) is None
        self._terminated = True


if __name__ == "__main__":
    Supervisor(socket.socket(fileno=sys.stdin.fileno())).serve()
