"""The reads behind the job list, the timeline and the log viewer."""

from datetime import timedelta

import pytest

from tests.support.builders import new_jobs, service
from vramq.broker.errors import InputError
from vramq.broker.host import log_files
from vramq.broker.store import keys
from vramq.service.models import JobFilter

HOUR = timedelta(hours=1)


def found(rig, **filters):
    ids, before = [], None
    while True:
        page = service(rig.store).search(JobFilter(**filters), before)
        ids += [job.id for job in page.jobs]
        if not (before := page.before):
            return ids


def test_pages_reach_every_job_that_passes_the_filters(rig):
    old, member = rig.run(owner="bob", name="Ünï [1]", group="lr")
    rig.finish(member)
    rig.command("HINCRBY", f"{keys.JOB}{old}", "submitted_at", -3 * 3_600_000)
    rig.command("ZINCRBY", keys.STATE + "complete", -2 * 3_600_000, old)
    many = new_jobs(["echo", "{n}"], param="n=" + ",".join(map(str, range(2200))), group="lr")
    swept = [receipt.id for receipt in rig.store.submissions.submit(many)][::-1]

    assert found(rig) == found(rig, group="lr") == [*swept, old]
    assert found(rig, states=["queued"]) == found(rig, since=HOUR) == swept
    for filters in ({"owner": "bob"}, {"name": "ÜNÏ [1"}, {"name": "?n*"}, {"until": HOUR}):
        assert found(rig, **filters) == [old]
    assert found(rig, owner="bob", group="lr", since=3 * HOUR) == [old]
    assert found(rig, owner="bob", states=["queued"]) == found(rig, group="l") == []
    assert service(rig.store).search(JobFilter(states=["queued"])).total == 2200
    with pytest.raises(InputError, match="until must be later than since"):
        found(rig, since=HOUR, until=2 * HOUR)


def test_the_timeline_has_each_attempt_and_the_next_start(rig):
    job, first = rig.run(vram="20G", retries=1, time="2h", owner="ada")
    rig.finish(first, exit_code=1)
    rig.start(job)
    waiting = rig.submit(vram="8G", time="1h")
    timeline = service(rig.store).timeline(HOUR)
    held = [(h.job, h.owner, h.card, h.booked_mb, h.end is None) for h in timeline.holdings]
    assert held == [(job, "ada", "a0", 20480, False), (job, "ada", "a0", 20480, True)]
    [start] = timeline.starts
    assert (start.job.id, start.cards) == (waiting, {"a0": 8192})
    assert start.at - rig.job(job).attempts[1].placed_at == pytest.approx(7_200_000, rel=0.01)


@pytest.mark.parametrize("limit", [None, 400_000], ids=["whole", "cut"])
def test_windows_cover_a_log_in_either_direction(rig, tmp_path, limit):
    log = tmp_path / "log"
    log.write_bytes(b"".join(b"%d \xff\n" % n for n in range(100_000)))
    if limit:
        log_files.cut_middle(str(log), limit)
    job = rig.submit()
    rig.place()
    rig.store.members.claim(rig.host_id(), rig.member(job).token, "spool", 20000, str(log))

    def window(**offsets):
        return service(rig.store).log_window(job, 1, 0, **offsets)

    back, on = [window()], [window(start=0)]
    while back[0].start:
        back.insert(0, window(end=back[0].start))
    while on[-1].end < on[-1].size:
        on.append(window(start=on[-1].end))
    for windows in (back, on):
        assert len(windows) > 3
        assert "".join(w.text for w in windows) == log.read_text(errors="surrogateescape")
