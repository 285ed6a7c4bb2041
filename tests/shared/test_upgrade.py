"""Root supervisors and launchers run from the installed package, which an upgrade replaces."""

import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import releases
from tests.support.processes import alive, until
from tests.support.site import ROOT

pytestmark = pytest.mark.shared
INSTALL = "/var/lib/install"
WAIT = "echo $$ > started-$1; until [ -e go ]; do sleep 0.05; done"
BATCH = f"""#!/bin/sh
#SBATCH --ntasks=2 --output=batch.out
{WAIT}
srun sh -c 'echo task $SLURM_PROCID of $(id -un)' | sort
"""
WARM = """
import os, time, vramq

@vramq.warm(setup=dict)
def late(state):
    open("started-warm", "w").write(str(os.getpid()))
    while not os.path.exists("go"):
        time.sleep(0.05)
    return "served"
"""


def install(lab, version, copy_files):
    """Replaces the package in an environment that takes all others from the tests' own."""
    packages = sysconfig.get_path("purelib", vars={"base": INSTALL})
    lab.root.sh(
        f"""[ -e {INSTALL} ] || {sys.executable} -m venv --without-pip {INSTALL}
        cd {packages}; rm -rf vramq vramq-*; mkdir vramq-{version}.dist-info; {copy_files}
        printf 'Name: vramq\\nVersion: {version}\\n' > vramq-{version}.dist-info/METADATA
        echo {Path(pytest.__file__).parents[1]} > others.pth"""
    )


def test_running_jobs_of_0_3_0_go_on_through_an_upgrade(new_machine):
    lab = new_machine()
    ada, vramq = lab.ada, f"{INSTALL}/bin/python -m vramq"
    releases.archive("0.3.0", lab.path("/run/old.tar"))
    install(
        lab, "0.3.0", "mkdir /run/old; tar -C /run/old -xf /run/old.tar; cp -rL /run/old/vramq ."
    )
    up = f"{vramq} up --shared --name lab --fake-gpus 2x24G --no-flower"
    lab.root.sh(up)
    for name, text in {"job.sbatch": BATCH, "serving.py": WARM}.items():
        ada.file(name).write_text(text)
    submit = f"{vramq} submit --vram 1G"
    ada.sh(
        f"""{submit} sh -c '{WAIT}; id -un' sh plain
        {submit} --tasks 2 sh -c '{WAIT}; echo rank $RANK' sh tasks
        {submit} sh -c '{WAIT}' sh cancelled
        {vramq} slurm sbatch job.sbatch batch"""
    )
    call = "import serving, vramq; print(vramq.Client().call(serving.late, vram='1G').result())"
    caller = ada.spawn(f"{INSTALL}/bin/python", "-B", "-c", call)
    names = ("plain", "tasks", "cancelled", "batch", "warm")
    pids = {name: int(ada.await_file(f"started-{name}")) for name in names}

    install(lab, "0.4.0", f"cp -rL {ROOT}/vramq .")
    assert "The store is migrated" in lab.root.sh(up)
    assert all(map(alive, pids.values()))
    assert ada.output("id -un") == "ada\n"
    ada.run("cancel", 3)
    until(lambda: not alive(pids["cancelled"]))
    ada.sh("touch go")

    ada.run("wait", "1,2,4")
    assert [ada.json("show", id)["attempts"] for id in (1, 2, 3, 4)] == [1] * 4
    assert ada.run("logs", 1).stdout == "ada\n"
    assert sorted(ada.run("logs", 2).stdout.splitlines()) == ["rank 0", "rank 1"]
    assert ada.file("batch.out").read_text() == "task 0 of ada\ntask 1 of ada\n"
    assert caller.communicate()[0] == "served\n"
    until(lambda: not alive(pids["warm"]))
