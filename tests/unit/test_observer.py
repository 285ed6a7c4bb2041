import pytest

from vramq.broker.model.attempts import Booking
from vramq.broker.model.placements import Assignment
from vramq.gpu_worker.agent.observer import Observer, Signs


def findings_after(signs_at, seconds=700, **assignment):
    observer = Observer(Assignment(job=1, queue="q", **assignment), stall_after_s=600, now=0)
    return [observer.observe(signs_at(second), second) for second in range(seconds)][-1][1]


@pytest.mark.parametrize(
    ("signs_at", "stalled"),
    [
        (lambda t: Signs(vram_mb=4000), True),
        (lambda t: Signs(cpu_s=t / 1000), True),
        (lambda t: Signs(cpu_s=t / 10), False),
        (lambda t: Signs(output_bytes=t // 500), False),
        (lambda t: Signs(progress_bytes=t // 500), False),
        (lambda t: Signs(own_busy_percent=80), False),
        (lambda t: Signs(cpu_s=max(0, t - 690)), False),
        (lambda t: Signs(card_unread=True), False),
    ],
    ids=[
        "holds VRAM",
        "polls",
        "computes",
        "prints",
        "reports",
        "uses its card",
        "wakes up",
        "cannot be seen",
    ],
)
def test_stalled(signs_at, stalled):
    findings = findings_after(signs_at)
    assert (findings.stalled, findings.stop) == (stalled, None)


def test_only_an_option_or_a_lost_card_stops_a_job():
    assert findings_after(lambda t: Signs(), 31, stall_s=30).stop == "stalled"
    assert findings_after(lambda t: Signs(over=True), 1).stop is None
    assert findings_after(lambda t: Signs(over=True), 1, enforce=True).stop == "over_booking"
    assert findings_after(lambda t: Signs(card_failed=True), 1).stop == "bad_gpu"


def test_an_unreadable_card_is_blamed_only_once_its_job_has_ended():
    assert findings_after(lambda t: Signs(card_unread=True), 1).stop is None
    ended = Signs(card_unread=True, measured_after_exit=True)
    assert findings_after(lambda t: ended, 1).stop == "bad_gpu"


def test_a_peak_is_partial_if_the_job_was_ever_lost_among_its_neighbours():
    assert findings_after(lambda t: Signs(blurred=t == 3), 9).peak_is_partial
    assert not findings_after(lambda t: Signs(blurred=t == 3, exact=t > 3), 9).peak_is_partial


@pytest.mark.parametrize(
    ("signs_at", "changes", "idle"),
    [
        (lambda t: Signs(), {}, "overdue"),
        (lambda t: Signs(cpu_s=t, output_bytes=t, cards_are_idle=True), {}, "overdue"),
        (lambda t: Signs(cpu_s=t), {}, None),
        (lambda t: Signs(own_busy_percent=3 * (t % 300 == 0)), {}, None),
        (lambda t: Signs(own_busy_percent=50 * (t < 250)), {}, "warned"),
        (lambda t: Signs(awaits_gang=True, cards_are_idle=True), {}, None),
        (lambda t: Signs(), {"pool": "p"}, None),
        (lambda t: Signs(), {"bookings": []}, None),
    ],
    ids=[
        "sleeps",
        "uses only the CPU",
        "works on a card that is not measured",
        "serves now and then",
        "has just passed the limit",
        "waits for its gang",
        "is a warm process",
        "has no card",
    ],
)
def test_idle_limit(signs_at, changes, idle):
    fields = {"bookings": [Booking(uuid="a0", index=0, vram_mb=1)]} | changes
    observer = Observer(Assignment(job=1, queue="q", **fields), stall_after_s=600, now=0)
    found = [observer.observe(signs_at(second), second, 400)[1] for second in range(700)]
    assert found[-1].idle == idle
