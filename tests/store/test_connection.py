"""A reply that is lost on the wire, a primary that moves, and a server that is too old."""

import contextlib
import hashlib
import itertools
import threading
from pathlib import Path

import pytest
import redis

from tests.support import builders, invariants
from tests.support.processes import until
from tests.support.rig import Rig
from vramq.broker.errors import BrokerError, OutageError, RefusalError
from vramq.broker.store import Store, keys, scripts
from vramq.scheduler.beat import Loop
from vramq.service.models import Selection, Update


@pytest.fixture
def proxy(store, new_proxy):
    return new_proxy(store.connection.url)


@pytest.fixture
def rig(proxy):
    with contextlib.closing(Store(proxy.url)) as store:
        # A script that Redis does not have yet is not run, and so has no reply to lose.
        for path in Path(scripts.__file__).with_name("lua").glob("*.lua"):
            store.connection.command("SCRIPT", "LOAD", scripts.load(path.stem))
        rig = Rig(store)
        rig.join()
        yield rig


def the_first_reply_to_each_script():
    is_first = itertools.cycle([True, False])
    return lambda request: b"EVALSHA" in request and next(is_first)


def test_a_scheduler_that_loses_its_changes_gets_them_again(rig, proxy):
    loop = Loop(rig.store, rig.settings)
    loop.run_pass()
    job_id = rig.submit()
    proxy.lose_the_reply_to(hashlib.sha1(scripts.load("lead").encode()).hexdigest().encode())
    loop.run_pass()
    assert (proxy.lost, rig.job(job_id).state) == (1, "starting")


def test_a_day_in_which_every_script_runs_twice(rig, proxy):
    proxy.loses = the_first_reply_to_each_script()
    service, hosts = builders.service(rig.store), rig.store.hosts
    job_id, member = rig.run(vram="1G")
    job = Selection([str(job_id)])
    changes = [service.signal(job, "USR1"), service.update(job, Update.parse({"time": "2h"}))]
    assert (len(rig.member(job_id).signals), rig.job(job_id).revision) == (1, 1)
    changes.append(service.requeue(job))
    rig.finish(member, "stopped", 143)
    changes += [service.hold(job), service.release(job)]
    assert service.place(job_id, "a:0").member
    rig.claim(rig.member(job_id))
    rig.finish(rig.member(job_id), exit_code=3)
    changes += [service.retry(job), service.cancel(job)]
    assert [(change.changed, change.refused) for change in changes] == [([job_id], {})] * 7

    service.drain("a", "fan")
    rig.store.counters.add_passes([0.25])
    hosts.leave(rig.host_id(), away=True)
    assert service.give_up("a") == 0
    assert [entry.action.split()[0] for entry in rig.store.audit.latest(9)] == ["drained", "gave"]
    counts = rig.store.counters.current()
    assert (counts.passes.total_s, counts.ended["failed"], counts.ended["cancelled"]) == (
        0.25,
        1,
        1,
    )
    assert len(rig.job(job_id).attempts) == 2
    assert proxy.lost > 20


def test_a_sweep_whose_replies_are_lost_is_queued_once(rig, proxy):
    proxy.loses = the_first_reply_to_each_script()
    receipts = rig.store.submissions.submit([builders.new_job()] * 2400)
    assert [receipt.id for receipt in receipts] == [*range(1, 2401)]
    assert (rig.store.jobs.last_id(), proxy.lost >= 5) == (2400, True)


@pytest.fixture
def failover(new_redis, new_proxy):
    """A store with a host, and a function that moves its address to a new primary."""
    old, new = new_redis(), new_redis()
    proxy = new_proxy(old.url)

    def fail_over(*, address_moves=True):
        for key in old.client.scan_iter():
            new.client.execute_command("RESTORE", key, 0, old.client.dump(key))
        # Nothing listens on this port, so the old primary only turns read-only.
        old.client.execute_command("REPLICAOF", "127.0.0.1", 1)
        if address_moves:
            proxy.target = new.url.removeprefix("unix://")

    with contextlib.closing(Store(proxy.url)) as store:
        rig = Rig(store)
        rig.join()
        rig.new_primary = new.client
        yield rig, fail_over


def test_writes_follow_the_address_to_a_new_primary(failover):
    rig, fail_over = failover
    fail_over()
    job_id, member = rig.run()
    rig.finish(member)
    assert rig.new_primary.hget(f"{keys.JOB}{job_id}", "state") == "complete"
    invariants.check(rig.store)


def test_an_idle_worker_and_its_subscriptions_follow_too(failover):
    rig, fail_over = failover
    closing = threading.Event()

    def serve_logs():
        while not closing.is_set():
            with contextlib.suppress(OutageError):
                rig.store.relay.serve("a", lambda *_: None, closing)

    server = threading.Thread(target=serve_logs)
    server.start()
    try:
        until(lambda: rig.store.connection.command("PUBSUB", "CHANNELS"))
        fail_over()
        assert rig.store.members.assigned(rig.host_id()) == {}
        until(rig.new_primary.pubsub_channels)
    finally:
        closing.set()
        server.join()


def test_a_replica_is_named_as_the_cause_and_can_be_read(failover):
    rig, fail_over = failover
    job_id = rig.submit()
    fail_over(address_moves=False)
    with pytest.raises(RefusalError, match="since it is a replica"):
        rig.submit()
    assert rig.store.jobs.in_states(["queued"]) == [job_id]


@pytest.mark.parametrize(
    ("version", "is_refused"), [("6.0.16", True), ("5.0.7", True), ("6.2.5", False)]
)
def test_a_server_that_is_too_old_is_refused(new_redis, monkeypatch, version, is_refused):
    # No such server can be installed, so the script is told that version as one would tell it.
    info = f"function() return 'redis_version:{version}\\r\\n' end"
    source = f"local redis = {{call = redis.call, pcall = {info}}}\n{scripts.load('open')}"
    monkeypatch.setattr(scripts, "load", lambda _: source)
    server = new_redis()
    refusal = pytest.raises(BrokerError, match=f"is version {version}, and vramq needs 6.2")
    with (
        contextlib.closing(Store(server.url)) as store,
        refusal if is_refused else contextlib.nullcontext(),
    ):
        store.connection.open()
    assert server.client.exists(keys.META) == (not is_refused)


def test_an_interrupted_command_leaves_its_reply_to_no_other(store, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    store.connection.open()
    with monkeypatch.context() as patch:
        patch.setattr(redis.Redis, "parse_response", interrupt)
        with pytest.raises(KeyboardInterrupt):
            store.connection.command("BLPOP", keys.NOTHING, 0.2)
    assert store.connection.command("ECHO", "own") == "own"
