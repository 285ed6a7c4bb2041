"""The migration from format 1, on the store that release 0.3.0 recorded in shared mode."""

import contextlib
import gzip
import itertools
import json
import subprocess

import pytest

from tests.formats import samples
from tests.support import invariants
from tests.support.rig import Rig
from vramq.broker.errors import Error, OlderFormatError
from vramq.broker.host import disk
from vramq.broker.host.home import Home
from vramq.broker.model.states import FINAL_STATES
from vramq.broker.model.usage import Totals
from vramq.broker.store import Store, keys, migration
from vramq.broker.store.connection import Connection
from vramq.broker.store.migration import to_format_2

DUMP = json.loads(gzip.decompress((samples.FOLDER / "0.3.0-shared/store.json.gz").read_bytes()))
# These hold times, or what only the next call or leader reads.
PASSING = (keys.ANSWER, keys.EVENTS, keys.EXPIRING, keys.META, keys.RECEIPT)
READS = {"GET", "HGET", "HGETALL", "MGET", "PTTL", "SMEMBERS", "TIME", "TYPE", "ZRANGE"}


class Killed(BaseException):
    pass


@pytest.fixture
def server(_shared_redis):
    _shared_redis.client.flushall()
    samples.write_keys(_shared_redis.client, DUMP)
    return _shared_redis


@pytest.fixture
def migrate(server, tmp_path):
    def migrate():
        said = []
        migration.migrate(server.url, Home(tmp_path), said.append)
        return said

    return migrate


def contents(client):
    readers = {
        "string": client.get,
        "hash": lambda key: client.hgetall(key) | {"submitted_at": "", "begin_at": ""},
        "set": client.smembers,
        "zset": lambda key: sorted(client.zrange(key, 0, -1)),
        "list": lambda key: client.lrange(key, 0, -1),
        "stream": client.xrange,
    }
    lasting = (key for key in client.scan_iter(count=10_000) if not key.startswith(PASSING))
    return {key: readers[client.type(key)](key) for key in lasting}


def test_only_the_migration_opens_an_older_store_and_it_runs_once(server, migrate):
    with contextlib.closing(Store(server.url)) as store:
        with pytest.raises(OlderFormatError, match="Run `vramq up` to migrate it"):
            store.jobs.counts()
        assert migrate()[-1].startswith("The store is migrated.")
        invariants.check(store)
        assert {(host.status, host.reason) for host in store.hosts.all()} == {
            ("offline", "waits for its upgrade")
        }
        fields = store.reports.fields(store.jobs.in_states(["queued", "running"]), "on_lost", "uid")
        assert {(on_lost, bool(uid)) for _, on_lost, uid in fields} == {("wait", True)}
    assert (migrate(), server.client.hget(keys.META, "format")) == ([], "2")


@pytest.mark.slow
def test_a_kill_before_any_write_changes_nothing_in_the_end(server, migrate, monkeypatch):
    monkeypatch.setattr(to_format_2, "_JOBS_PER_BATCH", 15)
    migrate()
    whole = contents(server.client)
    calls = itertools.count()

    def killing(method, is_write):
        real = getattr(Connection, method)

        def call(connection, first, *rest, **options):
            if is_write(first) and next(calls) == fatal:
                raise Killed
            return real(connection, first, *rest, **options)

        monkeypatch.setattr(Connection, method, call)

    killing("command", lambda name: name not in READS)
    killing("commands", lambda batch: batch and batch[0][0] not in READS)
    killing("_evaluate", lambda _: True)
    for fatal in itertools.count():
        server.client.flushall()
        samples.write_keys(server.client, DUMP)
        calls = itertools.count()
        try:
            migrate()
            break
        except Killed:
            # The lease of a killed migration would only make the test wait.
            server.client.delete(keys.LEASE)
            migrate()
        assert contents(server.client) == whole, f"after a kill at call {fatal}"
    assert fatal > 30


def test_the_copy_gives_the_earlier_release_its_store_back(server, migrate, tmp_path):
    before = contents(server.client)
    migrate()
    [copy] = (tmp_path / "copies").iterdir()
    assert copy.stat().st_mode & 0o777 == 0o600
    server.client.flushall()
    with copy.open("rb") as file:
        load = ["redis-cli", "-s", server.folder / "socket", "--pipe"]
        subprocess.run(load, stdin=file, check=True, capture_output=True)
    before.pop(keys.LEASE, None)
    assert contents(server.client) == before
    assert server.client.hmget(keys.META, "format", "migration") == ["1", None]


def test_a_job_that_was_set_aside_still_says_why(server, migrate):
    [job_id] = server.client.zrange(keys.STATE + "queued", 0, 0)
    server.client.hset(keys.JOB + job_id, mapping={"held": 1, "fault": "its spec is gone"})
    migrate()
    with contextlib.closing(Store(server.url)) as store:
        assert store.jobs.get(int(job_id)).info().reason == "set aside, since its spec is gone"


def test_a_store_over_its_maxmemory_is_migrated(server, migrate):
    server.client.config_set("maxmemory", 1)
    try:
        migrate()
    finally:
        server.client.config_set("maxmemory", 0)
    with contextlib.closing(Store(server.url)) as store:
        invariants.check(store)


def test_sweeps_keep_the_times_at_which_they_ended(server, migrate):
    def ends():
        scored = server.client.zrange(keys.SWEEPS, 0, -1, withscores=True)
        return {name.partition("\n")[2]: score for name, score in scored}

    before = ends()
    migrate()
    assert min(before.values()) < float("inf")
    assert ends().items() >= before.items()


@pytest.mark.parametrize(("is_given_up", "state"), [(False, "running"), (True, "queued")])
def test_a_job_that_had_left_an_offline_host_waits_for_it(
    server, store, tmp_path, is_given_up, state
):
    rig = Rig(store)
    rig.join()
    job_id, _ = rig.run(on_lost="requeue")
    rig.silence()
    if is_given_up:
        store.hosts.give_up("a")
    attempt = json.loads(server.client.hget(f"{keys.JOB}{job_id}", "attempt:1"))
    del attempt["started_uptime"]
    attempt["members"][0].pop("given_up", None)
    server.client.hset(f"{keys.JOB}{job_id}", "attempt:1", json.dumps(attempt))
    server.client.hset(keys.META, "format", 1)
    migration.migrate(server.url, Home(tmp_path), print)
    assert (rig.job(job_id).state, rig.job(job_id).awaited_host == "a") == (state, not is_given_up)


def test_without_room_for_the_copy_nothing_changes(server, migrate, monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "write_what_fits", lambda fd, data: 0)
    with pytest.raises(Error, match="Cannot keep a copy of the store"):
        migrate()
    assert server.client.hmget(keys.META, "format", "migration") == ["1", None]
    assert [*(tmp_path / "copies").iterdir()] == []


def test_what_0_2_0_stored_otherwise_is_converted(server, store, tmp_path):
    rig, client = Rig(store), server.client
    rig.join()
    dated = rig.submit(vram="1G", deadline="9999-12-31T00:00Z")
    [name] = client.smembers(keys.READY_SETS)
    misnamed = name.replace("253402214400000", "2.534022144e+14")
    client.rename(keys.READY + name, keys.READY + misnamed)
    client.smove(keys.READY_SETS, "nowhere", name)
    client.sadd(keys.READY_SETS, misnamed)
    capped = [rig.submit(vram="1G", group="g", max_running=1) for _ in range(2)]
    rig.cancel(cancelled := rig.submit())
    client.hdel(f"{keys.JOB}{cancelled}", "cancelled_by")
    client.delete(keys.CAPS, keys.ENDED)
    client.hset(keys.META, "format", 1)

    migration.migrate(store.connection.url, Home(tmp_path), print)
    rig.join()
    rig.place()
    assert store.jobs.states([dated, *capped]) == ["starting", "starting", "queued"]
    assert (store.jobs.group_cap(rig.job(capped[1])), rig.job(cancelled).cancelled_by) == (1, "ada")


def test_usage_is_filled_from_the_jobs_on_record(server, migrate):
    migrate()
    with contextlib.closing(Store(server.url)) as store:
        ids = store.jobs.in_states(FINAL_STATES)
        held = [each for each in store.usage.holdings(ids, store.connection.now()) if each.end]
        totals = [(row, Totals(*values)) for _, row, values in store.usage.days(0, 10**6).totals]
    booked_gib_s = sum(each.booked_mb / 1024 * (each.end - each.start) / 1000 for each in held)
    assert sum(each.booked_gib_s for _, each in totals) == pytest.approx(booked_gib_s)
    assert sum(each.starts for _, each in totals) == len({each.job for each in held}) > 0
    assert "unknown" not in {row.model for row, _ in totals}
