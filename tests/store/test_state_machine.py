"""The Lua transitions in any order, with calls that are repeated or stale."""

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

from broker.jobs import Progress
from broker.store import keys
from broker.store.members import Report
from tests.support import invariants
from tests.support.rig import Rig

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
        "deadline": st.sampled_from([None, "2h"]),
        "nodes": st.sampled_from([1, 1, 2]),
        "max_running": st.sampled_from([None, 2]),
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
        self.rig.store.members.report(self.rig.seat(member.host), member.token, news, b"tail")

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

    @rule(age=AGES, action=st.sampled_from(["cancel", "hold", "release", "priority", "retry"]))
    def steer(self, age, action):
        job, steering = self.rig.job(pick(self.ids, age)), self.rig.store.steering
        if action == "cancel":
            self.rig.cancel(job.id)
            self.cancelled.add(job.id)
        elif action == "priority":
            steering.set_priority([job], 1 + age % 5)
        elif action == "retry":
            if steering.retry([job]) == [None]:
                self.views.append(job)
                self.ended.pop(job.id)
                self.cancelled.discard(job.id)
        else:
            getattr(steering, action)([job])

    @precondition(lambda self: self.views)
    @rule(age=AGES)
    def retry_again(self, age):
        before = self.jobs()
        self.rig.store.steering.retry([pick(self.views, age)])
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
        self.rig.store.hosts.leave(self.rig.seat(name), away=away)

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
            if job.state == "complete":
                assert members[-1].token in self.successes
            assert sum(m.phase != "ended" and not m.abandoned for m in members) <= 1
            # What was claimed is never taken back.
            assert len(members) >= max([n for id, n, _ in self.spools if id == job.id], default=0)

    def teardown(self):
        """Once every member has reported and all has expired, nothing is left."""
        for job in self.jobs():
            self.rig.cancel(job.id)
        for member in self.members:
            self.rig.finish(member, "stopped", 143)
        assert all(job.ended for job in self.jobs())
        assert [host.booked for host in self.rig.store.hosts.all() if host.booked] == []
        self.rig.leader.look(afresh=True)
        self.rig.command("HSET", keys.META, "keep_ms", -1)
        self.rig.leader.expire()
        assert self.rig.store.jobs.find(self.ids) == []

    def jobs(self):
        return self.rig.store.jobs.get_all(self.ids)


def test_transitions(store):
    rounds = settings(max_examples=80, stateful_step_count=40)
    run_state_machine_as_test(lambda: Transitions(store), settings=rounds)
