"""What the store keeps from turn to turn, and learns of time limits."""

import pytest

from tests.support.processes import until
from vramq.broker.model.attempts import Progress
from vramq.broker.store.members import Report


def take_turn(rig, job, *fractions):
    member = rig.start(job)
    for fraction in fractions:
        report = Report(progress=Progress(fraction=fraction))
        rig.store.members.report(rig.host_id(), member.token, report, b"")
    rig.finish(member, "time_limit", 143)
    return rig.job(job)


@pytest.mark.parametrize(
    ("turns", "state"),
    [
        ([[0.1], [0.2], [0.3], [0.4]], "queued"),
        ([[0.3], [0.29], [0.3], [0.1]], "timed_out"),
        ([[0.3], [], [], []], "timed_out"),
        ([[0.3], [0.3], [0.3], [0.4], [0.4], [0.4]], "queued"),
        ([[0.9], [0.95, 0.8], [0.9, 0.7], [0.8, 0.6]], "queued"),
        ([[], [], [], []], "queued"),
        ([[1], [1], [1], [1]], "queued"),
    ],
    ids=[
        "gains",
        "starts over",
        "hangs",
        "gains at last",
        "a bar for each epoch",
        "reports none",
        "loads",
    ],
)
def test_a_job_gets_more_turns_while_it_may_be_making_progress(rig, turns, state):
    rig.join()
    job = rig.submit(time="1h", on_timeout="requeue")
    assert [take_turn(rig, job, *each).state for each in turns] == ["queued"] * (len(turns) - 1) + [
        state
    ]


def test_turns_are_bounded_and_a_retry_gives_more(rig):
    rig.join()
    job = rig.submit(time="1h", on_timeout="requeue")
    rig.command("HSET", f"vramq:job:{job}", "turns", 199)
    assert take_turn(rig, job).reason.startswith("has had 200 turns")
    rig.store.control.retry([rig.job(job)])
    assert take_turn(rig, job).state == "queued"


def test_progress_and_run_time_carry_over(rig):
    rig.join()
    job = rig.submit(time="1h", on_timeout="requeue")
    turns = [take_turn(rig, job, fraction) for fraction in (0.1, 0.2)][-1].attempts
    [ready] = rig.store.cluster_state.current().ready_sets
    assert ready.ran_s == pytest.approx(sum(each.run_time_s for each in turns))
    rig.start(job)
    assert (rig.job(job).progress, rig.job(job).pace()) == (0.2, None)


def test_one_report_gives_no_estimate_and_the_second_gives_the_rate_between_them(rig):
    job, member = rig.run()

    def report(fraction):
        earlier = rig.store.connection.now()
        now = until(lambda: (now := rig.store.connection.now()) > earlier and now)
        progress = Report(progress=Progress(fraction=fraction))
        rig.store.members.report(rig.host_id(), member.token, progress, b"")
        return rig.job(job), now

    for _ in range(2):
        first, now = report(0.4)
        assert (first.pace(), first.eta_s(now)) == (None, None)
    second, _ = report(0.5)
    between_s = (second.progress_at - first.progress_at) / 1000
    assert second.eta_s(second.progress_at) == pytest.approx(5 * between_s)
    assert report(0.1)[0].pace() is None


def test_an_owner_whose_jobs_time_out_is_believed_less_until_they_stop_doing_so(rig):
    rig.join()

    def ratios_after(cause, code):
        job, member = rig.run(time="1h", owner="ada", resumable=True)
        rig.command("HSET", f"vramq:job:{job}", "ran_ms", 3_600_000 if code else 0)
        rig.finish(member, cause, code)
        return rig.store.cluster_state.current().limit_ratios

    assert ratios_after("time_limit", 143) == {"ada": pytest.approx(1.2, abs=0.01)}
    assert ratios_after("exited", 0) == {"ada": pytest.approx(0.96, abs=0.01)}
