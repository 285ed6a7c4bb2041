"""Every value that validation accepts comes back from the store unchanged, and can be shown."""

from datetime import UTC, datetime, timedelta, timezone

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support import builders
from tests.support.builders import service
from vramq.broker.config.options import Options
from vramq.broker.errors import InputError
from vramq.views import details, job_views, overview
from vramq.views.why import describe_wait

LABELS = st.text(min_size=1, max_size=200) | st.sampled_from(["1e5", "007", "a:b", "null", "é/\\"])
SIZES = st.integers(256, 1 << 30) | st.sampled_from(["1K", "1024T"])
DURATIONS = st.timedeltas(timedelta(0), timedelta(days=3650))
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-23))])
MOMENTS = st.datetimes(timezones=ZONES) | DURATIONS | st.just(datetime.max)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["name", "owner", "group", "key", "model", "gpu_type"], LABELS),
        **dict.fromkeys(["vram", "mem"], SIZES),
        **dict.fromkeys(["time", "grace", "stall"], DURATIONS),
        **dict.fromkeys(["begin", "deadline"], MOMENTS),
        "cpus": st.floats(0.001, 100_000),
        "gpus": st.integers(0, 64),
        "priority": st.integers(1, 5),
        "max_running": st.integers(1, 1_000_000),
        "env": st.dictionaries(LABELS, st.text(), max_size=2),
        "require": st.dictionaries(LABELS, LABELS, max_size=2),
    },
).map(lambda options: {name: v for name, v in options.items() if Options.accepts(name, v)})


def in_ms(when, submitted_at):
    if isinstance(when, timedelta):
        return submitted_at + round(when.total_seconds() * 1000)
    return when and max(1, round(when.timestamp() * 1000))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(OPTIONS, st.lists(st.text(st.characters(exclude_characters="\0")), max_size=2))
@example({"deadline": "9999-12-31"}, [])
@example({"deadline": datetime.max.replace(tzinfo=UTC), "begin": "9999-12-30"}, [])
def test_what_was_accepted_comes_back(rig, options, arguments):
    try:
        sent = builders.new_job(["true", *arguments], **options)
    except InputError:
        return
    store = rig.store
    job = store.jobs.get(store.submissions.submit([sent])[0].id)
    assert (job.name, job.group, job.priority) == (
        sent.name,
        sent.options.group,
        sent.options.priority,
    )
    assert (job.shape, store.jobs.spec(job.id)) == (sent.shape, sent.spec)
    assert (job.max_running, job.deadline) == (
        sent.options.max_running,
        in_ms(sent.options.deadline, job.submitted_at),
    )
    begin_at = in_ms(sent.options.begin, job.submitted_at)
    assert job.begin_at == (begin_at if begin_at and begin_at > job.submitted_at else None)

    deadline = job.deadline and job.deadline / 1000
    sets = [(ready.shape, ready.deadline) for ready in store.cluster_state.current().ready_sets]
    assert sets == ([(sent.shape, deadline)] if job.is_ready else [])
    assert (
        details.describe(service(store).details(job.id)).json["id"]
        == job_views.row(job, 0)[0]
        == job.id
    )
    assert "which is a bug" not in " ".join(
        describe_wait(service(store).explain(job.id))["reasons"]
    )
    assert [each.job.id for each in overview.describe(service(store).overview()).queue] == [job.id]

    rig.cancel(job.id)
    rig.leader.look(afresh=True)
    rig.command("HSET", "vramq:meta", "keep_ms", -1)
    rig.leader.expire()
    assert store.cluster_state.current().ready_sets == []
