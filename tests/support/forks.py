"""Runs a command in a fork of a server that has already imported vramq.

Imports take most of a command's time. A fork is still a process of its own, with its own variables,
folder, pipes and exit status. Daemons and jobs always start afresh.
"""

import contextlib
import gc
import io
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time

_LARGEST_REQUEST = 1 << 17
# These are read as Python starts, so they would have no effect on a fork.
_READ_AT_START = ("PYTHON", "LD_PRELOAD", "LANG", "LC_")


class Forks:
    def __init__(self):
        self._variables = dict(os.environ)
        # The loader reads LD_LIBRARY_PATH only once, so each value of it has its own server.
        self._servers = {}
        self._lock = threading.Lock()

    def can_run(self, env):
        return _read_at_start(env) == _read_at_start(self._variables)

    def run(self, command, env, cwd, text, timeout):
        """Like `subprocess.run` with no input, and with the output captured."""
        readers, writers = zip(*(os.pipe() for _ in ("stdout", "stderr", "status")), strict=True)
        request = pickle.dumps(([*map(os.fsdecode, command)], env, os.fspath(cwd), timeout))
        socket.send_fds(self._server(env.get("LD_LIBRARY_PATH", "")), [request], writers)
        for writer in writers:
            os.close(writer)
        *output, status = _read_all(readers, timeout)
        if text:
            output = [each.decode().replace("\r\n", "\n").replace("\r", "\n") for each in output]
        return subprocess.CompletedProcess(command, int(status), *output)

    def pids(self):
        return {process.pid for process, _ in self._servers.values()}

    def close(self):
        for process, channel in self._servers.values():
            channel.close()
            process.wait()

    def _server(self, libraries):
        with self._lock:
            if libraries not in self._servers:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                env = self._variables | {"LD_LIBRARY_PATH": libraries}
                with theirs:
                    server = subprocess.Popen(
                        [sys.executable, "-P", __file__], stdin=theirs, env=env
                    )
                self._servers[libraries] = server, ours
            return self._servers[libraries][1]


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


def _read_all(pipes, timeout):
    received, unfinished = {pipe: bytearray() for pipe in pipes}, set(pipes)
    while unfinished:
        ready = select.select(unfinished, [], [], timeout)[0]
        assert ready, f"The command has not ended within {timeout} s: {received}"
        for pipe in ready:
            received[pipe] += (data := os.read(pipe, 1 << 16))
            if not data:
                unfinished.remove(pipe)
                os.close(pipe)
    return [*map(bytes, received.values())]


def _import_vramq():
    import pydantic

    import vramq
    from vramq import cli

    for name in vramq.__all__:
        getattr(vramq, name)
    for name in cli.vramq.list_commands(None):
        cli.vramq.get_command(None, name)
    models = [pydantic.BaseModel]
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("vramq."):
            model.model_rebuild(raise_errors=False)
    # This keeps the garbage collector from writing to shared pages, which would copy them.
    gc.freeze()


def _fork_for_each_request():
    """Returns only in a fork, with its request and its pipes."""
    with socket.socket(fileno=os.dup(0)) as channel:
        while True:
            request, pipes, *_ = socket.recv_fds(channel, _LARGEST_REQUEST, 3)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not request:
                sys.exit()
            if os.fork() == 0:
                return pickle.loads(request), pipes
            for pipe in pipes:
                os.close(pipe)


def _serve():
    from vramq import __main__ as programs

    _import_vramq()
    (sys.argv, env, cwd, timeout), (stdout, stderr, status) = _fork_for_each_request()
    if command := os.fork():
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        os._exit(0)
    os.close(status)
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    # The server's own objects remember what kind of file they were opened on.
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(io.FileIO(1, "w")))
    sys.stderr = io.TextIOWrapper(io.FileIO(2, "w"), errors="backslashreplace", write_through=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    signal.alarm(timeout)
    programs.submit() if sys.argv[0].endswith("/submit") else programs.main()


if __name__ == "__main__":
    _serve()
