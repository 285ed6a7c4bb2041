"""Sweeps, their results, snapshots and pipelines."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.processes import until
from tests.support.site import ROOT

pytestmark = pytest.mark.transports

TRIAL = "import sys, vramq; lr = float(sys.argv[1]); vramq.report(loss=1 / lr, note='=x')"
TRIAL += "; print('lr', lr)"


def test_a_sweep_is_one_group_with_results(lab):
    sweep = ["--group", "lr", "--vram", "1G", "--param", "lr=2,0,4"]
    assert "3 jobs queued" in lab.run("submit", *sweep, "--", "python", "-c", TRIAL, "{lr}").stdout
    lab.run("wait", "--group", "lr", status=1)
    [line] = [line for line in lab.run("ls").stdout.splitlines() if " lr " in line]
    assert line.endswith("3/3   2 complete, 1 failed")
    rows = lab.json("results", "lr")
    assert [(row["lr"], row["loss"]) for row in rows] == [("4", 0.25), ("2", 0.5), ("0", None)]
    csv = lab.run("results", "lr", "--csv", "--sort", "loss", "--desc").stdout.splitlines()
    assert csv[:2] == ["id,state,lr,loss,note", f"{rows[1]['id']},complete,2,0.5,'=x"]
    assert f"==> job {rows[0]['id']} lr=4 <==\nlr 4.0\n" in lab.run("logs", "--group", "lr").stdout
    assert f"Queued again: job {rows[2]['id']}." in lab.run("retry", "--group", "lr").stdout


def test_complete_jobs_come_first_whatever_the_others_reported(lab):
    code = "import sys, vramq; n = int(sys.argv[1]); vramq.report(loss=n); sys.exit(n in (1, 4))"
    lab.client.wait(lab.python(code, "{n}", param="n=1,2,3,4", group="best"), 60)

    def order(**options):
        return "".join(row["n"] for row in lab.client.results("best", **options))

    assert (order(), order(sort="loss", desc=True), order(sort="n")) == ("2314", "3241", "1234")
    assert lab.json("results", "best") == lab.client.results("best")


def test_wait_draws_one_bar_for_a_sweep(lab):
    lab.client.wait(lab.submit("true", array="1-4", group="bar"), 60)
    master, terminal = pty.openpty()
    assert lab.spawn("wait", "--group", "bar", stderr=terminal, env={"TERM": "xterm"}).wait(60) == 0
    assert b"100%  4 complete" in os.read(master, 65536)
    os.close(master), os.close(terminal)


def test_the_cap_holds_and_a_cancel_starts_no_more(lab, gate):
    script = f"until [ -e {gate}$VRAMQ_ARRAY_INDEX ]; do sleep 0.05; done"
    jobs = lab.submit(script, shell=True, array="0-5%2", group="capped")
    gate.with_name("gate0").touch()
    jobs[0].result(60)
    until(lambda: jobs[2].info().state == "running")
    lab.barrier()
    assert "one of its group's 2 slots" in lab.run("why", jobs[3].id).stdout
    lab.run("cancel", "--group", "capped")
    assert [info.attempts for info in lab.client.wait(jobs, 60)] == [1, 1, 1, 0, 0, 0]


def test_a_bad_row_queues_nothing(lab):
    (lab.folder / "jobs.csv").write_text("command,vram\ntrue,1G\ntrue,99G\n")
    before = lab.store.jobs.last_id()
    assert (
        "jobs.csv line 3: No card holds" in lab.run("submit", "--file", "jobs.csv", status=2).stderr
    )
    assert lab.store.jobs.last_id() == before


@pytest.fixture
def project(tmp_path):
    files = {
        ".gitignore": "data.txt\nout*\n",
        "data.txt": "data",
        "pkg/__init__.py": "",
        "pkg/model.py": "WORD = 'old'",
        "config.yaml": "old",
        "run.sh": '#!/bin/sh\ncd "$(dirname "$0")" && python train.py "$@" # old\n',
        "guarded.sh": """#!/bin/bash -e
export PYTHONPATH=.
main() { cd "$(dirname "${BASH_SOURCE[0]}")"; python train.py "$@"; }
if [[ "${BASH_SOURCE[0]}" == "$0" ]]; then main "$@"; fi
[[ $- == *e* ]]
""",
        "metrics.yaml": "",
        "train.py": """
import inspect, multiprocessing, pathlib, sys
from pkg import model
def word(): return 'old' + model.WORD
if __name__ == '__main__':
    with multiprocessing.get_context('spawn').Pool(1) as pool:
        text = pool.apply(word) + open(sys.argv[2]).read() + open('data.txt').read()
    assert 'WORD' in inspect.getsource(model)
    pathlib.Path('metrics.yaml').write_text('written')
    pathlib.Path(sys.argv[1]).write_text(text)
    (pathlib.Path(__file__).parent / (sys.argv[1] + '-too')).touch()
""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for script in tmp_path.glob("*.sh"):
        script.chmod(0o755)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    return tmp_path


def test_a_snapshot_runs_the_old_code_on_the_real_data(lab, project):
    blocker = lab.gated()
    starts = [["python", "-u", "train.py"], [sys.executable, "-m", "train"], ["./run.sh"]]
    starts += [["./guarded.sh"], ["sh", "-c", 'bash -e guarded.sh "$@"', "sh"]]
    there = {"cwd": project, "snapshot": True, "after": blocker.job}
    jobs = [lab.submit(*s, f"out{n}", "config.yaml", **there) for n, s in enumerate(starts)]
    for name in ("pkg/model.py", "config.yaml", "run.sh", "guarded.sh", "train.py"):
        (project / name).write_text("broken (")
    (project / "data.txt").write_text("new")
    blocker.exit()
    for number, job in enumerate(jobs):
        assert (job.wait(60).state, job.logs()) == ("complete", "")
        assert (project / f"out{number}").read_text() == "oldoldoldnew"
        assert (project / f"out{number}-too").exists()
    assert (project / "metrics.yaml").read_text() == "written"


def test_a_snapshot_has_a_size_limit(lab, project):
    (project / "weights.bin").write_bytes(bytes(33 << 20))
    refusal = lab.run("submit", "--snapshot", "true", cwd=project, status=2).stderr
    assert "over 32 MiB" in refusal
    assert "weights.bin" in refusal
    (project / "weights.bin").write_bytes(os.urandom(1 << 20))
    assert lab.submit("true", cwd=project, snapshot=True).wait(60).state == "complete"


def test_without_a_snapshot_the_commands_tell_of_changed_code(lab, project):
    script = "touch out.py; [ {index} = 1 ] && echo 1 >> pkg/model.py; true"
    jobs = lab.submit(script, shell=True, array="0-2%1", group="edited", cwd=project)
    lab.client.wait(jobs, 60)
    for words in (["results", "edited"], ["wait", "--group", "edited"], ["wait", jobs[2].id]):
        assert f"(pkg/model.py), before the start of {jobs[2].id}." in lab.run(*words).stderr
    assert "changed" not in lab.run("wait", jobs[0].id).stderr


def test_a_pipeline_over_jobs_and_groups(lab):
    first = lab.gated()
    lab.run(
        "submit",
        "--group",
        "stage",
        "--array",
        "0-1",
        "--after",
        first.job.id,
        "--",
        "test",
        "{index}",
        "=",
        "0",
    )
    strict, loose = (
        lab.submit("true", after="stage", group="next"),
        lab.submit("true", after_any="stage"),
    )
    assert "waits for 2 jobs:" in lab.run("why", strict.id).stdout
    first.exit()
    assert loose.wait(60).state == "complete"
    assert "which it needs, ended as failed" in lab.run("wait", strict.id, status=1).stderr
    assert f"again: job {strict.id}" in lab.run("retry", "--group", "next").stdout
    assert (
        "no group 'stgae'"
        in lab.run("submit", "--dry-run", "--after", "stgae", "true", status=2).stderr
    )
    assert "no job 99999" in lab.run("submit", "--after", "99999", "true", status=2).stderr


def test_the_pipeline_example(lab):
    script = ["sh", ROOT / "examples" / "pipeline.sh"]
    output = subprocess.check_output(script, env=os.environ | lab.variables, text=True)
    assert [line.split()[2] for line in output.splitlines()[-4:]] == ["lr", "0.3", "0.1", "0.01"]
