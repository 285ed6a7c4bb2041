import contextlib
import json

import pytest

from tests.support import builders
from tests.support.builders import new_job
from tests.support.clocks import DAY
from tests.support.processes import until
from tests.support.rig import Rig
from vramq.broker.errors import BrokerError, OutageError, RefusalError
from vramq.broker.model.jobs import Owner
from vramq.broker.store import Store, keys
from vramq.broker.store.submissions import job_row
from vramq.service.models import JobFilter, Selection
from vramq.submission.job_requests import RequestBuilder


def tamper(store, monkeypatch, change):
    """Passes each script call through `change(name, call)`."""
    real = store.connection.script
    monkeypatch.setattr(
        store.connection, "script", lambda name, *args: change(name, lambda: real(name, *args))
    )


def die_at(step):
    def change(name, call):
        if name == step:
            raise KeyboardInterrupt
        return call()

    return change


def test_ids_follow_the_order_of_submission(store):
    receipts = store.submissions.submit([new_job(name=f"n{n}") for n in range(600)])
    assert [receipt.id for receipt in receipts] == list(range(1, 601))
    assert store.jobs.get(600).name == "n599"


def test_a_script_whose_reply_was_lost_queues_nothing_twice(store, monkeypatch):
    calls = []

    def lose_every_other_reply(name, call):
        calls.append(call())
        if len(calls) % 2:
            raise OutageError("reply lost")
        return calls[-1]

    tamper(store, monkeypatch, lose_every_other_reply)
    assert [r.id for r in store.submissions.submit([new_job()] * 2400)] == list(range(1, 2401))
    monkeypatch.undo()
    assert store.jobs.counts()["queued"] == 2400


def test_a_submitter_that_dies_before_the_commit_queues_nothing(store, monkeypatch):
    tamper(store, monkeypatch, die_at("submit"))
    with pytest.raises(KeyboardInterrupt):
        store.submissions.submit([new_job()] * 2400)
    monkeypatch.undo()
    assert not store.submissions.admit_leftovers()
    assert store.jobs.counts()["queued"] == 0
    assert len(store.connection.command("KEYS", keys.STAGED + "*")) == 1
    Rig(store).pass_uptime(3601)
    assert store.connection.command("KEYS", keys.STAGED + "*") == []


def die_after_the_commit(store, monkeypatch, jobs):
    with monkeypatch.context() as patch:
        tamper(store, patch, die_at("admit"))
        with pytest.raises(KeyboardInterrupt):
            store.submissions.submit(jobs)


def test_a_submitter_that_dies_after_the_commit_queues_everything(store, monkeypatch):
    die_after_the_commit(store, monkeypatch, [new_job()] * 2400)
    while store.submissions.admit_leftovers():
        pass
    assert store.jobs.counts()["queued"] == 2400


def test_all_that_a_commit_refers_to_lasts_until_its_jobs_are_created(rig, monkeypatch):
    large = [json.dumps({"N": str(n) * 200_000}) for n in range(2)]
    jobs = builders.new_jobs(["true"], array="1-1500", vram="1G")
    jobs = [job._replace(environment=large[n >= 1200]) for n, job in enumerate(jobs)]
    die_after_the_commit(rig.store, monkeypatch, jobs)
    rig.pass_uptime(DAY)
    rig.store.submissions.admit_all_of(jobs[0].shape.owner)
    assert {job.first_id for job in rig.store.jobs.get_all(range(1, 1501))} == {1}
    digests = rig.store.reports.fields([1, 1500], "environment")
    assert [rig.store.jobs.blob(digest) for _, digest in digests] == large


def test_a_submission_that_paused_for_too_long_is_refused(rig):
    large = new_job()._replace(environment=json.dumps({"N": "x" * 200_000}))
    chunks = rig.store.submissions.stage([large], "token", 0)
    rig.pass_uptime(3601)
    with pytest.raises(BrokerError, match="Submit it again"):
        rig.store.submissions.stage([new_job()], "token", chunks)
    with pytest.raises(BrokerError, match="Submit it again"):
        rig.store.submissions.submit([], "token", chunks)
    assert rig.store.jobs.last_id() == 0


COVERS = {
    "cancel --group": lambda service: service.cancel(Selection(group="g")).changed,
    "cancel --all": lambda service: service.cancel(Selection(is_all=True)).changed,
    "a range": lambda service: service.select(Selection(["1-2400"])),
    "ls --mine": lambda service: service.list_jobs(JobFilter(mine=True)).jobs,
    "--after-any": lambda service: (
        service.details(
            service.submit(RequestBuilder().build(["true"], {"after_any": "g"})).receipts[0].id
        ).dependencies.after_any
    ),
}


@pytest.mark.parametrize("covered", COVERS.values(), ids=COVERS)
def test_a_sweep_is_whole_from_its_commit_on(store, monkeypatch, covered):
    die_after_the_commit(store, monkeypatch, [new_job(group="g")] * 2400)
    assert len(covered(builders.service(store))) == 2400


@pytest.mark.parametrize("room_kb", [50, 3000], ids=["while staged", "once created"])
def test_a_sweep_that_would_pass_maxmemory_queues_nothing(new_redis, room_kb):
    server = new_redis()
    with contextlib.closing(Store(server.url)) as store:
        store.submissions.submit([new_job()] * 1200)
        store.connection.script("discard", "to load the script")
        used = server.client.info("memory")["used_memory"]
        server.client.config_set("maxmemory", used + room_kb * 1024)
        with pytest.raises(RefusalError, match="memory"):
            store.submissions.submit([new_job()] * 4000)
        assert (store.jobs.last_id(), server.client.keys(keys.STAGED + "*")) == (1200, [])


def test_over_maxmemory_accepted_jobs_are_listed_run_and_cancelled(new_redis):
    server = new_redis()
    with contextlib.closing(Store(server.url)) as store:
        rig, service = Rig(store), builders.service(store)
        rig.join()
        first, second = rig.submit(), rig.submit()
        server.client.config_set("maxmemory", 1)
        with pytest.raises(RefusalError, match="refuses writes"):
            rig.submit()
        rig.finish(rig.start(first))
        assert service.cancel(Selection([str(second)])).changed == [second]
        listed = service.list_jobs(JobFilter(fold_sweeps=True, recent_only=True)).jobs
        assert [job.state for job in listed] == ["complete", "cancelled"]


def test_a_missing_chunk_queues_nothing(store, monkeypatch):
    tamper(store, monkeypatch, lambda name, call: None if name == "stage" else call())
    with pytest.raises(BrokerError, match="Submit it again"):
        store.submissions.submit([new_job()] * 2400)
    assert store.jobs.counts()["queued"] == 0


def test_a_key_is_the_owners_own(store):
    jobs = [new_job(key="k", owner=owner) for owner in ("ada", "ada", "bob")]
    assert store.submissions.submit(jobs) == [(1, False), (1, True), (2, False)]
    assert store.submissions.submit(jobs[:1]) == [(1, True)]


def test_an_environment_is_stored_once(store, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    for size in ("1G", "2G", "3G"):
        store.submissions.submit([new_job(vram=size)])
    store.connection.command("CONFIG", "SET", "rdbcompression", "no")
    names = store.connection.command("KEYS", "*")
    assert sum("hunter2" in store.connection.command("DUMP", name) for name in names) == 1
    assert all(name.startswith("vramq:") for name in names)


@pytest.mark.parametrize(
    "options",
    [{}, {"group": "g"}, {"array": "0-0"}, {"deadline": "1h"}, {"begin": "1h"}],
)
def test_like_jobs_are_stored_as_if_each_came_alone(store, options):
    """The fixture checks the indexes."""

    def row(job_id):
        fields = store.connection.command("HGETALL", f"{keys.JOB}{job_id}")
        return {k: v for k, v in fields.items() if not k.endswith(("_at", "deadline", "first_id"))}

    given = options | ({"group": "g"} if "array" in options else {})
    each = [{"command": ["true", n], **given} for n in range(3)]
    jobs = builders.as_jobs(RequestBuilder().build_each(each))
    together = [receipt.id for receipt in store.submissions.submit(jobs)]
    assert store.jobs.last_of(Owner(jobs[0].shape.owner)) == together[-1]
    alone = [store.submissions.submit([job])[0].id for job in jobs]
    assert [*map(row, together)] == [*map(row, alone)]
    assert [*map(store.jobs.spec, together)] == [*map(store.jobs.spec, alone)]


@pytest.mark.parametrize(
    "options",
    [
        {"env": {"A": "b"}},
        {"priority": 5},
        {"name": "other"},
        {"vram": "2G"},
        {"prepare": "true"},
        {"no_env": True},
        {"key": "k"},
        {"begin": "1h"},
        {"deadline": "1h"},
    ],
)
def test_a_job_keeps_the_options_that_its_neighbour_lacks(store, options):
    jobs = builders.as_jobs(
        RequestBuilder().build_each([{"command": "true"}, {"command": "true", **options}])
    )
    store.submissions.submit(jobs)
    stored = store.connection.command("HGETALL", f"{keys.JOB}2")
    row = job_row(jobs[1])
    assert stored.items() >= {name: str(value) for name, value in row["fields"].items()}.items()
    assert ("begin_at" in stored, "deadline" in stored, "environment" in stored) == (
        "begin" in options,
        "deadline" in options,
        "no_env" not in options,
    )
    assert (store.jobs.spec(2), store.jobs.get(2).shape) == (jobs[1].spec, jobs[1].shape)


def test_each_copy_has_its_own_parameters_and_event(store):
    store.submissions.submit([new_job()])
    cursor = store.events.cursor()
    store.submissions.submit(builders.new_jobs(["echo", "{index}"], array="7-9"))
    assert [store.jobs.get(id).params for id in (2, 3, 4)] == [{"index": n} for n in "789"]
    assert store.jobs.spec(4).command == ["echo", "9"]
    assert cursor.read() == {2: "queued", 3: "queued", 4: "queued"}


@pytest.mark.parametrize("text", ["plain", "é", "\udc80"])
def test_any_bytes_survive_in_a_spec(store, text):
    store.submissions.submit([new_job(["echo", text], env={text: text})])
    assert (store.jobs.spec(1).command[1], store.jobs.spec(1).env) == (text, {text: text})


def test_arguments_that_are_not_finite_survive(store):
    store.submissions.submit([builders.new_call("m:f", float("inf"), 2**80)])
    assert store.jobs.spec(1).call.args == [float("inf"), 2**80]


@pytest.mark.parametrize("text", ["e", "é"])
def test_a_calls_dicts_keep_their_order(store, text):
    store.submissions.submit([builders.new_call("m:f", {"b": 1, "a": text})])
    assert list(store.jobs.spec(1).call.args[0]) == ["b", "a"]


@pytest.mark.parametrize("again", [[2], [1, 3]])
def test_the_planner_sees_each_jobs_own_wait(store, again):
    store.submissions.submit([new_job()] * 3)
    jobs = store.jobs.get_all(again)
    store.control.hold(jobs)
    until(lambda: store.connection.now() > jobs[0].submitted_at)
    store.control.release(jobs)
    [ready] = store.cluster_state.current().ready_sets
    assert [h.id for h in ready.heads if h.since > jobs[0].submitted_at / 1000] == again


def test_a_sweeps_range_leaves_out_the_other_jobs_of_its_group(store):
    single = builders.new_jobs(["true"], group="g")
    store.submissions.submit(
        [*single, *builders.new_jobs(["true"], group="g", array="1-3"), *single]
    )
    [sweep] = store.jobs.sweeps()
    assert (sweep.first.id, sweep.last_id, sweep.counts) == (2, 4, {"queued": 3})
