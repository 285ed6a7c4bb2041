"""The service's own rules, and that all it takes and returns can travel as JSON."""

import typing

import pytest
from pydantic import ConfigDict, TypeAdapter

from vramq.broker.errors import InputError, OutageError, RateError
from vramq.service import Service
from vramq.service.models import JobFilter, JobRequest, Principal, Selection
from vramq.submission import sending
from vramq.submission.job_requests import RequestBuilder


def requests(**options):
    return RequestBuilder().build(["true"], options)


def through_json(value, annotation):
    adapter = TypeAdapter(list[annotation], config=ConfigDict(ser_json_inf_nan="constants"))
    text = adapter.dump_json([value])
    return text, adapter.dump_json(adapter.validate_json(text))


def test_a_job_belongs_to_its_submitter_and_only_an_admin_may_change_it_unasked(store):
    ada, bob = (Service(store, Principal(name)) for name in ("ada", "bob"))
    ada.submit(requests())
    assert ada.get(1).owner == "ada"
    for change in (bob.cancel, bob.hold, bob.release, bob.retry):
        with pytest.raises(InputError, match="belongs to 'ada'"):
            change(Selection(["1"]))
    assert Service(store, Principal("eve", is_admin=True)).cancel(Selection(["1"])).changed == [1]
    assert (ada.get(1).cancelled_by, ada.get(1).reason) == ("eve", "cancelled by eve")
    ada.retry(Selection(["1"]))
    assert ada.get(1).cancelled_by is None


@pytest.mark.parametrize(("owner", "is_kept"), [("ada", True), ("bob", False)])
def test_the_passwords_of_flower_and_mail_stay_with_their_owner(rig, monkeypatch, owner, is_kept):
    passwords = {"VRAMQ_FLOWER_PASSWORD": "hush", "vramq_smtp_url": "smtp://ada:hush@localhost"}
    for name, value in (passwords | {"VRAMQ_URL": "redis://:needed@localhost"}).items():
        monkeypatch.setenv(name, value)
    Service(rig.store, Principal("ada")).submit(requests(owner=owner))
    rig.place()
    environment = rig.claim(rig.member(1)).environment
    assert [name in environment for name in passwords] == [is_kept, is_kept]
    assert environment["VRAMQ_URL"] == "redis://:needed@localhost"


def test_requests_and_answers_survive_json(rig):
    rig.run(vram="20G")
    service = Service(rig.store, Principal("ada"))
    sweep = requests(array="0-1", group="g", vram="8G", deadline="1h", env={"A": "b"})
    sent, again = through_json(sweep, list[JobRequest])
    assert sent == again
    calls = [
        (service.submit, sweep),
        (service.preview, sweep),
        (service.list_jobs, JobFilter(fold_sweeps=True)),
        (service.details, 1),
        (service.explain, 3),
        (service.results, "g"),
        (service.usage, None),
        (service.overview,),
        (service.metrics,),
        (service.place, 2, "a"),
        (service.cancel, Selection(["2"])),
        (service.drain, "a:0", "fan"),
    ]
    for operation, *arguments in calls:
        annotation = typing.get_type_hints(operation)["return"]
        answered, again = through_json(operation(*arguments), annotation)
        assert answered == again, operation.__name__


def test_a_refusal_after_the_commit_says_that_the_jobs_may_be_queued(store, monkeypatch):
    def refuse(*_):
        raise RateError("Too many requests.")

    service = Service(store, Principal("ada"))
    monkeypatch.setattr(sending, "PART", 2)
    monkeypatch.setattr(service, "admit", refuse)
    with pytest.raises(OutageError, match="may have been accepted"):
        sending.submit(service, RequestBuilder().build(["true"], {"array": "1-3"}))
    while store.submissions.admit_leftovers():
        pass
    assert store.jobs.last_id() == 3
