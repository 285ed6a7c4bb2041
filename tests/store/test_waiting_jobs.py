"""What the pages and `why` are told of the queue: every job is there, and they agree."""

import itertools
import random
from datetime import datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import builders
from tests.support.rig import Rig
from vramq.broker.model.cluster_state import MOST_SETS_READ
from vramq.broker.model.specs import Dependencies
from vramq.broker.store import keys
from vramq.scheduler import start_order
from vramq.scheduler.beat import Loop
from vramq.scheduler.reasons import Behind
from vramq.service import cluster, queries
from vramq.views.why import describe_wait

pytestmark = pytest.mark.usefixtures("_lasting_lease")
HOUR = timedelta(hours=1)
SUBMISSIONS = st.lists(
    st.tuples(
        st.fixed_dictionaries(
            {
                "owner": st.sampled_from(["ada", "bo"]),
                "priority": st.sampled_from([3, 3, 4]),
                "vram": st.sampled_from(["6G", "13G", "24G"]),
                "time": st.sampled_from(["10m", "1h", "3h", None]),
            }
        ),
        st.sampled_from([{}, {}, {"hold": True}, {"begin": "90m"}, {"after": [1]}, {"array": 4}]),
        st.integers(1, 3),
    ),
    max_size=8,
)
with_a_store = settings(
    max_examples=settings().max_examples // 5,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def busy_rig(store, submissions=()):
    """Job 1 takes the only card for two hours, and the others wait."""
    store.connection.command("DEL", *set(store.connection.command("KEYS", "*")) - {keys.META}, "-")
    store.connection.command("HSET", keys.META, "last_id", 0)
    rig = Rig(store)
    rig.join()
    rig.run(time="2h")
    for number, (options, how, times) in enumerate(submissions):
        if "array" in how:
            how = {"array": range(how["array"]), "max_running": 1, "group": f"g{number}"}
        jobs = builders.new_jobs(["true"], **options, **how)
        needs = Dependencies(after=how["after"]) if "after" in how else None
        store.submissions.submit([job._replace(dependencies=needs) for job in jobs] * times)
    return rig


def schedule(rig):
    loop = Loop(rig.store, rig.settings)
    loop._leader = rig.leader
    loop.run_pass()


def paged(service):
    """Returns each page's jobs, with their positions."""
    found = []
    for skip in range(0, service.status().counts["queued"], cluster.QUEUE_PAGE_SIZE):
        page = service.overview(skip)
        found += [(job.id, entry.position) for job, entry in page.ready]
        found += [(job.id, None) for job in page.unordered]
    return found


@pytest.mark.hypothesis
@with_a_store
@given(SUBMISSIONS, st.integers(1, 30))
def test_every_waiting_job_is_on_one_page(store, monkeypatch, submissions, longest_order):
    monkeypatch.setattr(cluster, "QUEUE_PAGE_SIZE", 4)
    monkeypatch.setattr(start_order, "LONGEST_ORDER", longest_order)
    busy_rig(store, submissions)
    found = paged(builders.service(store))
    assert sorted(id for id, _ in found) == store.jobs.in_states(["queued"])
    ready = sum(job.is_ready for job in store.jobs.find([id for id, _ in found]))
    positions = [*range(1, 1 + min(ready, longest_order))]
    assert [position for _, position in found] == positions + [None] * (len(found) - len(positions))


@pytest.mark.hypothesis
@with_a_store
@given(SUBMISSIONS)
def test_the_expected_starts_are_those_that_why_gives(store, submissions):
    rig, service = busy_rig(store, submissions), builders.service(store)
    rig.leader.look(afresh=True)
    found = service.timeline(HOUR)
    assert [each.at for each in found.starts] == sorted(each.at for each in found.starts)
    assert found.foreseen_until is None
    by_why = {}
    for id in store.jobs.in_states(["queued"]):
        if at := describe_wait(service.explain(id))["estimated_start"]:
            by_why[id] = 1000 * datetime.fromisoformat(at).timestamp()
    assert {each.job.id: each.at for each in found.starts} == pytest.approx(by_why, abs=1, rel=0)


def test_the_next_starts_go_by_time_and_the_forecast_says_where_it_ends(store):
    rig, service = busy_rig(store), builders.service(store)
    store.submissions.submit(builders.new_jobs(["true"], time="1m") * 300)
    later = rig.submit(time="1m", priority=5, begin="150m30s")
    rig.leader.look(afresh=True)
    found = service.timeline(HOUR)
    assert [each.job.id for each in found.starts] == [*range(2, 33), later, *range(33, 201)]
    assert found.foreseen_until == found.starts[-1].at + 60_000

    rig.leader.resign()
    found = service.timeline(HOUR)
    assert (found.starts, found.has_scheduler) == ([], False)
    assert describe_wait(service.explain(2))["estimated_start"] is None


@pytest.mark.parametrize(("begin", "deadline"), [(None, "1h"), ("30m", "1h"), ("4h", "3h")])
def test_a_job_whose_deadline_comes_before_its_start_is_at_risk_and_gets_none(
    store, begin, deadline
):
    rig, service = busy_rig(store), builders.service(store)
    job = rig.submit(time="1m", begin=begin, deadline=deadline)
    rig.leader.look(afresh=True)
    why = describe_wait(service.explain(job))
    assert ("never to start" in " ".join(why["reasons"]), why["estimated_start"]) == (True, None)
    assert [each.id for each in queries.at_risk(store, [rig.job(job)])] == [job]
    assert service.timeline(HOUR).starts == []


def test_an_expected_run_ends_at_its_deadline(store):
    rig = busy_rig(store)
    rig.submit(time="5h", deadline="3h")
    rig.leader.look(afresh=True)
    [start] = builders.service(store).timeline(HOUR).starts
    assert start.at + 1000 * start.run_s == pytest.approx(start.job.deadline, abs=1, rel=0)


def test_the_timeline_has_the_earlier_attempts_of_a_job_that_waits_again(rig):
    job, member = rig.run(retries=1)
    rig.finish(member, exit_code=1)
    assert rig.job(job).state == "queued"
    [held] = builders.service(rig.store).timeline(HOUR).holdings
    attempt = rig.job(job).attempts[0]
    assert (held.job, held.start, held.end) == (job, attempt.started_at, attempt.finished_at)


def test_a_long_queue_is_read_in_part_and_tells_what_the_whole_would(store):
    rig, service, rng = busy_rig(store), builders.service(store), random.Random(1)
    limits = rng.sample(range(600, 90_000), 900)
    owners = itertools.cycle(["ada"] * 9 + ["bo"])
    jobs = [builders.new_job(time=f"{s}s", owner=o) for s, o in zip(limits, owners, strict=False)]
    store.submissions.submit([*jobs, builders.new_job(priority=1)])

    def told(job):
        found = service.explain(job).forecast.explanation
        [behind] = [each for each in found.reasons if isinstance(each, Behind)]
        return behind.ranked_higher + behind.more_urgent, behind.is_rough, found.start

    order = start_order.in_order(store.cluster_state.current(), 0)
    whole = [each.head.id for each in order]
    levels, third = store.cluster_state.levels(), told(whole[2])
    schedule(rig)
    state = store.cluster_state.current()
    assert len(state.ready_sets) + len(state.unread.samples) <= MOST_SETS_READ
    assert (state.ready_count, store.cluster_state.levels()) == (901, levels)
    assert told(whole[2])[:2] == third[:2] == (2, False)
    assert told(whole[2])[2].at == third[2].at
    assert told(whole[800]) == (pytest.approx(800, abs=20), True, None)
    first = service.overview()
    assert [job.id for job, _ in first.ready] == whole[:50]
    assert service.overview(900).unordered[-1].id == whole[-1]

    rig.leader.resign()
    assert len(store.cluster_state.current().ready_sets) == 901


@pytest.mark.parametrize("seed", range(3))
def test_the_forecast_of_a_long_queue_is_the_whole_ones_as_far_as_it_goes(store, seed):
    rig, service, rng = busy_rig(store), builders.service(store), random.Random(seed)
    jobs = [
        builders.new_job(time=f"{600 + n}s", vram=rng.randrange(13_000, 18_000), owner=f"u{n % 20}")
        for n in rng.sample(range(9000), 520)
    ]
    urgent = [builders.new_job(time=f"{900 + n}s", vram="14G", priority=4) for n in range(60)]
    store.submissions.submit([*jobs, *urgent])
    rig.submit(gpus=0, begin="10m", time="5m", priority=2)
    small = rig.submit(vram="5G", time="1h", priority=1, owner="u1")

    def told():
        starts = [(each.job.id, each.at) for each in service.timeline(HOUR).starts]
        return starts, [job.id for job, _ in service.overview(200).ready]

    starts, order = told()
    schedule(rig)
    assert store.cluster_state.current().unread.after
    part, same_order = told()
    assert small in dict(part)
    assert (part, same_order) == (starts[: len(part)], order)


def test_the_forecast_does_not_claim_to_be_whole_if_more_jobs_will_begin(store):
    rig = busy_rig(store)
    store.submissions.submit(builders.new_jobs(["true"], time="1m", begin="3h") * 201)
    rig.leader.look(afresh=True)
    found = builders.service(store).timeline(HOUR)
    assert (len(found.starts), found.foreseen_until) == (200, found.starts[-1].at)
