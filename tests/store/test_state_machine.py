"""The Lua transitions in any order, with calls that are repeated or stale."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support import builders, invariants
from tests.support.rig import Rig
from vramq.broker.errors import InputError
from vramq.broker.model.attempts import Progress
from vramq.broker.model.specs import Dependencies
from vramq.broker.store import keys
from vramq.broker.store.job_changes import Change
from vramq.broker.store.members import Report
from vramq.client import calls
from vramq.service import Service
from vramq.service.models import Principal, Selection, Update
from vramq.service.warm_calls import process_job

HOSTS = st.sampled_from("ab")
# How far back to reach. Mostly the newest, so that jobs get somewhere.
AGES = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 7])
JOBS = st.fixed_dictionaries(
    {
        "vram": st.sampled_from(["8G", "16G", None]),
        "retries": st.integers(0, 1),
        "on_lost": st.sampled_from(["requeue", "requeue", "wait", "fail"]),
        "priority": st.sampled_from([3, 3, 5]),
        "preemptible": st.booleans(),
        "resumable": st.booleans(),
        "on_timeout": st.sampled_from([None, "requeue"]),
        "deadline": st.sampled_from([None, "2h"]),
        "nodes": st.sampled_from([1, 1, 2]),
        "max_running": st.sampled_from([None, 1, 2, 3]),
        "group": st.just("g"),
        "begin": st.sampled_from([None, None, None, "1h"]),
    }
)
OUTCOMES = st.sampled_from(
    [("exited", 0), ("exited", 3), ("lost", None), ("stopped", 143), ("time_limit", 143)]
)


def pick(items, age):
    return items[-1 - age % len(items)]


class Transitions(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        store.connection.command("FLUSHALL")
        store.connection.open()
        self.rig = Rig(store)
        self.ids, self.plans, self.members, self.views = [], [], [], []
        self.spools, self.successes, self.ended, self.cancelled = {}, set(), {}, set()
        self.calls, self.needs, self.cap, self.endings = [], {}, None, set()
        request, _ = calls.warm_request("json:dumps", {"vram": "8G"})
        self.warm_job = process_job(Principal.current(), request)

    @initialize(jobs=st.lists(JOBS, min_size=1, max_size=3))
    def begin(self, jobs):
        for name in "ab":
            self.rig.join(name)
        for options in jobs:
            self.submit(options)
        self.schedule(claim=True)

    @rule(options=JOBS)
    def submit(self, options):
        self.ids.append(self.rig.submit(**options))
        self.cap = options["max_running"] or self.cap

    @rule(options=JOBS, age=AGES, strict=st.booleans())
    def submit_after(self, options, age, strict):
        needed = [pick(self.ids, age)]
        needs = Dependencies(after=needed) if strict else Dependencies(after_any=needed)
        job = builders.new_job(**options)._replace(dependencies=needs)
        self.ids.append(self.rig.store.submissions.submit([job])[0].id)
        self.needs[self.ids[-1]], self.cap = needs, options["max_running"] or self.cap

    @rule()
    def fire_timers(self):
        self.rig.leader.look(afresh=True)
        self.rig.leader.fire_timers()

    @rule(times=st.integers(1, 3))
    def call(self, times):
        ids = [f"abc-{len(self.calls) + number}" for number in range(times)]
        self.calls += ids
        self.rig.store.calls.queue(self.warm_job, [(id, "[[], {}]") for id in ids], None)

    @precondition(lambda self: self.calls)
    @rule(age=AGES)
    def cancel_call(self, age):
        self.rig.store.calls.cancel(pick(self.calls, age))

    @precondition(lambda self: self.warm_jobs())
    @rule(age=AGES, step=st.sampled_from(["join", "take", "take", "leave"]), done=st.booleans())
    def serve(self, age, step, done):
        job, pool = pick(self.warm_jobs(), age), self.warm_job.shape.request.pool
        in_hand = done and self.rig.command("HGET", keys.WARM_PROCESSES + pool, job.id)
        outcome = (in_hand, '{"result": 1}') if in_hand else ("", "")
        self.rig.store.calls.take(pool, job.id, step, *outcome)

    @rule()
    def plan(self):
        self.plans.append(self.rig.whole_plan())

    @rule(age=AGES)
    def commit(self, age):
        plan = pick(self.plans, age)
        self.rig.leader.commit(plan.placements, plan.preemptions)
        for job in self.jobs():
            if job.state == "starting" and job.attempts[-1].members[0] not in self.members:
                self.members += job.attempts[-1].members

    @rule(claim=st.booleans())
    def schedule(self, claim):
        known = len(self.members)
        self.plan()
        self.commit(0)
        for age in range(len(self.members) - known if claim else 0):
            self.claim(age, "first")

    @precondition(lambda self: self.members)
    @rule(age=AGES, spool=st.sampled_from(["first", "second"]))
    def claim(self, age, spool):
        member = pick(self.members, age)
        if claim := self.rig.claim(member, spool):
            # A member has one claim, however often and by whomever it is asked for.
            first = self.spools.setdefault(
                (claim.job, claim.attempt, member.rank), (member.token, spool)
            )
            assert (member.token, claim.member.spool_id) == first

    @precondition(lambda self: self.members)
    @rule(age=AGES)
    def report(self, age):
        member, news = pick(self.members, age), Report(pid=1, progress=Progress(fraction=1))
        self.rig.store.members.report(self.rig.host_id(member.host), member.token, news, b"tail")

    @precondition(lambda self: self.members)
    @rule(age=AGES, outcome=OUTCOMES)
    def finish(self, age, outcome):
        member = pick(self.members, age)
        if outcome == ("exited", 0):
            self.successes.add(member.token)
        self.rig.finish(member, *outcome)
        once = self.jobs()
        self.rig.finish(member, *outcome)
        assert self.jobs() == once

    @rule(age=AGES, change=st.sampled_from([{"time": "9d"}, {"cpus": 0.5}, {"deadline": "9d"}]))
    def update(self, age, change):
        job = self.rig.job(pick(self.ids, age))
        service = Service(self.rig.store, Principal(job.owner))
        with contextlib.suppress(InputError):
            service.update(Selection([str(job.id)]), Update.parse(change))

    @rule(age=AGES, action=st.sampled_from(["cancel", "hold", "release", "priority", "retry"]))
    def steer(self, age, action):
        job, control = self.rig.job(pick(self.ids, age)), self.rig.store.control
        if action == "cancel":
            self.rig.cancel(job.id)
            self.cancelled.add(job.id)
        elif action == "priority":
            control.update([job], Change(priority=1 + age % 5))
        elif action == "retry":
            if control.retry([job]) == [None]:
                self.views.append(job)
                self.ended.pop(job.id)
                self.cancelled.discard(job.id)
        else:
            getattr(control, action)([job])

    @precondition(lambda self: self.views)
    @rule(age=AGES)
    def retry_again(self, age):
        before = self.jobs()
        self.rig.store.control.retry([pick(self.views, age)])
        assert self.jobs() == before

    @rule(age=AGES)
    def pass_deadline(self, age):
        self.rig.fire(f"deadline:{pick(self.ids, age)}")

    @rule(name=HOSTS, seconds=st.sampled_from([2000, 4000, 4000]))
    def silence(self, name, seconds):
        self.rig.silence(name, seconds)

    @rule(name=HOSTS, restart=st.booleans())
    def come_back(self, name, restart):
        (self.rig.join if restart else self.rig.beat)(name)

    @rule(name=HOSTS, away=st.booleans())
    def leave(self, name, away):
        self.rig.store.hosts.leave(self.rig.host_id(name), away=away)

    @rule(name=HOSTS, reason=st.sampled_from(["", "", "repair"]))
    def drain(self, name, reason):
        self.rig.store.hosts.drain(name, None, reason)

    @invariant()
    def the_store_is_consistent(self):
        invariants.check(self.rig.store)

    @invariant()
    def jobs_keep_their_promises(self):
        for job in self.jobs():
            if job.id in self.ended:
                assert (job.state, job.exit_code) == self.ended[job.id]
            elif job.ended:
                self.ended[job.id] = job.state, job.exit_code
            if job.id in self.cancelled:
                assert job.ended or job.state == "stopping"
            members = [attempt.members[0] for attempt in job.attempts]
            if job.state == "complete" and not job.shape.request.pool:
                assert members[-1].token in self.successes
            assert sum(m.phase != "ended" and not m.abandoned for m in members) <= 1
            if self.rig.command("HGET", f"{keys.JOB}{job.id}", "on_lost") != "requeue":
                # Nobody gives a host up here, so two attempts never overlap.
                assert sum(m.phase != "ended" for m in members) <= 1
            # What was claimed is never taken back.
            assert len(members) >= max([n for id, n, _ in self.spools if id == job.id], default=0)

    @invariant()
    def no_job_starts_before_its_dependencies_have_ended(self):
        for job in self.jobs():
            if job.id in self.needs and (job.attempts or job.is_ready):
                needs = self.needs[job.id]
                assert all((id, "complete") in self.endings for id in needs.after)
                assert {id for id, _ in self.endings}.issuperset(needs.after_any)

    @invariant()
    def waiting_jobs_get_the_free_slots_of_the_latest_cap_and_no_more(self):
        capped = [job for job in self.jobs() if job.max_running]
        if capped:
            holders = self.rig.store.jobs.slot_holders(capped[0])
            assert self.rig.store.jobs.group_cap(capped[0]) == self.cap
            assert all(job.id in holders for job in capped if job.is_ready)
            newcomers = [job for job in capped if job.is_ready and not job.attempts]
            assert len(newcomers) <= self.cap

    @invariant()
    def each_call_is_open_or_has_one_reply(self):
        entries = self.rig.command("XRANGE", keys.REPLIES + "abc", "-", "+")
        live = self.rig.store.calls.are_live(self.calls)
        still_open = [id for id, is_live in zip(self.calls, live, strict=True) if is_live]
        assert sorted([entry["call"] for _, entry in entries] + still_open) == sorted(self.calls)
        pool = self.warm_job.shape.request.pool
        waiting = self.rig.command("LRANGE", keys.CALLS + pool, 0, -1)
        assert set(still_open) <= {*waiting, *self.rig.command("HVALS", keys.WARM_PROCESSES + pool)}

    def teardown(self):
        """Once every member has reported and all has expired, nothing is left."""
        for call in self.calls:
            self.rig.store.calls.cancel(call)
        for job in self.jobs():
            self.rig.cancel(job.id)
        for member in self.members:
            # A worker claims even a member that has been asked to stop, and then ends it.
            if self.is_unclaimed(member):
                self.rig.claim(member)
            self.rig.finish(member, "stopped", 143)
        self.fire_timers()
        assert all(job.ended for job in self.jobs())
        assert [host.booked for host in self.rig.store.hosts.all() if host.booked] == []
        self.rig.leader.look(afresh=True)
        self.rig.command("HSET", keys.META, "keep_ms", -1)
        self.rig.leader.expire()
        assert self.jobs() == []
        for key in (
            keys.CAPS,
            keys.SLOTS,
            keys.THROTTLED,
            keys.GATED,
            keys.POOL,
            keys.WARM_PROCESSES,
        ):
            assert self.rig.command("KEYS", key + "*") == []

    def jobs(self):
        jobs = self.rig.store.jobs.find(range(1, self.rig.store.jobs.last_id() + 1))
        self.endings.update((job.id, job.state) for job in jobs if job.ended)
        return jobs

    def is_unclaimed(self, member):
        members = (m for job in self.jobs() for each in job.attempts for m in each.members)
        return any(m.token == member.token and m.phase == "placed" for m in members)

    def warm_jobs(self):
        return [job for job in self.jobs() if job.shape.request.pool and job.state == "running"]


@pytest.mark.hypothesis
@pytest.mark.parametrize("share", [0.2, pytest.param(0.8, marks=pytest.mark.slow)])
def test_transitions(store, share):
    rounds = settings(max_examples=int(settings().max_examples * share), stateful_step_count=40)
    run_state_machine_as_test(lambda: Transitions(store), settings=rounds)
