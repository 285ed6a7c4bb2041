"""Jobs that hold the room which the jobs that they wait for need."""

import pytest

from tests.support.processes import until
from tests.support.site import JOBS
from vramq.scheduler import deadlocks

PARENTS = {
    "result": "import vramq; vramq.Client().submit(['true']).result()",
    "follow": "import os; os.execvp('submit', ['submit', '--follow', 'true'])",
    "async": "import asyncio, vramq\n"
    "async def main(): await (await vramq.AsyncClient().submit(['true'])).wait()\n"
    "asyncio.run(main())",
    "warm": "import vramq; vramq.Client().call('warm_functions:work').result()",
}


def parent(lab, code, **options):
    variables = lab.variables | {"PYTHONPATH": str(JOBS)}
    return lab.python(code, env=variables, **{"vram": None} | options)


@pytest.mark.parametrize("code", PARENTS.values(), ids=PARENTS)
def test_why_and_the_waiting_call_name_the_cause(lab, code):
    job = parent(lab, code, gpus=2)
    cause = f"Deadlock: job {job.id} is waiting for job {job.id + 1}, which cannot start"
    until(lambda: cause in job.logs())
    for id in (job.id, job.id + 1):
        assert cause in lab.run("why", id).stdout


def test_it_is_no_deadlock_while_another_job_will_make_room(lab):
    other = lab.gated(vram=None)
    other.started()
    job = parent(lab, PARENTS["result"])
    until(lambda: any(token.startswith(f"{job.id}-") for token in lab.store.waits.current()))
    cluster = lab.store.cluster_state.current()
    assert deadlocks.find(lab.store, cluster, cluster.ready_sets) is None
    other.exit()
    assert (job.wait(60).state, job.logs()) == ("complete", "")


def test_a_timeout_names_a_deadlock_over_a_groups_slots(lab):
    code = """
import contextlib, vramq, warnings
child = vramq.Client().submit(['true'], group='g', max_running=1)
with warnings.catch_warnings(record=True) as heard:
    while not heard:
        with contextlib.suppress(TimeoutError):
            child.wait(0.2)
child.wait(0.2)"""
    info = parent(lab, code, group="g", max_running=1).wait(60)
    assert "TimeoutError: " in info.reason
    assert f"Deadlock: job {info.id} is waiting" in info.reason


def test_the_timeout_of_a_warm_call_names_the_deadlock(lab):
    code = """
import time, vramq, warnings
with warnings.catch_warnings(record=True) as heard:
    call = vramq.Client().call('warm_functions:work')
    while not heard:
        time.sleep(0.1)
call.result(0.5)"""
    info = parent(lab, code, gpus=2).wait(60)
    assert f"TimeoutError: Deadlock: job {info.id} is waiting" in info.reason
