"""Batch scripts on one host, and the commands that list and change them."""

import os
import re
from datetime import datetime

import pytest

from tests.support.processes import until
from tests.support.slurm import SlurmUser

pytestmark = [pytest.mark.slurm, pytest.mark.transports(in_ci=[])]
WAIT = "until [ -e gate ]; do sleep 0.05; done"


def test_a_script_gets_what_it_asked_for(slurm):
    (slurm.folder / "work").mkdir()
    (slurm.folder / "job.sh").write_text(
        "#!/bin/bash -l\n"
        "#SBATCH -J lost -p gpu -A vision --wckey=x -G 2 -c 1 --mem 1g -t 1-0 --comment='a #1'\n"
        "#SBATCH -o logs/%x-%j.out -e %x.err --mail-type=END --mail-user=nobody@localhost\n"
        'echo "$SLURM_JOB_NAME $SLURM_MEM_PER_NODE $SLURM_CPUS_PER_TASK [$SLURM_NTASKS] $1"\n'
        'echo "$CUDA_VISIBLE_DEVICES $VRAMQ_VRAM_MB $SLURM_SUBMIT_DIR $PWD"\n'
        "squeue -h -j $SLURM_JOB_ID -o '%l|%k|%P|%m|%.4j|%T' >&2\n"
    )
    line = "SBATCH_JOB_NAME=train SBATCH_TIMELIMIT=5 sbatch -H -t 45 -D work job.sh 'set $A'"
    id = int(slurm(line).removeprefix("Submitted batch job "))
    (slurm.folder / "job.sh").unlink()
    assert slurm(f"squeue -h -j {id} -o '%t %r'") == "PD JobHeldUser\n"
    slurm(f"scontrol release {id}")
    assert slurm.ending(id) == "COMPLETED|0:0"
    assert slurm.read(f"work/logs/train-{id}.out").splitlines() == [
        "train 1024 1 [] set $A",
        f"0,1 24576 {slurm.folder} {slurm.folder}/work",
    ]
    assert slurm.read("work/train.err") == "45:00|a #1|gpu|1G|trai|RUNNING\n"
    assert "train 1024" in slurm.site.client.job(id).logs()
    shown = slurm(f"scontrol show job {id}").split()
    assert {f"StdOut={slurm.folder}/work/logs/train-{id}.out", "JobState=COMPLETED"} <= {*shown}
    assert slurm(f"squeue -h -j {id}; sacct -n -j 999999") == ""
    assert slurm(f"sacct -p -j {id} -o jobid,Timelimit").splitlines() == [
        *("JobID|Timelimit|", f"{id}|00:45:00|", f"{id}.batch||")
    ]


def test_a_job_gets_no_gpu_unless_it_asks_and_may_ask_for_a_share(slurm):
    show = 'echo "[${CUDA_VISIBLE_DEVICES-unset}] $VRAMQ_VRAM_MB $A$B"'
    slurm.env |= {"CUDA_VISIBLE_DEVICES": "1", "A": "a", "B": "b"}
    assert slurm.output(show, "exit 3", state="FAILED|3:0") == ["[unset] 0 ab"]
    share = ["#SBATCH --gres=gpu:1 --export=A,B=new", "#VRAMQ --vram=8G"]
    assert slurm.output(*share, show, "kill -9 $$", state="FAILED|0:9") == ["[0] 8192 anew"]
    slurm(f"sbatch --wait --export=NONE -o wrap.out --wrap '{show} $#; exit 7'", status=7)
    assert slurm.read("wrap.out") == "[unset] 0  0\n"


def test_an_array_is_listed_limited_and_cancelled_by_slurms_ids(slurm):
    line = "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_JOB_ID"
    id = slurm.submit("#SBATCH -G 1 --array=1-5:2,10-11%1", line, WAIT)
    slurm.await_text(f"slurm-{id}_1.out", "1/5")
    assert slurm(f"squeue -h -j {id} -o '%i %t %r'").splitlines() == [
        f"{id}_[3,5,10-11%1] PD JobArrayTaskLimit",
        f"{id}_1 R None",
    ]
    after = slurm.submit("true", flags=f"-d afterany:{id}")
    slurm(f"scancel {id}_5 {id}_[10-11]")
    assert slurm(f"squeue -rh -j {id},{after} -t PD -o %i,%r").split() == [
        *(f"{id}_3,JobArrayTaskLimit", f"{after},Dependency")
    ]
    (slurm.folder / "gate").touch()
    assert slurm.ending(after) == "COMPLETED|0:0"
    assert slurm.read(f"slurm-{id}_3.out") == f"{id} 3/5 {id + 1}\n"
    states = ["COMPLETED"] * 2 + [f"CANCELLED by {os.getuid()}"] * 3
    assert slurm(f"sacct -PnX -j {id} -o JobID,State").splitlines() == [
        f"{id}_{index}|{state}" for index, state in zip((1, 3, 5, 10, 11), states, strict=True)
    ]


def test_the_expected_start_allows_for_the_jobs_ahead_as_well_as_for_begin(slurm):
    first = slurm.submit("echo on", WAIT, flags="-G 2 -t 120")
    slurm.await_text(f"slurm-{first}.out", "on")
    later = slurm.submit("true", flags="-G 1 -t 5 --begin now+10minutes")
    never = slurm.submit("true", flags="-G 1 -t 5 --begin now+10minutes --deadline now+1hour")
    why = datetime.fromisoformat(slurm.site.json("why", later)["estimated_start"]).astimezone()
    assert why.timestamp() > slurm.site.store.jobs.get(later).begin_at / 1000
    listed = slurm(f"squeue --start -h -j {later},{never} -S i -o %S").split()
    assert listed == [f"{why:%Y-%m-%dT%H:%M:%S}", "N/A"]


def test_no_start_is_expected_while_no_scheduler_runs(site, tmp_path):
    slurm = SlurmUser(site.up(), tmp_path)
    site.up("--no-scheduler")
    until(lambda: not site.json("status")["scheduler_running"])
    id = slurm.submit("true", flags="-G 1 -t 5")
    assert site.json("why", id)["estimated_start"] is None
    assert slurm(f"squeue --start -h -j {id} -o %S") == "N/A\n"


def test_an_impossible_dependency_stays_pending(slurm):
    failed = slurm.submit("exit 1", flags="-J chain")
    never, rescue = (
        slurm.submit("true", flags=f"-d {k}:{failed}") for k in ("afterok", "afternotok")
    )
    killed = slurm.submit("true", flags=f"-d afternotok:{rescue} --kill-on-invalid-dep=yes")
    assert [slurm.ending(id) for id in (rescue, killed)] == ["COMPLETED|0:0", "CANCELLED|0:0"]
    assert slurm(f"squeue -h -j {never} -o '%T %r'") == "PENDING DependencyNeverSatisfied\n"
    single = slurm.submit("true", flags="-d singleton")
    assert slurm(f"squeue -h -j {single} -o %E") == f"afterany:{never}(unfulfilled)\n"
    slurm("scancel -n ''", status=1)
    slurm("scancel --me -n sbatch -t PENDING")
    assert slurm("squeue -h") == ""


def test_a_job_requeues_itself_and_submits_its_own_copy(slurm):
    id = slurm.submit(
        "#SBATCH -o chain.log --open-mode=append",
        'echo "round ${ROUND:-1}, restart ${SLURM_RESTART_COUNT:-0}"',
        '[ "$ROUND" ] && exit',
        '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; exit 1; }',
        'sbatch -Q -d afterok:$SLURM_JOB_ID --export=ALL,ROUND=2 "$0"',
    )
    assert [slurm.ending(id), slurm.ending(id + 1)] == ["COMPLETED|0:0"] * 2
    assert re.findall("round.*", slurm.read("chain.log")) == [
        *("round 1, restart 0", "round 1, restart 1", "round 2, restart 0")
    ]


def test_signals_reach_the_script_or_the_tasks(slurm):
    task = f"trap 'echo task got USR1' USR1; echo ready; {WAIT}"
    script = ["trap 'echo script got USR1' USR1", f'srun bash -c "{task}" &', WAIT, "wait"]
    id = slurm.submit(*script, flags="-o log")
    slurm.await_text("log", "ready")
    slurm(f"scancel -s USR1 {id}")
    slurm.await_text("log", "task got")
    slurm(f"scancel -b --signal=SIGUSR1 {id}")
    slurm.await_text("log", "script got")
    (slurm.folder / "gate").touch()
    assert slurm.ending(id) == "COMPLETED|0:0"
    assert slurm.read("log").splitlines() == ["ready", "task got USR1", "script got USR1"]


def test_the_notice_and_then_the_time_limit(slurm):
    traps = ["trap 'echo notice' USR1", "trap 'echo stopped; exit 0' TERM", "echo ready"]
    id = slurm.submit(*traps, "while :; do sleep 600 & wait; done", flags="-t 9 --signal=B:10@5")
    slurm.await_text(f"slurm-{id}.out", "ready")
    slurm(f"scontrol update JobId={id} TimeLimit=+1")
    elapsed, limit = slurm(f"sacct -PnX -j {id} -o ElapsedRaw,TimelimitRaw").split("|")
    assert limit == "10\n"
    # Slurm's own limits are whole minutes.
    slurm.site.client.job(id).update(time=f"{int(elapsed) + 12}s")
    assert slurm.ending(id) == "TIMEOUT|0:0"
    log = slurm.read(f"slurm-{id}.out")
    assert re.findall("(?m)^[a-z]+$", log) == ["ready", "notice", "stopped"]
    assert re.search(rf"JOB {id} ON lab CANCELLED AT \S+ DUE TO TIME LIMIT", log)


def test_a_cancelled_task_gets_one_sigterm_and_its_last_words_are_kept(slurm):
    task = "trap 'echo saving; sleep 1; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    id = slurm.submit(f'srun bash -c "{task}"', flags="-o log")
    slurm.await_text("log", "ready")
    slurm(f"scancel {id}")
    assert slurm.ending(id) == f"CANCELLED by {os.getuid()}|0:0"
    assert re.findall("(?m)^sav.*", slurm.read("log")) == ["saving", "saved"]
    assert "TIME LIMIT" not in slurm.read("log")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sbatch none.sh", "sbatch: error: Unable to open file 'none.sh'"),
        ("sbatch --exclusive=user --wrap true", "--exclusive=user is not supported"),
        ("sbatch -C big --wrap true", "No host has the feature 'big'"),
        ("sbatch --wrap 'srun --mpi=pmi2 true'", "mpirun -n $SLURM_NTASKS"),
        ("SLURM_PROLOG=x srun true", "--prolog is not supported"),
        ("srun --jobid 1 true", "vramq exec 1"),
        ("squeue -i 5", "--iterate is not supported"),
        ("sbatch --gres=shard:2 --wrap true", "gpu:1,gpumem:8G"),
        ("sbatch -G 3 --wrap true", "No host has 3 suitable GPUs"),
        ("sbatch -x lab --wrap true", "Every host is excluded"),
        ("sbatch -d afterok:999999 --wrap true", "Job dependency problem"),
        ("srun --mpi=pmix true", "--mpi=pmix is not supported"),
        ("squeue -j 999999", "Invalid job id specified"),
        ("sacct -nu ada -o Account%256 '|' tail -1", "sacct: error:"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(slurm, line, message):
    before = slurm.site.store.jobs.last_id()
    assert message in slurm.run(line, status=1).stderr
    assert slurm.site.store.jobs.last_id() == before


def test_the_admins_presets_are_the_partitions(new_site, tmp_path):
    presets = '{"half": {"vram": "12G", "time": "1h"}, "far": {"host": "other"}}'
    slurm = SlurmUser(new_site(VRAMQ_PRESETS=presets).up(), tmp_path)
    assert slurm("sinfo -o '%P %D %N'") == "PARTITION NODES NODELIST\nhalf* 1 lab\nfar 0 \n"
    assert slurm.output("echo $VRAMQ_VRAM_MB $SLURM_JOB_PARTITION", flags="-G1") == ["12288 half"]
    assert slurm.output("echo $VRAMQ_VRAM_MB") == ["0"]
    assert "invalid partition" in slurm.run("sbatch -p gpu --wrap true", status=1).stderr
    line = "submit --preset half --time 2h --follow --shell 'echo $VRAMQ_VRAM_MB'"
    assert slurm(line) == "12288\n"
    assert slurm("sacct -PnX -o Timelimit").split() == [*["01:00:00"] * 2, "02:00:00"]


def test_an_arrays_first_task_cancels_only_itself_by_its_own_id(slurm):
    line = "[ $SLURM_ARRAY_TASK_ID = 1 ] || { scancel $SLURM_JOB_ID; sleep 600; }"
    id = slurm.submit(line, flags="-a 0-1%1")
    assert slurm.ending(id + 1) == "COMPLETED|0:0"
    assert slurm(f"sacct -PnX -j {id}_0 -o State").startswith("CANCELLED")


def test_a_full_signal_reaches_the_scripts_children(slurm):
    child = f"trap 'echo child' USR1; echo ready; {WAIT}"
    id = slurm.submit(
        "trap 'echo script' USR1", f'bash -c "{child}" &', WAIT, "wait", flags="-o log"
    )
    slurm.await_text("log", "ready")
    slurm(f"scancel -f -s USR1 {id}")
    for word in ("child", "script"):
        slurm.await_text("log", word)
    (slurm.folder / "gate").touch()
    assert slurm.ending(id) == "COMPLETED|0:0"
