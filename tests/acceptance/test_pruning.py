"""Curves and `prune`, through real jobs."""

import os
import time
from unittest import mock

import pytest

import vramq
from tests.support.processes import until

pytestmark = pytest.mark.transports


def test_a_pruned_trial_frees_its_card_and_fails_nothing(lab):
    script = """echo '{"step": 0, "loss": 9}' >> $VRAMQ_REPORT
    echo '{"step": 1, "loss": {n}}' >> $VRAMQ_REPORT; test {n} = 5 || exec sleep 600"""
    group = f"trials-{lab.store.jobs.last_id()}"
    pruned, whole = lab.submit("sh", "-c", script, param="n=1,5", group=group)
    waiting = lab.submit("true", group=group, hold=True)
    after = lab.submit("true", after=group)
    until(lambda: pruned.history() == [{"step": 0, "loss": 9}, {"step": 1, "loss": 1}])
    assert lab.run("prune", pruned.id, waiting.id).stdout == "Pruned 2 jobs.\n"
    assert "was pruned by" in lab.run("wait", "--group", group).stderr
    assert (after.wait(60).state, pruned.result()) == ("complete", None)
    assert "Only a trial that waits or runs" in lab.run("prune", whole.id, status=1).stderr

    rows = [(row["id"], row["state"], row["pruned"]) for row in lab.json("results", group)]
    assert rows == [(each.id, "complete", each is not whole) for each in (whole, pruned, waiting)]
    assert lab.run("results", group, "--history", "--csv").stdout.split() == [
        "id,step,loss",
        *(f"{pruned.id},0,9", f"{pruned.id},1,1", f"{whole.id},0,9", f"{whole.id},1,5"),
    ]
    waiting.retry()
    assert (waiting.wait(60).pruned, waiting.info().attempts) == (False, 1)


def test_a_history_goes_on_in_the_next_attempt(lab):
    script = 'echo "{\\"n\\": $VRAMQ_ATTEMPT}" >> $VRAMQ_REPORT; test $VRAMQ_ATTEMPT = 2'
    job = lab.submit("sh", "-c", script, retries=1)
    job.wait(60)
    assert job.history() == [{"step": 0, "n": 1}, {"step": 1, "n": 2}]


def test_the_future_of_a_pruned_call_raises(lab):
    with mock.patch.dict(os.environ, lab.variables), vramq.Executor(vram="1G") as pool:
        future = pool.submit(time.sleep, 600)
        until(future.running)
        future.job.prune()
        with pytest.raises(vramq.JobError, match="was pruned"):
            future.result(60)
