"""What scripts from other clusters take for granted."""

import os
import time

import pytest

from tests.support.processes import until
from vramq.broker.errors import InputError
from vramq.slurm import directives, job_folder, script_checks

pytestmark = pytest.mark.slurm


def test_a_script_has_its_functions_its_path_its_end_and_a_folder_of_its_own(slurm):
    (slurm.folder / "my jobs").mkdir()
    (slurm.folder / "my jobs" / "job.sh").write_text("""#!/bin/bash
#SBATCH -t 1- -o out
module load a; srun bash -c 'module load b'
scontrol show job $SLURM_JOB_ID | grep Command=
echo $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME)) $SLURM_JOB_START_TIME
touch $SLURM_TMPDIR/data && echo $SLURM_TMPDIR
sstat -nP -o JobID -j $SLURM_JOB_ID
""")
    define = 'module() { echo "module $*"; }; export -f module'
    id = int(slurm(f"{define}; sbatch --parsable --wait 'my jobs/job.sh'"))
    *lines, times, folder, step = slurm.read("out").splitlines()
    assert lines == ["module load a", "module load b", f"   Command={slurm.folder}/my jobs/job.sh"]
    assert (times.split()[0], int(times.split()[1]) <= time.time()) == ("86400", True)
    assert (os.path.exists(folder), step) == (False, f"{id}.batch")
    assert "State: COMPLETED (exit code 0)" in slurm(f"seff {id}")


def test_the_folder_of_a_killed_job_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "vramq-job-1-a" / "left").mkdir(parents=True)
    (tmp_path / "vramq-job-1-a.lock").touch()
    with job_folder.temporary("2", "b") as running:
        monkeypatch.setattr("tempfile.tempdir", running)
        with job_folder.temporary("3", "c"):
            assert len(os.listdir(tmp_path)) == 4
        assert os.path.isdir(running)
    assert os.listdir(tmp_path) == []


def test_an_exclusive_job_waits_for_the_host_and_then_has_all_of_it(slurm):
    before = slurm.site.gated(gpus=0, vram=None, cpus=0.1)
    before.started()
    id = slurm.submit("echo $CUDA_VISIBLE_DEVICES; sleep 600", flags="--exclusive -o out")
    assert f"all of lab, which is in use by job {before.job.id}" in slurm(f"vramq why {id}")
    before.exit()
    slurm.await_text("out", "0,1")
    after = slurm.site.gated(gpus=0, vram=None, cpus=0.1)
    assert f"taken whole by job {id}" in slurm(f"vramq why {after.job.id}")
    assert "AllocTRES=cpu=" in slurm("scontrol show node lab")
    slurm(f"scancel {id}")
    after.started()


def test_an_exclusive_job_keeps_off_a_host_with_a_card_that_is_reserved(slurm):
    kept = slurm.site.json("reserve", "lab:1", "--for", "ada", "--until", "1h")
    id = slurm.submit("true", flags="--exclusive")
    slurm.site.barrier()
    state, why = slurm(f"squeue -h -j {id} -o %T"), slurm(f"vramq why {id}")
    slurm.site.run("unreserve", kept["id"])
    assert (state, "ada" in why, slurm.ending(id)) == ("PENDING\n", True, "COMPLETED|0:0")


def test_a_node_is_reserved_once_its_reservation_has_begun(slurm):
    def states():
        return slurm("sinfo -h -n lab -t resv -O StateCompact,StateLong,StateComplete").split()

    kept = [slurm.site.json("reserve", "lab", "--for", "ada", "--begin", "1d", "--until", "2d")]
    try:
        assert slurm("sinfo -h -n lab -o %t") == "idle\n"
        kept.append(slurm.site.json("reserve", "lab:1", "--for", "ada", "--until", "1h"))
        assert states() == ["resv", "reserved", "idle+reserved"]
        assert "State=IDLE+RESERVED" in slurm("scontrol show node lab")
        slurm.site.gated(time="1h").started()
        assert states() == ["mix", "mixed", "mixed+reserved"]
    finally:
        for each in kept:
            slurm.site.run("unreserve", each["id"])


def test_after_waits_only_for_a_start(slurm):
    first, never = slurm.site.gated(hold=True), slurm.site.gated(hold=True)
    ids = [slurm.submit("true", flags=f"-d after:{each.job.id}") for each in (first, never)]
    assert slurm(f"squeue -h -j {ids[0]} -o %E") == f"after:{first.job.id}(unfulfilled)\n"
    slurm(f"scontrol release {first.job.id}; scancel {never.job.id}")
    ids.append(slurm.submit("true", flags=f"-d after:{first.job.id}"))
    assert [*map(slurm.ending, ids)] == ["COMPLETED|0:0"] * 3
    assert first.job.info().state == "running"


def test_the_cap_of_an_array_can_be_set_and_raised(slurm):
    def running():
        return slurm(f"squeue -h -t R -j {id} -o %K").split()

    id = slurm.submit("sleep 600", flags="-H -a 0-2 -G 1 --gres=gpumem:1g")
    slurm(f"scontrol update JobId={id} ArrayTaskThrottle=1; scontrol release {id}")
    until(lambda: running() == ["0"])
    assert slurm(f"squeue -h -t PD -j {id} -o '%i %r'") == f"{id}_[1-2%1] JobArrayTaskLimit\n"
    slurm(f"scontrol update JobId={id} ArrayTaskThrottle=0")
    until(lambda: running() == ["0", "1", "2"])
    single = slurm.submit("true", flags="-H -a 0-2 -d singleton")
    assert slurm(f"squeue -h -j {single} -o %i") == f"{single}_[0-2%1]\n"


def test_a_script_that_a_signal_ends_gives_1(slurm):
    slurm("sbatch --wait --wrap 'kill -9 $$'", status=1)


def test_every_listing_takes_all_of_its_fields(slurm):
    id = slurm.submit("true", flags="-H")
    for command in ("squeue -o %all", "sinfo -o %all", "sacct -lP"):
        header, *rows = slurm(command).splitlines()
        assert {row.count("|") for row in rows} == {header.count("|")}
    assert slurm(f"sacct -Pn -j {id} -S 01/01 -o Group,UserCPU,Alloc").count("|") == 2


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        ("srun -n $N \\\n  --mpi=pmi2 a", "line 2 of the script: srun: --mpi=pmi2"),
        ("time srun --multi-prog a", "line 2 of the script: srun: --multi-prog"),
        ("#PBS -l nodes=2\ntrue", "A #PBS line"),
        ("if false; then\nsrun --x11 a\nfi", ["line 3"]),
        ("f() {\nsrun --x11 a\n}\nexit\nsrun --x11 a", ["line 3", "line 6"]),
        ("#SBATCH -t 5\n#PBS -l nodes=2", ["A #PBS"]),
        ("srun -n $(nvidia-smi -L | wc -l) a\necho 'x\nsrun --x11 a'\n#PBS -l a", []),
        ("cat <<'E'\nsrun --x11 a\nE\n# srun --x11 a", []),
        ("srun --mpi=$KIND $FLAGS --x11 a\nsrun a --x11\nsrun sh -c 'a\nb'", []),
    ],
)
def test_what_is_sure_to_fail_is_refused_at_submission_and_a_doubt_is_a_warning(lines, outcome):
    script = directives.parse(f"#!/bin/bash\n{lines}\n")
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            script_checks.check(script, script.flags)
    else:
        assert [warning[:6] for warning in script_checks.check(script, script.flags)] == outcome
