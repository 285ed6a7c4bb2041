"""What the store makes of an agent's findings about how jobs share a card."""

import hashlib

import pytest

from tests.support import builders
from vramq.broker.config.options import Options
from vramq.broker.model.attempts import Findings
from vramq.broker.model.hosts import Reading
from vramq.broker.store import keys
from vramq.service.models import Selection, Update


def find(rig, member, **findings):
    found = {member.token: Findings(**findings)}
    rig.store.hosts.heartbeat(rig.host_id(member.host), Reading(), findings=found)


def kind_digest():
    return hashlib.sha1(builders.new_job().shape.kind.encode()).hexdigest()


def counted_as(rig):
    return [each.busy_percent for each in rig.store.hosts.find("a").running]


def of_its_kind(rig):
    return rig.store.cluster_state.ready_set_for(builders.new_job()).busy_percent


def test_only_a_settled_figure_teaches_the_kind_or_lowers_what_a_job_counts_as(rig):
    _, first = rig.run(vram="1G")
    find(rig, first, busy_percent=80, busy_basis="early")
    assert (counted_as(rig), of_its_kind(rig)) == ([80], None)
    find(rig, first, busy_percent=80, busy_basis="settled")
    assert of_its_kind(rig) == 80
    # A run time of zero would count as none.
    rig.command("HSET", f"{keys.RUN_TIME}{kind_digest()}", "mean_ms", 60_000)
    rig.finish(first)

    _, second = rig.run(vram="1G")
    find(rig, second, busy_percent=10, busy_basis="early")
    assert (counted_as(rig), of_its_kind(rig)) == ([80], 80)
    find(rig, second, busy_percent=10, busy_basis="settled")
    assert (counted_as(rig), of_its_kind(rig)) == ([10], 10)


def test_the_leader_hears_of_a_kinds_new_figure(rig):
    _, member = rig.run(vram="1G")
    rig.leader.look(afresh=False)
    find(rig, member, busy_percent=35, busy_basis="settled")
    assert [e.busy_percent for e in rig.leader.look(afresh=False).estimates.values()] == [35]


def test_a_job_too_brief_to_measure_lowers_the_figure_by_a_part(rig):
    figures = []
    for _ in range(3):
        rig.finish(rig.run(vram="1G")[1])
        figures.append(of_its_kind(rig))
    assert figures == [80, 64, 51]


def test_a_kind_is_measured_anew_after_an_unusually_long_run_on_a_saturated_card(rig):
    _, first = rig.run(vram="1G")
    find(rig, first, busy_percent=15, busy_basis="settled")
    _, second = rig.run(vram="1G")
    find(rig, second, busy_percent=15, busy_basis="assumed")
    rig.finish(second)
    assert of_its_kind(rig) is None


@pytest.mark.parametrize(
    ("options", "limit_s"),
    [
        ({"time": "1h"}, 3600 + 107),
        ({"time": "10s"}, 50),
        ({"time": "1h", "on_timeout": "requeue"}, None),
        ({}, None),
    ],
)
def test_time_lost_to_neighbours_moves_a_limit_that_would_end_the_job(rig, options, limit_s):
    job, member = rig.run(vram="1G", **options)
    find(rig, member, slowed_s=100)
    # An agent that was restarted may report less.
    find(rig, member, slowed_s=1)
    assert (rig.member(job).slowed_s, rig.member(job).time_s) == (100, limit_s)


def test_a_new_limit_keeps_the_time_that_was_added(rig):
    job, member = rig.run(vram="1G", time="1h")
    find(rig, member, slowed_s=100)
    update = Update(Options.parse({"time": "2h"}), ["time"])
    builders.service(rig.store).update(Selection([str(job)]), update)
    assert rig.member(job).time_s == 7200 + 107


def test_every_member_of_a_gang_gets_the_time_that_one_has_lost(rig):
    rig.join("b")
    job = rig.submit(vram="1G", nodes=2, time="1h")
    rig.place()
    members = rig.job(job).attempts[0].members
    for member in members:
        rig.claim(member)
    find(rig, members[1], slowed_s=100)
    assert [each.time_s for each in rig.job(job).attempts[0].members] == [3707, 3707]
