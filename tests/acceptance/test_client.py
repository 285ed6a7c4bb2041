import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import vramq
from tests.support.site import JOBS

pytestmark = pytest.mark.transports(in_ci=["socket", "tls"])


@pytest.fixture
def functions(monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    return importlib.import_module("functions")


def test_submit_many_and_wait(lab):
    specs = [{"command": ["sh", "-c", f"exit {n % 3}"], "vram": "1G"} for n in range(300)]
    infos = lab.client.wait(lab.client.submit_many(specs), timeout=120)
    assert [info.exit_code for info in infos] == [n % 3 for n in range(300)]
    assert lab.client.submit_many([]) == lab.client.wait([]) == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"command": ["true"], "vram": "lots"}, "vram: 'lots' is not a size"),
        ({"command": ["true"], "varm": "1G"}, "varm is unknown. Did you mean vram"),
        ({"command": ["true"], "vram": "99G"}, "No card holds 99.0 GiB"),
        ({"command": "python train.py"}, "'python train.py' is one word"),
        ({"command": ["echo", None]}, "'None' cannot be part of a command"),
        ({"command": ["echo", "a\0b"]}, "The command holds a NUL"),
        ({"vram": "1G"}, "it needs a command"),
    ],
)
def test_one_bad_job_queues_none(lab, bad, message):
    before = lab.store.jobs.last_id()
    with pytest.raises(vramq.InputError, match=rf"jobs\[600\]: {message}"):
        lab.client.submit_many([{"command": ["true"]}] * 600 + [bad])
    assert lab.store.jobs.last_id() == before


def test_as_completed_gives_each_job_when_it_ends(lab):
    slow, quick = lab.gated(), lab.gated()
    ended = lab.client.as_completed([slow.job, quick.job], timeout=60)
    quick.exit()
    assert next(ended) == quick.job
    slow.exit(1)
    assert list(ended) == [slow.job]


def test_a_timeout_leaves_the_job_alone(lab):
    gated = lab.gated()
    for timeout in (0, 0.2):
        with pytest.raises(TimeoutError):
            gated.job.wait(timeout)
    gated.exit()
    assert gated.job.wait(60).state == gated.job.wait(0).state == "complete"


def test_a_slow_caller_is_not_told_that_an_ended_job_timed_out(lab):
    first, second = lab.submit("true"), lab.gated()
    first.wait("1m")
    ended = lab.client.as_completed([first, second.job], timeout=0.2)
    assert next(ended) == first
    second.exit()
    second.job.wait(60)
    assert list(ended) == [second.job]


def test_threads_share_a_client(lab):
    with ThreadPoolExecutor(40) as pool:
        infos = list(pool.map(lambda _: lab.submit("true").wait(60), range(40)))
    assert len({info.id for info in infos if info.state == "complete"}) == 40


def test_call(lab, functions):
    job = lab.client.call(functions.describe, args=[(1, 2)], kwargs={"scale": 2}, vram="4G")
    expected = {"total": 6, "card": "0", "python": sys.executable, "empty": [], "large": 2**70}
    assert job.result(60) == expected
    assert (job.info().name, job.logs()) == ("describe", "describing\n")
    assert lab.client.call("functions:later", args=["é"]).result(60) == "é"
    assert lab.client.call("math:sqrt", args=[9], gpus=0).result(60) == 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("functions:fail", "KeyError: 'no such layer'"),
        ("functions:unserialisable", "The result must be JSON"),
        ("nowhere:nothing", "No module named 'nowhere'"),
    ],
)
def test_a_call_that_fails_raises_with_the_reason(lab, functions, function, reason):
    job = lab.client.call(function)
    with pytest.raises(vramq.JobError, match=reason):
        job.result(60)
    assert "Traceback" in job.logs()


def test_a_call_that_could_never_work_is_refused(lab, functions):
    with pytest.raises(vramq.InputError, match="top level of a module"):
        lab.client.call(lambda: 1)
    with pytest.raises(vramq.InputError, match="module:name"):
        lab.client.call("functions.describe")
    with pytest.raises(vramq.InputError, match="must be JSON"):
        lab.client.call(functions.describe, args=[object()])
    with pytest.raises(vramq.InputError, match="Wrap it in a list"):
        lab.client.call(functions.describe, args="text")


def test_a_handle_on_an_earlier_job(lab):
    job = lab.submit("true", begin="1h", owner="bob")
    with vramq.Client(lab.home.redis_url) as other:
        with pytest.raises(vramq.InputError, match="belongs to 'bob'"):
            other.job(job.id).cancel()
        other.job(job.id, owner="bob").cancel()
        with pytest.raises(vramq.InputError, match="no job 999999"):
            other.job(999999)
    assert job.info().state == "cancelled"
