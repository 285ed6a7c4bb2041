import pytest

from tests.support import builders
from tests.support.builders import new_job
from tests.support.processes import until
from vramq.broker.errors import BrokerError, OutageError
from vramq.broker.store import keys
from vramq.broker.store.submissions import job_row
from vramq.client.job_requests import RequestBuilder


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
    assert store.jobs.counts()["queued"] == 2400


def test_a_submitter_that_dies_before_the_commit_queues_nothing(store, monkeypatch):
    tamper(store, monkeypatch, die_at("submit"))
    with pytest.raises(KeyboardInterrupt):
        store.submissions.submit([new_job()] * 2400)
    assert not store.submissions.admit_leftovers()
    assert store.jobs.counts()["queued"] == 0
    [staged] = store.connection.command("KEYS", keys.STAGED + "*")
    assert store.connection.command("TTL", staged) > 0


@pytest.mark.parametrize("release", [keys.ADMITTING, keys.OLD_ADMITTING])
def test_a_submitter_that_dies_after_the_commit_queues_everything(store, monkeypatch, release):
    tamper(store, monkeypatch, die_at("admit"))
    with pytest.raises(KeyboardInterrupt):
        store.submissions.submit([new_job()] * 2400)
    monkeypatch.undo()
    # The first release's scheduler would admit a chunk without its copies.
    assert not store.connection.command("EXISTS", "vramq:admitting")
    store.connection.command("RENAME", keys.ADMITTING, release)
    while store.submissions.admit_leftovers():
        pass
    assert store.jobs.counts()["queued"] == 2400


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
    assert store.jobs.last_of(jobs[0].shape.owner) == together[-1]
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
