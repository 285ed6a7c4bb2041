"""A researcher's day in real Jupyter kernels, and the Optuna example."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import until
from tests.support.site import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]

DEFINE = """
import dataclasses, os, traceback, pandas as pd, torch, vramq

@dataclasses.dataclass
class Config:
    width: int

def trainer(data):
    def train(config):
        if config.width > 45 and int(os.environ["VRAMQ_VRAM_MB"]) < 2048:
            raise MemoryError(f"no room for {config.width}")
        return {"loss": sum(data) / config.width}
    return train
"""
SWEEP = """
with vramq.Executor(vram="1G", group="width", notify=os.environ["HOOK"]) as pool:
    futures = [pool.submit(trainer([1, 2]), Config(width)) for width in range(1, 51)]
traceback.print_exception(futures[-1].exception())
"""
TENSORS = """
weights = torch.ones(2000, 1000)
doubled = vramq.Executor(vram="1G").submit(lambda: (Config(1), weights * 2))
config, tensor = doubled.result()
assert (config, tensor.sum()) == (Config(1), 4e6)
doubled
"""
AFTER_A_RESTART = """
import pandas as pd, vramq
client = vramq.Client()
for job in client.jobs(group="width", state="failed"):
    client.job(job.id).retry(vram="2G")
assert [f.result()["loss"] for f in client.futures("width")] == [3 / w for w in range(1, 51)]
assert client.job(51).result()[0].width == 1
table = pd.DataFrame(client.results("width"))
print(table.shape, table.loc[0, "width"])
"""


def run_notebook(site, *cells, **variables):
    import nbclient
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    resources = {"metadata": {"path": site.folder}}
    client = nbclient.NotebookClient(notebook, timeout=600, resources=resources)
    client.execute(env=os.environ | site.variables | variables)
    return [cell.outputs for cell in notebook.cells]


def test_a_sweep_from_a_notebook_is_retried_after_a_restart(site, new_webhook):
    hook = new_webhook()
    site.up()
    _, sweep, tensors = run_notebook(site, DEFINE, SWEEP, TENSORS, HOOK=hook.url)
    assert 'raise MemoryError(f"no room for {config.width}")' in "".join(o.text for o in sweep)
    assert "<td>complete</td>" in tensors[-1].data["text/html"]
    until(lambda: hook.bodies)
    [[printed]] = run_notebook(site, AFTER_A_RESTART)
    assert printed.text == "(50, 4) 50\n"
    until(lambda: hook.bodies[-1]["group"]["counts"] == {"complete": 50})
    assert hook.bodies[0]["group"]["counts"] == {"complete": 45, "failed": 5}


def test_the_optuna_study_runs_its_trials_as_jobs(site):
    site.up()
    command = [sys.executable, ROOT / "examples" / "optuna_study.py"]
    printed = subprocess.check_output(command, env=os.environ | site.variables, text=True)
    rows = site.json("results", printed.split()[-1])
    assert (len(rows), rows[0]["pruned"]) == (16, False)
    assert f"The best loss is {rows[0]['result']:.3g}, with {{'lr': {rows[0]['lr']}," in printed
