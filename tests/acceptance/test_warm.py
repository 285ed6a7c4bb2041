"""Warm functions, and the client for asyncio."""

import asyncio
import concurrent.futures
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

import vramq
from tests.support.processes import alive, kill, until
from tests.support.site import JOBS
from vramq.broker.store import keys

pytestmark = pytest.mark.transports

WORK = "warm_functions:work"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    shutil.copy(JOBS / "warm_functions.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def call(lab):
    return lambda *args, **options: lab.client.call(WORK, args, **{"vram": "4G"} | options)


def loads(here):
    return sorted((here / "loads").read_text().split())


def live(lab):
    return lab.store.jobs.find(
        lab.store.jobs.in_states(["queued", "starting", "running", "stopping"])
    )


def booked_mb(lab):
    return sum(card["booked_mb"] for card in lab.json("gpus"))


def test_calls_share_one_process_which_keeps_its_booking(lab, call, here):
    pids = {call(idle="1h").result(60) for _ in range(20)}
    assert (len(pids), len(loads(here))) == (1, 1)
    assert (alive(pids.pop()), booked_mb(lab)) == (True, 4096)


def test_a_process_that_idles_leaves_nothing_behind(lab, call):
    pid = call(idle="0.5s").result(60)
    until(lambda: not live(lab))
    assert (alive(pid), booked_mb(lab)) == (False, 0)
    until(lambda: not lab.store.connection.command("KEYS", "vramq:pool:*"))


def test_more_start_while_calls_queue_but_only_one_on_a_card(lab, call, here):
    calls = [call("until go") for _ in range(6)]
    until(lambda: (here / "loads").exists() and len(loads(here)) == 2)
    lab.barrier()
    (here / "go").touch()
    assert len({each.result() for each in concurrent.futures.as_completed(calls, 60)}) == 2
    assert (loads(here), [job.state for job in live(lab)]) == (["0", "1"], ["running"] * 2)


def test_an_exception_or_a_crash_fails_only_its_own_call(lab, call, here):
    calls = [call(what, gpus=2) for what in ("raise", "word", "crash", "word")]
    with pytest.raises(
        vramq.JobError, match=r'(?s)ValueError: bad input.*warm_functions.py", line'
    ):
        calls[0].result(60)
    with pytest.raises(vramq.JobError, match="exited with code 9"):
        calls[2].result(60)
    assert [calls[1].result(60), calls[3].result(60)] == ["old", "old"]
    assert not alive(int((here / "child").read_text()))


def test_so_does_the_loss_of_the_whole_job(lab, call, here):
    first, second = call("until go", gpus=2), call("word", gpus=2)
    until((here / "busy").exists)
    kill(until(lambda: live(lab)[0].attempts[0].members[0].pid))
    (here / "go").touch()
    with pytest.raises(vramq.JobError, match="killed by SIGKILL"):
        first.result(60)
    assert second.result(60) == "old"


def test_a_set_up_that_fails_fails_the_waiting_calls_and_is_tried_again_later(lab, call, here):
    (here / "broken").touch()
    with pytest.raises(vramq.JobError, match="OSError: no weights"):
        list(lab.client.map(WORK, ["pid"] * 50, gpus=2))
    assert len(loads(here)) == 1
    (here / "broken").unlink()
    until(lambda: not live(lab))
    assert call("word", gpus=2).result(60) == "old"


def test_changed_code_is_never_served_by_an_old_process(call, here):
    path = here / "warm_functions.py"
    for before, after in (("old", "new"), ("new", "end")):
        assert call("word").result(60) == before
        path.write_text(path.read_text().replace(f'"{before}"', f'"{after}"'))
    assert call("word").result(60) == "end"


def test_it_leaves_for_a_job_of_its_priority_after_the_call_in_flight(lab, call, here):
    busy = call("until go", gpus=2, vram="20G")
    until((here / "busy").exists)
    humble = lab.submit("true", vram="8G", priority=2)
    lab.barrier()
    assert [job.state for job in live(lab)] == ["running", "queued"]
    equal = lab.submit("true", vram="8G")
    until(lambda: live(lab)[0].state == "stopping")
    (here / "go").touch()
    assert busy.result(60) > 0
    assert [info.state for info in lab.client.wait([equal, humble], 60)] == ["complete"] * 2


def test_a_call_times_out_in_the_queue_or_at_its_limit(call):
    options = {"gpus": 2, "time": "4s"}
    pid = call(**options).result(60)
    endless, waiting = call("until never", **options), call(queue_timeout=0.2, **options)
    with pytest.raises(TimeoutError, match="queue_timeout"):
        waiting.result(60)
    with pytest.raises(vramq.JobError, match="time limit of 4s"):
        endless.result(60)
    assert call(**options).result(60) == pid


def test_a_running_call_can_be_cancelled_and_its_process_serves_the_next(call, here):
    pid = call(gpus=2).result(60)
    endless = call("until never", gpus=2)
    until((here / "busy").exists)
    with pytest.raises(TimeoutError, match="The call did not end within 0 s"):
        endless.exception(0)
    assert endless.cancel()
    assert call(gpus=2).result(60) == pid


@pytest.mark.slow
def test_calls_outlast_the_daemons_and_redis(new_site, here):
    site = new_site().up(cards="1x24G")
    first, second = (site.client.call(WORK, [what]) for what in ("until go", "pid"))
    until((here / "busy").exists)
    site.run("down")
    (here / "go").touch()
    site.up(cards="1x24G")
    assert (first.result(60), len(loads(here))) == (second.result(60), 1)


def test_a_suspended_caller_gets_its_result_and_leaves_none_behind(lab, here):
    def streams():
        command = lab.store.connection.command
        return [key for key in command("KEYS", keys.REPLIES + "*") if command("XLEN", key)]

    until(lambda: not streams())
    code = f"import vramq; print(vramq.Client().call({WORK!r}, ['until go'], vram='4G').result())"
    env = os.environ | lab.variables
    with subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE) as caller:
        try:
            until((here / "busy").exists)
            caller.send_signal(signal.SIGSTOP)
            (here / "go").touch()
            [key] = until(streams)
            assert 29 < lab.store.connection.command("ZSCORE", keys.EXPIRING, key) / 86400_000 < 31
        finally:
            (here / "go").touch()
            caller.send_signal(signal.SIGCONT)
        assert alive(int(caller.communicate(timeout=60)[0]))
    assert streams() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": 1}, "do not take `retries`"),
        ({"vram": "99G"}, "No card holds"),
        ({"idle": "x"}, "idle:"),
    ],
)
def test_bad_options(call, options, message):
    with pytest.raises(vramq.InputError, match=message):
        call(**options)


def test_the_async_client(lab, here):
    async def main(client):
        pid = await (await client.call(WORK, gpus=2)).result(60)
        task = asyncio.create_task(client.map(WORK, ["until never"] * 3, gpus=2))
        await asyncio.to_thread(until, (here / "busy").exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await client.map(WORK, ["word", "pid"], gpus=2) == ["old", pid]

        assert await client.map("math:pow", [2, 3], [2, 2], gpus=0) == [4, 9]
        jobs = await client.submit(["echo", "{index}"], array="1-2", gpus=0)
        assert sorted([await job.logs() async for job in client.as_completed(jobs, 60)]) == [
            "1\n",
            "2\n",
        ]
        later = await client.submit(["true"], begin="1h")
        for wait in (client.wait([later], 0.1), later.result(0.1)):
            with pytest.raises(TimeoutError, match="The wait timed out"):
                await wait
        with pytest.raises(vramq.InputError, match="Give a list"):
            await client.wait(later)
        await later.cancel()
        assert (await later.wait(0)).state == "cancelled"
        assert [info.id for info in await client.wait([later, *jobs], 0)] == [
            job.id for job in (later, *jobs)
        ]

        endless = await client.call(WORK, ["until never"], gpus=2)
        with pytest.raises(TimeoutError, match="The wait timed out"):
            await endless.result(0.1)
        await endless.cancel()
        await client.close()

    with mock.patch.dict(os.environ, lab.variables):
        asyncio.run(main(vramq.AsyncClient()))


@pytest.mark.slow
def test_a_process_that_is_preempted_while_it_starts_fails_no_call(
    site, tmp_path, monkeypatch, gate
):
    site.up(cards="1x24G")
    shutil.copy(JOBS / "warm_functions.py", tmp_path)
    (slow := tmp_path / "slow").mkdir()
    (slow / "sitecustomize.py").write_text(
        "import os, signal, time\nopen('starting', 'w').close()\n"
        "while not os.path.exists('gate') and signal.SIGTERM not in signal.sigpending():\n"
        "    time.sleep(0.02)\nopen('gate', 'w').close()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    call = site.client.call("warm_functions:work", ["word"], vram="20G", env={"PYTHONPATH": slow})
    until((tmp_path / "starting").exists)
    site.submit("true", vram="20G", priority=5).result(60)
    assert call.result(60) == "old"
