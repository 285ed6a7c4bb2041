"""A warm process's way to its pool: the store, or in shared mode this host's API server."""

from typing import Protocol

from vramq.broker.api_connection import ApiConnection, is_api_url
from vramq.broker.store import Store
from vramq.broker.store.calls import Step
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.store.members import Report
from vramq.gpu_worker.workspace import job_id_of


class Pool(Protocol):
    def take(self, step: Step, call: str, outcome: str) -> list[str] | int: ...
    def await_call(self, seconds: float) -> None: ...
    def is_live(self, call: str) -> bool: ...
    def is_preempted(self) -> bool: ...


def connect(url: str, host_id: HostIdentity, token: str, pool: str) -> Pool:
    return RelayedPool(url, token) if is_api_url(url) else StoredPool(url, host_id, token, pool)


class StoredPool:
    def __init__(self, url: str, host_id: HostIdentity, token: str, pool: str) -> None:
        self._store = Store(url)
        self._host_id, self._token, self._pool = host_id, token, pool

    def take(self, step: Step, call: str, outcome: str) -> list[str] | int:
        return self._store.calls.take(self._pool, job_id_of(self._token), step, call, outcome)

    def await_call(self, seconds: float) -> None:
        self._store.calls.await_one(self._pool, seconds)

    def is_live(self, call: str) -> bool:
        return self._store.calls.are_live([call])[0]

    def is_preempted(self) -> bool:
        member = self._store.members.report(self._host_id, self._token, Report())
        return bool(member and member.stop == "preempted")


class RelayedPool:
    """The process runs as its owner, who must not get the address of Redis."""

    def __init__(self, url: str, token: str) -> None:
        self._api = ApiConnection(url, member_token=token)

    def take(self, step: Step, call: str, outcome: str) -> list[str] | int:
        arguments = {"step": step, "call": call, "outcome": outcome}
        taken: list[str] | int = self._api.call("take_call", arguments)
        return taken

    def await_call(self, seconds: float) -> None:
        self._api.call("await_call", {"seconds": seconds})

    def is_live(self, call: str) -> bool:
        return not self._api.call("ended_calls", {"calls": [call]})

    def is_preempted(self) -> bool:
        return bool(self._api.call("is_preempted", {}))
