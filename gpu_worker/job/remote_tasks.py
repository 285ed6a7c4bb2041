"""Lets one member of a gang start tasks on the other members' hosts.

Each member listens on a port of its own. They tell each other those ports through the gang's
MASTER_PORT, before the job's command needs it. Both ends of each connection prove that they know
the job's secret. A connection carries one task: its description, input and signals go one way, and
its output and exit status come back.
"""

import base64
import contextlib
import functools
import json
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from vramq.gpu_worker.job import tasks
from vramq.gpu_worker.job.tasks import Process, Streams, Task, in_background

Address = tuple[str, int]

_MEETING_TIMEOUT_S = 300
# A stop reaches the hosts of a gang within this time of each other.
_STOP_SKEW_S = 5
_RETRY_S = 0.05
_READ_BYTES = 64 << 10
_WANTS_INPUT, _OUTPUT, _ERROR, _STATUS = b"0", b"1", b"2", b"s"
_BROKEN = (OSError, EOFError, AuthenticationError)
_UNREACHABLE = 255


class Gang:
    """This member's connections to the others. They close when rank 0 exits."""

    def __init__(self, secret: str) -> None:
        """Returns when all members have met. Raises OSError if they cannot."""
        self._secret = secret
        self._rank, self._size = int(os.environ["VRAMQ_RANK"]), int(os.environ["VRAMQ_WORLD_SIZE"])
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._links: list[Connection] = []
        self._running: set[Process] = set()
        self.addresses: list[Address] = self._join(master) if self._rank else self._gather(master)

    def serve(self, adapt: Callable[[Task], Task]) -> None:
        """Starts the tasks that other members send, as `adapt` changes them for this host."""
        run = functools.partial(_run, adapt, self._running)
        in_background(_accept, self._listener, self._secret, run)

    def await_end(self) -> None:
        """Returns when rank 0 has exited. If the job is stopping, its tasks may first save."""
        with contextlib.suppress(*_BROKEN):
            self._links[0].recv_bytes()
        give_up = time.monotonic() + _STOP_SKEW_S
        while self._running and (
            time.monotonic() < give_up or signal.SIGTERM in signal.sigpending()
        ):
            time.sleep(_RETRY_S)

    def _gather(self, master: Address) -> list[Address]:
        arrivals: queue.Queue[tuple[Connection, Any]] = queue.Queue()
        # A host's own name often leads to loopback, where the other hosts would not find it.
        is_number = master[0].replace(".", "").isdigit() or ":" in master[0]
        interface = master[0] if is_number or master[0] == "localhost" else ""
        self._listener = _listen((interface, 0))
        found = {0: (master[0], self._listener.getsockname()[1])}

        def greet(link: Connection) -> None:
            arrivals.put((link, _receive(link)))

        with _listen((interface, master[1])) as meeting:
            accepting = in_background(_accept, meeting, self._secret, greet)
            try:
                while len(found) < self._size:
                    link, (rank, host, port) = arrivals.get(timeout=_MEETING_TIMEOUT_S)
                    self._links.append(link)
                    found[rank] = host, port
            except queue.Empty:
                raise TimeoutError("the other hosts did not connect") from None
            meeting.shutdown(socket.SHUT_RDWR)
            accepting.join()
        addresses = [found[rank] for rank in range(self._size)]
        for link in self._links:
            _send(link, addresses)
        return addresses

    def _join(self, master: Address) -> list[Address]:
        give_up = time.monotonic() + _MEETING_TIMEOUT_S
        while True:
            try:
                link, own_host = _connect(master, self._secret)
                break
            except ConnectionRefusedError:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_RETRY_S)
        self._links.append(link)
        self._listener = _listen((own_host, 0))
        _send(link, [self._rank, own_host, self._listener.getsockname()[1]])
        return [(host, port) for host, port in _receive(link)]


class RemoteProcess:
    """A task on another host, which is used like a process on this one."""

    def __init__(self, address: Address, secret: str, task: Task, streams: Streams) -> None:
        self._address, self._streams = address, streams
        self._link: Connection | None = None
        self._sending, self._wanted = threading.Lock(), threading.Semaphore(0)
        try:
            self._link, _ = _connect(address, secret)
            _send(self._link, task)
        except _BROKEN as error:
            self._note(error)
        is_empty = streams.input == subprocess.DEVNULL
        source = os.open(os.devnull, os.O_RDONLY) if is_empty else os.dup(streams.input)
        in_background(self._send_input, source)

    def send_signal(self, number: int, /) -> None:
        self._send(number)

    def _send_input(self, source: int) -> None:
        """Sends a chunk only when it is wanted, so that no signal waits behind unread input."""
        with contextlib.suppress(OSError), open(source, "rb", buffering=0) as file:
            while self._wanted.acquire() and (data := file.read(_READ_BYTES)):
                self._send(base64.b64encode(data).decode())
        self._send("")

    def _send(self, value: int | str) -> None:
        with self._sending, contextlib.suppress(OSError):
            if self._link:
                _send(self._link, value)

    def wait(self) -> int:
        try:
            while self._link:
                message = self._link.recv_bytes()
                kind, data = message[:1], message[1:]
                if kind == _STATUS:
                    return int(data)
                if kind == _WANTS_INPUT:
                    self._wanted.release()
                    continue
                fd = self._streams.output if kind == _OUTPUT else self._streams.error
                if not tasks.write(fd, data):
                    self.send_signal(signal.SIGTERM)
        except _BROKEN as error:
            self._note(error)
        return _UNREACHABLE

    def _note(self, error: Exception) -> None:
        problem = f"vramq lost its task on {self._address[0]}: {error or 'the connection closed'}\n"
        tasks.write(self._streams.error, problem.encode())


def _run(adapt: Callable[[Task], Task], running: set[Process], link: Connection) -> None:
    sending = threading.Lock()

    def send(message: bytes) -> None:
        with sending, contextlib.suppress(OSError):
            link.send_bytes(message)

    def relay(kind: bytes, source: int) -> None:
        with open(source, "rb", buffering=0) as pipe:
            while data := pipe.read(_READ_BYTES):
                send(kind + data)

    def feed(sink: int) -> None:
        send(_WANTS_INPUT)
        while (data := chunks.get()) and tasks.write(sink, data):
            send(_WANTS_INPUT)
        os.close(sink)

    def receive() -> None:
        with contextlib.suppress(*_BROKEN):
            while True:
                if isinstance(message := _receive(link), int):
                    process.send_signal(message)
                else:
                    chunks.put(base64.b64decode(message))
        # Nobody waits for the task any more.
        process.send_signal(signal.SIGKILL)
        chunks.put(b"")

    task, chunks = adapt(Task(*_receive(link))), queue.SimpleQueue[bytes]()
    source, output, error = os.pipe(), os.pipe(), os.pipe()
    relays = [in_background(relay, _OUTPUT, output[0]), in_background(relay, _ERROR, error[0])]
    streams = Streams(source[0], output[1], error[1])
    process = tasks.start(task, streams)
    for fd in streams:
        os.close(fd)
    in_background(feed, source[1])
    running.add(process)
    in_background(receive)
    status = process.wait()
    for thread in relays:
        thread.join(tasks.DRAIN_S)
    send(_STATUS + b"%d" % status)
    running.discard(process)


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def _accept(listener: socket.socket, secret: str, handle: Callable[[Connection], None]) -> None:
    """Handles each connection in a thread, so that a stranger who says nothing holds up nobody."""

    def check(link: Connection) -> None:
        with contextlib.suppress(*_BROKEN, AssertionError):
            deliver_challenge(link, secret.encode())
            answer_challenge(link, secret.encode())
            handle(link)

    with contextlib.suppress(OSError):
        while True:
            in_background(check, _as_link(listener.accept()[0]))


def _connect(address: Address, secret: str) -> tuple[Connection, str]:
    """Returns the connection, and this host's address on it."""
    connection = socket.create_connection(address)
    own_host = connection.getsockname()[0]
    link = _as_link(connection)
    answer_challenge(link, secret.encode())
    deliver_challenge(link, secret.encode())
    return link, own_host


def _as_link(connection: socket.socket) -> Connection:
    # Without this, a firewall may forget a connection that is silent for days.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(connection.detach())


def _send(link: Connection, value: object) -> None:
    link.send_bytes(json.dumps(value).encode())


def _receive(link: Connection) -> Any:
    return json.loads(link.recv_bytes())
