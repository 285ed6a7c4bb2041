"""What the pages and `top` are drawn from."""

import pytest

from tests.support.builders import busy_host, cluster, host, ready, running
from vramq.broker.model.attempts import Attempt, Booking, Member
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.placements import Assignment
from vramq.broker.model.specs import Request, Shape
from vramq.broker.model.usage import Holding
from vramq.dashboard import plot
from vramq.gpu_worker.agent.observer import Observer, Signs
from vramq.scheduler import explanations, planner
from vramq.service import usage
from vramq.views.reasons import sentences

HOUR = 3_600_000
FULL = busy_host(running(90, {"a0": 20}))


def record(*attempts, owner="ada"):
    """An attempt is its start and end in hours, and the GiB that it booked and peaked at."""
    return JobRecord(
        id=1,
        name="j",
        owner=owner,
        priority=3,
        submitted_at=1,
        shape=Shape(owner=owner, kind="k", request=Request()),
        state="running",
        attempts=[
            Attempt(
                number=number,
                rationale="",
                placed_at=1,
                started_at=start * HOUR,
                finished_at=end and end * HOUR,
                members=[
                    Member(
                        host="a",
                        queue="q",
                        peak_vram_mb=peak and peak * 1024,
                        bookings=[Booking(uuid="a0", index=0, vram_mb=gib * 1024)],
                    )
                ],
            )
            for number, (start, end, gib, peak) in enumerate(attempts, 1)
        ],
    )


def test_the_line_is_in_the_order_that_the_planner_starts_jobs():
    sets = [
        ready(1, 2, 3, 4, vram="4G", owner="flood"),
        ready(5, 6, vram="4G", owner="bo"),
        ready(7, vram="20G", priority=4),
        ready(8, vram="1G", priority=1),
    ]
    roomy = cluster([host(cards=[24] * 8)], sets)
    started = [placement.job for placement in planner.plan(roomy).placements]
    assert (
        [turn.job for turn in explanations.queue_head(roomy, planner.plan(roomy), 50)]
        == started
        != sorted(started)
    )


@pytest.mark.parametrize(
    ("hosts", "waiting", "reasons"),
    [
        ([], ready(1), ["No host has joined"]),
        ([FULL], ready(1, vram="99G"), ["No card holds 99.0 GiB"]),
        ([FULL], ready(1, 2, vram="8G"), ["20.0 booked by job 90", "Behind job 1"]),
        ([FULL], ready(1, 2, vram="3G"), ["next to start", "Jobs ahead take the room"]),
        ([host(status="offline")], ready(1), ["a is offline"]),
        ([host(cards=[24] * 2, booked=[1])], ready(1, gpus=2), ["room on 1 card, and it needs 2"]),
        ([FULL, host("b")], ready(1, nodes=2), ["booked by job 90"]),
    ],
)
def test_each_job_has_its_reason(hosts, waiting, reasons):
    state = cluster(hosts, [waiting])
    turns = explanations.queue_head(state, planner.plan(state), 50)
    for part, turn in zip(reasons, turns, strict=True):
        assert part in " ".join(sentences(turn.reasons))


def test_usage_counts_every_attempt_within_the_span():
    held = [
        Holding(1, "ada", HOUR, 3 * HOUR, "a0", 12 * 1024, 3 * 1024, card_mb=24 * 1024),
        Holding(1, "ada", 4 * HOUR, None, "a0", 24 * 1024, None, attempt=2),
        Holding(2, "early", HOUR, HOUR, "a0", 24 * 1024, 24 * 1024),
    ]
    [(owner, total)] = usage.by_owner(held, 2 * HOUR, 6 * HOUR).items()
    assert (owner, total.jobs, total.gpu_hours, total.booked_gib_hours) == ("ada", 1, 2.5, 60)
    assert (total.used_gib_hours, total.used_share) == (3, 0.25)


def test_the_chart_leaves_a_gap_between_attempts():
    job = record((1, 2, 10, None), (4, None, 10, None))
    drawn = plot.draw_vram(job, [(HOUR, 11264), (4 * HOUR, 0)], now=5 * HOUR)
    assert drawn.used == "M0.00 100H0.00V9.09H25.00V100M75.00 100H75.00V100.00H100.00V100"
    assert plot.draw_vram(record(), [], 0) is None


def test_a_weeks_history_is_short_and_keeps_a_spike():
    observer = Observer(Assignment(job=1, queue="q"), 600, now=0)
    points = []
    for second in range(0, 7 * 86400, 20):
        vram_mb = 60_000 if second == 500_000 else 1000 + second // 20
        if (point := observer.observe(Signs(vram_mb=vram_mb), second)[0].charted_mb) not in points[
            -1:
        ]:
            points.append(point)
    assert len(points) < 1000
    assert points.count(60_000) == 1
