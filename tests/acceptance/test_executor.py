"""vramq.Executor. What it runs is defined inside the tests, so it travels by value."""

import argparse
import asyncio
import dataclasses
import itertools
import os
import subprocess
import sys
import threading
import time
import traceback
from concurrent import futures
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import vramq
from tests.support.processes import until
from tests.support.site import JOBS
from vramq.broker.store import keys
from vramq.client import pickles

pytestmark = pytest.mark.transports


def executor(site, **options):
    with mock.patch.dict(os.environ, site.variables):
        return vramq.Executor(**{"vram": "1G", "cwd": site.folder} | options)


def waiter(gate):
    def wait(value=None):
        while not gate.exists():
            time.sleep(0.02)
        return value

    return wait


def test_closures_classes_and_arrays_go_both_ways(lab):
    class Point:
        def __init__(self, x):
            self.x = x

    async def doubled(x):
        return 2 * x

    scale, large = 3, np.arange(500_000)
    with executor(lab) as pool:
        future = pool.submit(lambda point, by: Point(point.x * scale + by), Point(large), by=1)
        chunked = pool.map(divmod, range(5), [2] * 9, chunksize=3)
        awaited = pool.submit(doubled, 4)
    assert isinstance(future, futures.Future)
    assert future.done()
    assert isinstance(future.result(), Point)
    assert np.array_equal(future.result().x, large * 3 + 1)
    assert np.array_equal(lab.client.job(future.job.id).result().x, large * 3 + 1)
    assert (list(chunked), awaited.result()) == ([(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)], 8)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_the_functions_own_exception_comes_back_with_its_traceback(lab):
    class DivergedError(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    def train():
        raise DivergedError(7, "nan")

    def hold_a_lock():
        raise ValueError(threading.Lock())

    with executor(lab) as pool:
        diverged, unpicklable = pool.submit(train), pool.submit(hold_a_lock)
        died, left = pool.submit(os._exit, 9), pool.submit(sys.exit)
        no_result = pool.submit(lambda: threading.Lock())
        with pytest.raises(vramq.InputError, match="cannot be pickled"):
            pool.submit(print, threading.Lock())
    error = diverged.exception()
    assert (type(error), str(error), error.step) == (DivergedError, "loss nan at step 7", 7)
    assert 'raise DivergedError(7, "nan")' in "".join(traceback.format_exception(error))
    assert diverged.job.info().reason == "DivergedError: loss nan at step 7"
    assert "in hold_a_lock" in str(unpicklable.exception().__cause__)
    for future, kind, message in [
        (unpicklable, vramq.JobError, "ValueError: <unlocked"),
        (died, vramq.JobError, "exited with code 9"),
        (left, vramq.JobError, "exited before its function had returned"),
        (no_result, TypeError, "The result cannot be pickled"),
    ]:
        with pytest.raises(kind, match=message):
            future.result()


def test_cancel_wait_and_shutdown_behave_as_the_standard_librarys_do(lab, gate):
    pool = executor(lab, max_workers=1)
    running, *queued = [pool.submit(waiter(gate), number) for number in range(4)]
    until(running.running)
    assert (running.cancel(), queued[0].running()) == (False, False)
    assert (queued[0].cancel(), queued[0].cancel(), queued[0].cancelled()) == (True, True, True)
    assert futures.wait([running, *queued], return_when=futures.FIRST_COMPLETED).done == {queued[0]}
    with pytest.raises(TimeoutError):
        next(pool.map(abs, [1, 2], timeout=0.01))
    called = []
    running.add_done_callback(called.append)
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in queued)
    gate.touch()
    pool.shutdown()
    assert (called, running.result(0)) == ([running], 0)
    assert set(futures.as_completed([running, *queued])) == {running, *queued}
    assert [job.state for job in lab.client.jobs(group=pool.group)] == ["complete"] + [
        "cancelled"
    ] * 5


def test_asyncio_awaits_a_call_and_sees_its_job_cancelled(lab, gate):
    async def main(pool):
        assert await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5) == 32
        future = pool.submit(waiter(gate))
        await asyncio.to_thread(until, future.running)
        future.job.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asyncio.wrap_future(future)
        with mock.patch.dict(os.environ, lab.variables):
            client = vramq.AsyncClient()
        async with client:
            [done] = await client.jobs(group=pool.group, state="complete")
            assert await (await client.job(done.id)).result() == 32
            assert (await client.results(pool.group))[0]["result"] == 32

    with executor(lab) as pool:
        asyncio.run(main(pool))


def test_a_sweep_is_retried_with_more_vram_and_read_into_a_data_frame(lab):
    def train(config, seed=0):
        if config["batch"] > int(os.environ["VRAMQ_VRAM_MB"]):
            raise MemoryError("<b>too large</b>")
        return {"loss": 1 / config["batch"], "weights": [1, 2]}

    with executor(lab) as pool:
        first = [pool.submit(train, {"batch": batch}, seed=1) for batch in (1000, 2000)]
    client = lab.client
    failed = client.jobs(group=pool.group, state="failed")
    assert [(job.id, job.params) for job in failed] == [
        (first[1].job.id, {"batch": "2000", "seed": "1"})
    ]
    for shown in (failed, failed[0], first[1], first[1].job):
        assert "<td>MemoryError: &lt;b&gt;too large&lt;/b&gt;</td>" in shown._repr_html_()
    lab.run("retry", "--group", pool.group, "--vram", "2G")
    assert [future.result()["loss"] for future in client.futures(pool.group)] == [0.001, 0.0005]
    assert client.results(pool.group) == lab.json("results", pool.group)
    table = pd.DataFrame(client.results(pool.group))
    assert table[["batch", "loss"]].values.tolist() == [["2000", 0.0005], ["1000", 0.001]]
    assert pd.DataFrame(client.jobs(group=pool.group))["vram_mb"].tolist() == [1024, 2048]


def test_what_a_map_shares_is_sent_once_and_not_kept_in_redis(lab):
    def kept_bytes():
        return sum(path.stat().st_size for path in lab.home.path.glob("hosts/*/*/payloads/*"))

    before, data = kept_bytes(), os.urandom(3 << 20)
    with executor(lab) as pool:
        configs = [{"nested": [data], "at": at} for at in range(3)]
        for _ in range(2):
            found = pool.map(lambda config: config["nested"][0][config["at"]], configs)
            assert bytes(found) == data[:3]
    assert len(data) < kept_bytes() - before < 1.01 * len(data)
    with mock.patch.dict(lab.variables, VRAMQ_URL=lab.home.redis_url):
        command = lab.store.connection.command
    assert max(command("STRLEN", key) for key in command("KEYS", keys.BLOB + "*")) < 1 << 20


def test_another_python_version_is_named(lab, monkeypatch):
    with executor(lab) as pool:
        plain, code = pool.submit(lambda: [1.5]), pool.submit(lambda: lambda: 1)
    monkeypatch.setattr(pickles, "PYTHON", "3.1")
    assert plain.job.result() == [1.5]
    with pytest.raises(
        vramq.JobError, match=r"holds code of Python 3\.\d+, and this is Python 3.1"
    ):
        code.job.result()
    with pytest.raises(vramq.JobError, match=r"pickled by Python 3.1, but .* is Python 3\.\d+"):
        executor(lab).submit(int).result()


def test_data_over_the_limit_and_another_owners_result_are_refused(lab):
    with executor(lab, owner="bob", python=sys.executable) as pool:
        with pytest.raises(vramq.InputError, match="over 2 GiB"):
            pool.submit(len, np.zeros(2**31 + 1, np.uint8))
        future = pool.submit(len, "abc")
    assert future.result() == lab.client.job(future.job.id, owner="bob").result() == 3
    with pytest.raises(vramq.InputError, match="could run their code as you"):
        lab.client.job(future.job.id).result()


def test_a_returned_instance_leaves_its_class_as_it_was(lab):
    cell = {"__name__": "__main__"}
    exec("SCALE = 2\nclass Model:\n  def scale(self): return SCALE", cell)
    with executor(lab) as pool:
        returned = pool.submit(cell["Model"]).result()
        cell["SCALE"] = 3
        assert returned.scale() == 3
        assert pool.submit(returned.scale).result() == 3


def test_one_odd_ending_leaves_the_other_futures_alone(lab, gate):
    @dataclasses.dataclass(frozen=True)
    class DivergedError(Exception):
        pass

    class Exits:
        def __reduce__(self):
            return sys.exit, (2,)

    def diverge():
        raise DivergedError

    with executor(lab) as pool:
        bystander = pool.submit(waiter(gate), 7)
        frozen, exits = pool.submit(diverge), pool.submit(lambda: Exits())
        frozen.add_done_callback(lambda _: sys.exit())
        gave_up = pool.submit(sys.exit, "bad config")
        errors = [each.exception(120) for each in (frozen, exits, gave_up)]
        gate.touch()
    assert "in diverge" in str(errors[0].__cause__)
    assert "cannot be unpickled here (SystemExit: 2)" in str(errors[1])
    assert "SystemExit: bad config" in str(errors[2])
    assert bystander.result() == 7


def test_a_namespace_gives_parameters_and_a_secret_gives_none(lab):
    with executor(lab) as pool:
        future = pool.submit(
            lambda args, hf_token: {"loss": 1, "passwd": hf_token},
            argparse.Namespace(lr=0.1),
            "abc",
        )
    assert (future.job.info().params, future.job.info().figures) == ({"lr": "0.1"}, {"loss": 1})


def test_a_map_with_a_buffer_keeps_its_chunks_and_reads_only_so_far_ahead(lab):
    numbers = itertools.count()
    with executor(lab) as pool:
        results = pool.map(
            lambda n: (n, os.environ["VRAMQ_JOB_ID"]), numbers, chunksize=3, buffersize=2
        )
        assert len(lab.client.jobs(group=pool.group)) == 2
        found = [*itertools.islice(results, 4)]
        results.close()
        assert [*pool.map(abs, [-1, -2, -3], buffersize=2)] == [1, 2, 3]
        with pytest.raises(ValueError, match="buffersize must be at least 1"):
            pool.map(abs, [1], buffersize=0)
    assert [number for number, _ in found] == [0, 1, 2, 3]
    assert [job == found[0][1] for _, job in found] == [True, True, True, False]
    assert next(numbers) == 12


def test_a_call_finds_the_names_and_the_objects_of_its_script(lab):
    command = [sys.executable, JOBS / "executor_script.py"]
    done = subprocess.run(
        command, env=os.environ | lab.variables, cwd=lab.folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "All is well.\n"), done.stderr
