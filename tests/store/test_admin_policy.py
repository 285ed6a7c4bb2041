"""The admin's policy and reservations, as the service applies them."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from tests.support import builders
from tests.support.rig import Rig
from vramq.broker.errors import AccessError, InputError
from vramq.broker.host import accounts
from vramq.broker.model.attempts import Findings
from vramq.broker.model.hosts import Reading
from vramq.broker.model.specs import Spec
from vramq.broker.model.states import STATES
from vramq.broker.store import keys
from vramq.broker.store.members import Report
from vramq.scheduler import planner
from vramq.service import Service, changes, wire
from vramq.service.models import JobFilter, Principal, Selection, Update
from vramq.submission.job_requests import RequestBuilder
from vramq.views.why import describe_wait

HOUR = timedelta(hours=1)
UIDS = {"ada": 58001, "bob": 58002, "eve": 58004}


@pytest.fixture(autouse=True)
def _accounts(monkeypatch):
    known = {name: SimpleNamespace(pw_name=name, pw_uid=uid) for name, uid in UIDS.items()}
    monkeypatch.setattr(accounts, "find", known.get)


def lab(store, **settings):
    rig = Rig(store, **settings)
    rig.join(cards=[24, 24])
    rig.leader.look(afresh=True)
    people = (Principal(name, name == "eve", uid=uid) for name, uid in UIDS.items())
    return rig, *(Service(store, principal) for principal in people)


def submit(service, **options):
    return service.submit(RequestBuilder().build(["true"], options)).receipts[0].id


@pytest.mark.parametrize(
    ("settings", "asked", "limit_s"),
    [
        ({}, None, None),
        ({"default_time": "1h"}, None, 3600),
        ({"default_time": "1h"}, "9d", 9 * 86400),
        ({"max_time": "2h"}, None, 7200),
        ({"default_time": "1h", "max_time": "2h"}, "2h", 7200),
    ],
)
def test_the_time_limit_reaches_both_the_planner_and_the_supervisor(
    store, settings, asked, limit_s
):
    _, ada, *_ = lab(store, **settings)
    job = ada.details(submit(ada, time=asked))
    assert job.job.shape.request.time_s == job.spec.time_s == limit_s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "3h", "force": True}, "at most 2h00m"),
        ({"priority": 4}, "at most 2"),
        ({"grace": "2h"}, "at most 1h"),
        ({"array": "0-3"}, "limit of 3"),
    ],
)
def test_a_user_cannot_pass_a_limit_and_an_admin_can(store, options, message):
    _, ada, _, eve = lab(store, max_time="2h", max_priority=2, max_queued_per_owner=3)
    with pytest.raises(InputError, match=message):
        submit(ada, **options)
    assert store.jobs.last_id() == 0
    assert submit(eve, **options) == 1


def test_update_and_retry_keep_to_the_limits(store):
    _, ada, bob, eve = lab(store, max_priority=2, max_queued_per_owner=1)
    first = Selection([str(submit(ada))])
    assert ada.get(1).priority == 2
    with pytest.raises(InputError, match="max_priority"):
        ada.update(first, Update.parse({"priority": 3}))
    eve.update(first, Update.parse({"priority": 5}))
    ada.cancel(first)
    submit(ada)
    submit(bob)
    with pytest.raises(InputError, match="has 1 queued job, and 1 more"):
        ada.retry(first)
    assert [(e.user, e.action) for e in eve.audit()] == [("eve", "gave priority 5 to job 1 of ada")]


def test_a_repeat_of_an_accepted_submission_is_not_refused_for_the_jobs_that_it_queued(store):
    _, ada, bob, _ = lab(store, max_queued_per_owner=1)
    requests = RequestBuilder().build(["true"], {})
    assert ada.submit(requests, "id") == ada.submit(requests, "id")
    assert bob.submit(requests, "id").receipts[0].id == 2


def test_a_request_that_lies_is_corrected_or_refused():
    [honest] = RequestBuilder().build(["true"], {"time": "1m"})
    lying = Spec(**honest.spec.model_dump(), time_s=None, grace_s=1e9, tasks=9)
    [job] = builders.as_jobs(wire.Batch.of([honest._replace(spec=lying)]).requests())
    assert (job.spec.time_s, job.spec.grace_s, job.spec.tasks) == (60, 30, None)
    for lie in ({"priority": 9}, {"gpus": -1}, {"mem": -5}, {"owner": "a\nb"}, {"time": 0.0}):
        options = type(honest.options)(**lie)
        with pytest.raises(InputError, match=next(iter(lie))):
            wire.Batch.of([honest._replace(options=options)]).requests()


def test_sizes_are_learned_for_each_owner(store):
    _, ada, bob, _ = lab(store)
    kinds = {service.get(submit(service, vram="auto")).shape.kind for service in (ada, bob)}
    assert kinds == {f"{name}: {os.getcwd()}: true" for name in ("ada", "bob")}


def test_reserved_cards_take_only_their_owners_jobs_and_those_that_end_in_time(store):
    rig, ada, bob, eve = lab(store)
    eve.reserve("a", "ada", 3 * HOUR, HOUR)
    endless, long, short = (submit(bob, time=time) for time in (None, "2h", "30m"))
    hers = submit(ada)
    assert [placement.job for placement in rig.plan()] == [short, hers]
    ada.cancel(Selection([str(hers)]))
    for job in (endless, long):
        why = describe_wait(bob.explain(job))
        assert "a:0,1 is reserved for ada from" in " ".join(why["reasons"])
    until_at = bob.reservations()[0].reservation.until_at
    assert bob.explain(long).forecast.explanation.start.at == pytest.approx(until_at / 1000, abs=1)
    eve.unreserve(1)
    assert [placement.job for placement in rig.plan()] == [endless, long]
    assert bob.reservations() == []


def test_a_reservation_names_the_jobs_in_its_way_and_refuses_an_overlap(store):
    rig, _, bob, eve = lab(store)
    job = submit(bob)
    rig.start(job)
    assert eve.reserve("a:0", "ada", 2 * HOUR).in_the_way == [job]
    assert eve.reserve("a:1", "ada", 2 * HOUR).in_the_way == []
    assert eve.reserve("a", "bob", 4 * HOUR, 3 * HOUR).reservation.id == 3
    with pytest.raises(InputError, match="Reservation 1 has some of those cards"):
        eve.reserve("a:0", "bob", 3 * HOUR, HOUR)
    with pytest.raises(InputError, match="must come after --begin"):
        eve.reserve("a:0", "bob", HOUR, 9 * HOUR)
    with pytest.raises(InputError, match="no account named 'adda'"):
        eve.reserve("a:0", "adda", HOUR)


@pytest.mark.parametrize(
    ("params", "group", "message"),
    [({}, None, "Give it a group"), ({"a": "x" * (129 << 10)}, "g", "128 KiB")],
)
def test_parameters_that_the_store_could_not_take_are_refused(params, group, message):
    [request] = RequestBuilder().build(["true"], {"group": group})
    with pytest.raises(InputError, match=message):
        wire.Batch.of([request._replace(params=params)]).requests()


def test_a_chunk_that_cannot_be_admitted_is_dropped_and_reported(store):
    store.connection.command("HSET", keys.STAGED + "token", 2, "damaged", "left", 1, "next", 2)
    store.connection.command("SADD", keys.ADMITTING, "token")
    assert store.submissions.admit_leftovers()
    assert not store.submissions.admit_leftovers()
    assert "submission" in store.internal_errors.recent()[0]
    store.connection.command("DEL", keys.INTERNAL_ERRORS)


def test_parts_cannot_pass_the_limit_on_queued_jobs(store):
    _, ada, _, _ = lab(store, max_queued_per_owner=1000)
    delayed, plain = (
        RequestBuilder().build(["true"], {"array": "1-600"} | more)
        for more in ({"begin": "1h"}, {})
    )
    chunks = {name: ada.stage(name, delayed, 0).chunks for name in ("first", "second")}
    with pytest.raises(InputError, match="sent before, with other jobs"):
        ada.stage("first", plain, 0)
    ada.submit([], "first", chunks["first"])
    with pytest.raises(InputError, match="has 600 queued jobs, and 600 more"):
        ada.submit([], "second", chunks["second"])
    ada.discard("second")
    assert len(ada.admit("first", 0, chunks["first"])) == store.jobs.last_id() == 600
    assert store.connection.command("KEYS", "vramq:parts:*") == []


@pytest.mark.parametrize(
    ("default", "options", "expected"),
    [
        ("8G", {}, (8192, False)),
        ("auto", {}, (None, True)),
        ("auto", {"vram": "2G"}, (2048, False)),
        ("auto", {"vram": "whole"}, (None, False)),
        ("8G", {"gpus": 0}, (None, False)),
        ("8G", {"shard_layers": 2, "model_size": "4G"}, (None, False)),
    ],
)
def test_default_vram_is_for_gpu_jobs_that_name_no_size(store, default, options, expected):
    _, ada, *_ = lab(store, default_vram=default)
    request = ada.get(submit(ada, **options)).shape.request
    assert (request.vram_mb, request.auto) == expected


def test_default_vram_applies_when_a_cpu_job_is_given_a_gpu(store):
    _, ada, *_ = lab(store, default_vram="8G")
    job = submit(ada, gpus=0)
    ada.update(Selection([str(job)]), Update.parse({"gpus": 1}))
    assert ada.get(job).shape.request.vram_mb == 8192


def test_one_person_can_have_a_cap_of_their_own(store):
    caps = {"ada": {"max_gpus_per_owner": 2}}
    rig, ada, bob, _ = lab(store, max_gpus_per_owner=1, owner_caps=caps)
    with pytest.raises(InputError, match="over the cap of 1"):
        submit(bob, gpus=2)
    rig.join("b", cards=[24] * 4)
    owners = {submit(each): each.principal.name for each in (ada, bob) for _ in range(3)}
    placements = planner.plan(store.cluster_state.current()).placements
    assert sorted(owners[each.job] for each in placements) == ["ada", "ada", "bob"]


@pytest.mark.parametrize(("max_priority", "first"), [(None, 2), (5, 2), (3, 1)])
def test_a_deadline_is_no_way_round_max_priority(store, max_priority, first):
    _, ada, bob, _ = lab(store, max_priority=max_priority)
    submit(ada, gpus=2, time="1h")
    submit(bob, gpus=2, time="2h", deadline="3h")
    assert [each.job for each in planner.plan(store.cluster_state.current()).placements] == [first]


def test_an_owner_cannot_undo_an_admins_hold_or_cancel(store):
    rig, ada, _, admin = lab(store)
    held, cancelled = (Selection([str(submit(ada))]) for _ in range(2))
    admin.hold(held)
    admin.cancel(cancelled)
    ada.hold(held)
    assert rig.job(1).info().reason == "held by the admin eve"
    assert (ada.release(held).refused, ada.retry(cancelled).refused) == ({1: "bound"}, {2: "bound"})
    ada.cancel(held)
    assert ada.retry(held).refused == {1: "bound"}

    assert admin.retry(cancelled).changed == [2]
    ada.hold(cancelled)
    assert ada.release(cancelled).changed == [2]


def test_a_removed_host_leaves_only_its_usage_and_its_jobs_can_move(store):
    rig, ada, _, admin = lab(store)
    rig.join("b")
    job = submit(ada, host="b")
    rig.start(job)
    admin.drain("b:0", "fan")
    admin.reserve("b", "ada", HOUR)
    with pytest.raises(InputError, match="b is live"):
        admin.remove_host("b")

    store.hosts.leave(rig.host_id("b"), away=True)
    assert admin.remove_host("b") == 1
    assert ([host.name for host in ada.hosts()], ada.reservations()) == (["a"], [])
    assert not [key for key in rig.command("KEYS", "*") if key.endswith((":b", "@b"))]
    assert [*ada.usage(None, None, "host")] == ["b"]
    with pytest.raises(InputError, match="No host is named 'b'"):
        submit(ada, host="b")

    ada.update(Selection([str(job)]), Update.parse({"host": "any"}))
    assert rig.start(job).host == "a"


def test_a_removed_host_that_returns_stops_the_job_that_went_on_without_it(store):
    rig, ada, _, admin = lab(store)
    member = rig.start(submit(ada, on_lost="requeue"))
    rig.silence()
    admin.remove_host("a")
    rig.join()
    assert store.members.report(rig.host_id(), member.token, Report()).stop == "superseded"


def test_an_admins_hold_outlasts_the_return_of_a_lost_jobs_host(store):
    rig, ada, _, admin = lab(store)
    job = submit(ada, on_lost="requeue")
    rig.start(job)
    rig.silence()
    admin.hold(Selection([str(job)]))
    rig.beat()
    assert (rig.job(job).held, rig.member(job).stop) == (True, "superseded")


def test_an_admins_cancel_binds_a_job_that_its_owner_had_cancelled(store):
    _, ada, _, admin = lab(store)
    job = Selection([str(submit(ada))])
    ada.cancel(job)
    admin.cancel(job)
    assert ada.retry(job).refused == {1: "bound"}


def test_a_reservation_for_a_group_follows_who_is_in_it(store, monkeypatch):
    rig, ada, bob, eve = lab(store)
    groups = {"@vision": ["ada"]}
    monkeypatch.setattr(accounts, "members_of", lambda entry, _: groups.get(entry))
    with pytest.raises(InputError, match="no group named 'nobody'"):
        eve.reserve("a", "@nobody", HOUR)
    eve.reserve("a", "@vision", HOUR)
    theirs, ours = submit(bob), submit(ada)
    assert [each.job for each in rig.plan()] == [ours]
    for members, started in ((None, [ours]), ([], []), (["bob"], [theirs])):
        groups["@vision"] = members
        store.hosts.refresh_groups("a", list)
        assert [each.job for each in rig.plan()] == started


def note_idle(rig, job, idle):
    findings = {rig.member(job).token: Findings(idle=idle)}
    rig.store.hosts.heartbeat(rig.host_id(), Reading(), findings=findings)


def test_an_idle_job_is_stopped_only_after_its_warning_and_for_a_job_that_needs_its_card(rig):
    idle, member = rig.run(vram="20G", priority=5, retries=3)
    note_idle(rig, idle, "overdue")
    small = rig.submit(vram="2G")
    rig.place()
    assert [rig.job(id).state for id in (idle, small)] == ["running", "starting"]

    waiting = rig.submit(vram="8G", priority=1)
    stale = rig.whole_plan()
    note_idle(rig, idle, "warned")
    rig.leader.commit([], stale.preemptions)
    rig.place()
    assert (len(stale.preemptions), rig.job(idle).info().reason) == (1, "past idle_limit")
    note_idle(rig, idle, "overdue")
    rig.place()
    rig.finish(member, "stopped", 143)
    assert (rig.job(idle).state, rig.job(idle).reason) == (
        "timed_out",
        f"its cards were idle past idle_limit, and job {waiting} needed them",
    )


@pytest.mark.parametrize("sees", ["nothing", "names", "logs"])
def test_colleagues_see_what_the_policy_shows_and_never_an_environment(store, monkeypatch, sees):
    rig, ada, bob, _ = lab(store)
    bob.principal = bob.principal._replace(sees=sees)
    monkeypatch.setenv("CAPTURED", "s3cr3t")
    job = submit(ada, name="net", group="nets", env="KEY=s3cr3t")
    member = rig.start(job)
    rig.finish(member, report=Report(figures='{"loss": 1}'), tail=b"output")

    def allowed(ask):
        try:
            return ask()
        except AccessError:
            return None

    details = bob.details(job)
    parts = allowed(lambda: list(bob.log_parts(job)))
    of_names = [
        details.job.name == "net",
        bool(bob.list_jobs(JobFilter(name="net")).jobs),
        bool(allowed(lambda: bob.list_jobs(JobFilter(owner="ada", group="nets")))),
    ]
    of_logs = [
        details.spec.command == ["true"],
        details.job.figures == {"loss": 1},
        bool(parts),
        bool(allowed(lambda: bob.results("nets", "ada"))),
    ]
    assert (of_names, of_logs) == ([sees != "nothing"] * 3, [sees == "logs"] * 4)
    assert not any(secret in repr([details, parts]) for secret in ("s3cr3t", member.token))
    for refused in (lambda: bob.result(job), lambda: bob.remove(Selection([], "nets", "ada"))):
        with pytest.raises(AccessError):
            refused()


def test_a_removed_user_leaves_only_their_usage(store, monkeypatch):
    monkeypatch.setattr(changes, "_REMOVAL_TIMEOUT_S", 0)
    rig, ada, bob, eve = lab(store)
    ended, running = submit(bob, key="k"), submit(bob, group="g")
    rig.finish(rig.start(ended))
    member = rig.start(running)
    submit(bob, hold=True), bob.create_token()
    eve.reserve("a:0", "bob", HOUR)
    kept = submit(ada, hold=True)

    assert eve.remove_user("bob") == ([running], [], [], [])
    rig.finish(member, "stopped", 143)
    assert not any(eve.remove_user("bob"))
    assert (store.jobs.in_states(STATES), eve.usage(None)["bob"].jobs) == ([kept], 2)
    hashes = [key for key in rig.command("KEYS", "*") if rig.command("TYPE", key) == "hash"]
    assert [key for key in hashes if "bob" in key + str(rig.command("HGETALL", key))] == [
        keys.USAGE_ROWS
    ]
