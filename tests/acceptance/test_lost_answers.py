"""A request to the API whose answer is lost on the way takes effect only once."""

import contextlib
import select
import socket
import socketserver
import tempfile
import threading
from urllib.parse import quote

import pytest

import vramq
from tests.support.processes import until
from vramq.service.models import Selection
from vramq.service.operations import OPERATIONS


class Proxy(socketserver.ThreadingUnixStreamServer):
    """Passes requests on to the API, and hangs up in place of the next answer to `route`."""

    daemon_threads = True

    def __init__(self, path, target):
        super().__init__(path, None)
        self.url = f"http+unix://{quote(path)}"
        self._target = target
        self.route = None
        self.is_down = self.goes_down = False
        self.callers = []

    def finish_request(self, caller, _):
        self.callers.append(caller)
        loses = False
        with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(ConnectionError):
            server.connect(self._target)
            while not self.is_down:
                source = select.select([caller, server], [], [])[0][0]
                data = source.recv(1 << 16)
                if source is server and loses:
                    self.route, self.is_down = None, self.goes_down
                    return
                if not data:
                    return
                loses = loses or data.startswith(f"POST {self.route} ".encode())
                (server if source is caller else caller).sendall(data)


@pytest.fixture
def proxy(lab):
    with (
        tempfile.TemporaryDirectory() as folder,
        Proxy(f"{folder}/api.sock", str(lab.home.api_socket)) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def client(proxy):
    """Has used its connection before, as nearly every command has by the time that it acts."""
    with vramq.Client(proxy.url) as client:
        client.jobs()
        yield client


def test_a_signal_is_sent_once(lab, proxy, client):
    job = lab.submit("sh", "-c", "trap '' USR1; echo ready; sleep 600")
    until(job.logs)
    proxy.route = "/v1/operations/signal"
    with pytest.raises(vramq.BrokerError, match="may have taken effect"):
        client._service.signal(Selection([str(job.id)]), "USR1")
    assert len(lab.store.jobs.get(job.id).attempts[0].members[0].signals) == 1


def test_a_retry_is_not_repeated(lab, proxy, client):
    job = lab.submit("false")
    job.wait(60)
    proxy.route = "/v1/operations/retry"
    with pytest.raises(vramq.BrokerError, match="may have taken effect"):
        client.job(job.id).retry()
    assert job.wait(60).attempts == 2


def test_one_token_is_made(lab, proxy, client):
    proxy.route = "/v1/operations/create_token"
    with pytest.raises(vramq.BrokerError, match="may have taken effect"):
        client._service.create_token("ada")
    assert [token.user for token in lab.store.tokens.all()] == ["ada"]


def test_reads_and_submissions_are_repeated(lab, proxy, client):
    before = lab.store.jobs.last_id()
    proxy.route = "/v1/operations/submit"
    job = client.submit(["true"], hold=True)
    assert proxy.route is None
    proxy.route = "/v1/operations/get"
    assert (job.info().id, lab.store.jobs.last_id(), proxy.route) == (before + 1, before + 1, None)


def test_a_connection_that_the_server_has_closed_is_not_used(lab, proxy, client):
    job = client.submit(["true"], hold=True)
    for caller in proxy.callers:
        caller.shutdown(socket.SHUT_RDWR)
    job.cancel()
    assert job.info().state == "cancelled"


@pytest.mark.parametrize("goes_down", [False, True])
def test_the_submit_command_queues_once_or_says_that_it_may_have(lab, proxy, goes_down):
    before = lab.store.jobs.last_id()
    proxy.route, proxy.goes_down = "/v1/operations/submit", goes_down
    done = lab.run("submit", "--hold", "true", env={"VRAMQ_URL": proxy.url}, status=int(goes_down))
    assert (proxy.route, lab.store.jobs.last_id()) == (None, before + 1)
    assert ("may have been accepted" in done.stderr) == goes_down


def test_only_these_operations_are_repeated():
    """A new operation belongs here only if it is safe to repeat. Otherwise declare it `once`."""
    reads = """at_risk audit await_call belongings call_replies caller check_redis curves details
        ended_calls ends expected_start
        explain find get hosts in_states is_preempted list_jobs locate log_parts log_window
        now outputs overview pickled_result policy preview reservations result results search select
        setup_warnings states status store_id timeline tokens usage watch"""
    writes = """admit cancel_call discard drop_replies note_awaited_pools queue_calls stage
        remove_user submit take_call upload"""
    repeated = {name for name, operation in OPERATIONS.items() if not operation.once}
    assert repeated == {*reads.split(), *writes.split()}
