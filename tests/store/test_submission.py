import pytest

from broker.errors import BrokerError, OutageError
from broker.store import keys
from tests.support.builders import new_job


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
    assert [r.id for r in store.submissions.submit([new_job()] * 600)] == list(range(1, 601))
    assert store.jobs.counts()["queued"] == 600


def test_a_submitter_that_dies_before_the_commit_queues_nothing(store, monkeypatch):
    tamper(store, monkeypatch, die_at("submit"))
    with pytest.raises(KeyboardInterrupt):
        store.submissions.submit([new_job()] * 600)
    assert not store.submissions.admit_leftovers()
    assert store.jobs.counts()["queued"] == 0
    [staged] = store.connection.command("KEYS", keys.STAGED + "*")
    assert store.connection.command("TTL", staged) > 0


def test_a_submitter_that_dies_after_the_commit_queues_everything(store, monkeypatch):
    tamper(store, monkeypatch, die_at("admit"))
    with pytest.raises(KeyboardInterrupt):
        store.submissions.submit([new_job()] * 600)
    monkeypatch.undo()
    while store.submissions.admit_leftovers():
        pass
    assert store.jobs.counts()["queued"] == 600


def test_a_missing_chunk_queues_nothing(store, monkeypatch):
    tamper(store, monkeypatch, lambda name, call: None if name == "stage" else call())
    with pytest.raises(BrokerError, match="Submit it again"):
        store.submissions.submit([new_job()] * 600)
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
