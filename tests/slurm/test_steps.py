"""srun, inside a job and outside of one, on two hosts."""

import contextlib
import json
import socket

import pytest

from tests.support.processes import until
from tests.support.site import Site
from tests.support.slurm import SlurmUser
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slurm
SHOW = "echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURMD_NODENAME [$CUDA_VISIBLE_DEVICES]"


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("lab"), {"VRAMQ_ADDRESS": "127.0.0.1"}
    with contextlib.closing(Site(folder / "head", **address).up()) as head:
        variables = {"VRAMQ_URL": head.home.redis_url, "VRAMQ_NAME": "far"} | address
        with contextlib.closing(Site(folder / "far", **variables)) as far:
            far.spawn("worker", "--fake-gpus", "2x24G")
            until(lambda: [host.status for host in head.store.hosts.all()] == ["active"] * 2)
            yield head


def test_tasks_share_the_jobs_cards_or_divide_them(slurm):
    assert slurm.output(
        "#SBATCH --ntasks-per-node=2 --gres=gpu:2 -x far",
        f"srun --label sh -c '{SHOW}' | sort",
        f"srun --gpus-per-task=1 sh -c '{SHOW}' | sort",
        f"echo in | srun -n1 --gres=none -o step-%s.out sh -c 'cat; {SHOW}'; cat step-2.out",
        "srun -Q sh -c 'exit $((SLURM_PROCID + 3))'; echo $?",
        "srun -Q -K1 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 600; exit 1'; echo $?",
    ) == [
        *("0: 0/2 0 lab [0,1]", "1: 1/2 1 lab [0,1]", "0/2 0 lab [0]", "1/2 1 lab [1]"),
        *("in", "0/1 0 lab []", "4", "143"),
    ]


def test_steps_that_run_at_once_get_cards_of_their_own(slurm):
    # The first two steps meet, and the third must wait for a card.
    task = "mkdir card$CUDA_VISIBLE_DEVICES && touch met$$ && "
    task += "until [ $(ls met* | wc -l) -ge 2 ]; do sleep 0.05; done && "
    task += "rmdir card$CUDA_VISIBLE_DEVICES && echo done"
    steps = [f"srun -Q -n1 --gres=gpu:1 sh -c '{task}' &"] * 3
    assert slurm.output("#SBATCH -G 2", *steps, "wait") == ["done"] * 3


def test_the_script_runs_once_and_its_tasks_on_every_host(slurm):
    lines = slurm.output(
        "#SBATCH -N 2 -n 3 --gpus-per-task=1",
        "echo $(scontrol show hostnames) $SLURM_TASKS_PER_NODE [$RANK$WORLD_SIZE]",
        "export FROM_SCRIPT=yes",
        f"srun sh -c '{SHOW} $FROM_SCRIPT' | sort",
        "srun -N1 -n1 -r1 sh -c 'echo $SLURMD_NODENAME >&2; exit 5'",
        state="FAILED|5:0",
    )
    first, second = lines[0].split()[:2]
    assert {first, second} == {"lab", "far"}
    assert lines == [
        f"{first} {second} 2,1 []",
        *(f"0/3 0 {first} [0] yes", f"1/3 1 {first} [1] yes", f"2/3 0 {second} [0] yes"),
        *(second, f"srun: error: {second}: task 0: Exited with exit code 5"),
    ]


def test_tasks_on_every_host_get_signals_and_may_save(slurm):
    task = (
        "trap 'echo notice' USR1; trap 'sleep 1; echo saved; exit' TERM; echo ready; "
        "while :; do sleep 600 & wait; done"
    )
    id = slurm.submit(
        "echo $VRAMQ_ALLOCATION > given; srun env > variables",
        f'srun bash -c "{task}"',
        flags="-N2 -o log",
    )
    slurm.await_text("log", "ready", 2)

    addresses = json.loads(slurm.read("given"))[-2]
    secret = slurm.site.store.jobs.spec(id).launcher.settings["secret"]
    assert secret not in slurm.read("variables")
    with socket.create_connection(tuple(addresses[1])) as stranger:
        stranger.sendall(b"\0\0\0\3abc")
        assert b"#FAILURE#" in stranger.makefile("rb").read()

    slurm(f"scancel -s USR1 {id}")
    slurm.await_text("log", "notice", 2)
    slurm(f"scancel {id}")
    assert slurm.ending(id).startswith("CANCELLED")
    assert [slurm.read("log").count(word) for word in ("notice", "saved")] == [2, 2]


def test_outside_a_job_srun_asks_for_one(slurm):
    done = slurm.run(f"srun -N2 -G2 -l sh -c '{SHOW}; exit 3'", status=3)
    assert {line[:6] for line in done.stdout.splitlines()} >= {"0: 0/2", "1: 1/2"}

    process = slurm.site.spawn("slurm", "srun", "sh", "-c", "echo ready; exec sleep 600")
    until(lambda: "ready" in process.log.read_text())
    process.terminate()
    assert slurm.site.client.job(slurm.site.store.jobs.last_id()).wait(60).state == "cancelled"


@pytest.mark.parametrize("line", ["srun cksum < in", "cat in | srun cksum", "srun -N2 cksum < in"])
def test_outside_a_job_srun_passes_on_its_stdin(slurm, line):
    (slurm.folder / "in").write_bytes(bytes(range(256)) * 1000)
    assert slurm("cksum < in") in slurm(line)


def test_outside_a_job_stdin_that_srun_cannot_send_is_never_taken_for_empty(slurm):
    assert "--input" in slurm.run("head -c 3M /dev/zero | srun cksum", status=1).stderr
    silent = "mkfifo silent; exec 0<> silent"
    assert slurm(f"{silent}; srun echo unread") == "unread\n"
    assert "--input" in slurm.run(f"rm silent; {silent}; srun cat", status=1).stderr


def test_pty_gives_a_shell_in_which_srun_starts_steps(lab):
    terminal = Terminal(lab, "slurm", "srun", "--gres=gpu:1", "-n2", "--pty", "bash", "--norc")
    terminal.type(f"srun sh -c '{SHOW}'; exit 4\n")
    terminal.shows("1/2 1 lab [0]")
    assert terminal.status() == 4


def test_on_a_lone_host_srun_keeps_stdin_and_stderr_apart(site, tmp_path):
    slurm = SlurmUser(site.up(), tmp_path)
    done = slurm.run("srun -G1 sh -c 'cat; echo $CUDA_VISIBLE_DEVICES >&2'", input="typed")
    assert done.stdout == "typed"
    assert done.stderr.endswith("0\n")


def test_sinfo_groups_hosts_that_are_alike(slurm):
    slurm.site.run("drain", "far")
    try:
        assert slurm("sinfo -h -o '%P %D %t %N'").splitlines() == [
            "main* 1 drain far",
            "main* 1 idle lab",
        ]
        assert slurm("sinfo -h -p gpu -o '%R %F %G'") == "gpu 0/1/1/2 gpu:simulated_24g:2\n"
    finally:
        slurm.site.run("resume", "far")


def test_plain_tasks_get_their_ranks_and_files(lab, tmp_path):
    show = "echo $RANK/$WORLD_SIZE $LOCAL_RANK; echo oops >&2"
    files = {"output": tmp_path / "out/{id}-{rank}.log", "error": tmp_path / "errors"}
    job = lab.submit("sh", "-c", show, nodes=2, tasks=2, **files)
    job.result(60)
    outputs = [(tmp_path / f"out/{job.id}-{rank}.log").read_text() for rank in range(4)]
    assert outputs == ["0/4 0\n", "1/4 1\n", "2/4 0\n", "3/4 1\n"]
    assert (tmp_path / "errors").read_text() == "oops\n" * 4
    assert "3/4 1" in job.logs()

    failing = lab.submit("sh", "-c", "[ $RANK = 1 ] && exit 3; exec sleep 600", tasks=2)
    assert failing.wait(60).reason == "exited with code 3"


def test_a_plain_job_is_signalled_and_requeued(lab):
    code = "import signal; signal.signal(10, lambda *_: print('got')); print('up')"
    job = lab.python(f"{code}\nwhile True: signal.pause()", exclude="lab", label="run=a")
    until(lambda: "up" in job.logs())
    lab.run("signal", "USR1", job.id)
    until(lambda: "got" in job.logs())
    assert lab.run("requeue", job.id).stdout == f"Requeued job {job.id}.\n"
    until(lambda: job.logs().count("up") == 2)
    shown = lab.json("show", job.id)
    assert (shown["host"], shown["attempts"], shown["labels"]) == ("far", 2, {"run": "a"})


def test_a_task_on_another_host_follows_the_scripts_limits_and_its_reader(slurm):
    assert slurm.output(
        "#SBATCH -N 2",
        "ulimit -Sn 500; umask 077",
        "srun -o /dev/stdout sh -c 'echo $(ulimit -n) $(umask)'",
        "srun -Q --label yes | head -1 | cut -c 4-",
        "flag=--signal=USR1; srun $flag true 2>&1 | cut -c -33",
    ) == ["500 0077", "500 0077", "y", "srun: error: --signal for a step "]


@pytest.mark.parametrize(
    ("signal", "task"), [("TERM", "sleep 600 & echo $!; wait"), ("KILL", "echo $$; exec sleep 600")]
)
def test_ending_srun_ends_its_tasks(slurm, signal, task):
    assert slurm.output(
        f"srun -Q sh -c '{task}' > pid & until [ -s pid ]; do sleep 0.05; done",
        f"disown; kill -{signal} $!",
        "while [ -e /proc/$(cat pid) ]; do sleep 0.05; done; echo gone",
    ) == ["gone"]


def test_every_task_gets_all_of_stdin_even_if_one_reads_none(slurm):
    count = "srun sh -c 'test $SLURM_PROCID = 0 || wc -c'"
    assert slurm.output(
        "#SBATCH -N 2 -n 4 -O",
        f"head -c 3000000 /dev/zero | {count}",
        "echo word > file; srun -i file cat; echo only | srun -l -i 3 cat; yes | srun -n 2 head -1",
    ) == [*["3000000"] * 3, *["word"] * 4, "3: only", "y", "y"]


def test_tasks_are_bound_to_cards_by_their_number_for_each(slurm):
    show = "sh -c 'echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES' | sort"
    for flags in ("-n 2 --ntasks-per-gpu=1", "--gpus=2 --ntasks-per-gpu=1"):
        assert slurm.output(f"srun {show}", flags=f"-w lab {flags}") == ["0 0", "1 1"]
    both = "touch $CUDA_VISIBLE_DEVICES; until test -e 0 -a -e 1; do sleep 0.1; done"
    each = f"srun -Q -n 1 sh -c '{both}'"
    assert slurm.output(f"{each} & {each}; wait", flags="-w lab -n 2 --ntasks-per-gpu=1") == []
    in_a_step = slurm.output(f"srun --ntasks-per-gpu=2 {show}", flags="-w lab -G 2")
    assert in_a_step == ["0 0", "1 0", "2 1", "3 1"]


def test_variables_and_wait_steer_a_step(slurm):
    assert slurm.output(
        "SRUN_CPUS_PER_TASK=2 SLURM_LABELIO=1 srun printenv SLURM_CPUS_PER_TASK",
        "SLURM_NTASKS=2 srun echo two",
        "srun -Q -n 2 --wait=1 --jobid $SLURM_JOB_ID sh -c 'exec sleep ${SLURM_PROCID}00'; echo $?",
    ) == ["0: 2", "two", "two", "143"]


def test_salloc_runs_a_command_in_which_srun_starts_steps(slurm):
    assert slurm("salloc -N 2 sh -c 'echo once; srun echo each'") == "once\neach\neach\n"


def test_a_constraint_chooses_among_models_and_hosts(slurm):
    id = slurm.submit("true", flags="-H -G 1 -C '(v100|24G)&gpu' --gres=gpumem:10g")
    request = slurm.site.store.jobs.get(id).shape.request
    assert (request.gpu_type, request.vram_mb, request.exclude) == ("v100|24G", 10240, None)


def test_a_step_has_a_time_limit_of_its_own(slurm):
    lines = slurm.output("srun -Q -t 1 sleep 600; echo $?")
    assert lines == ["srun: error: *** STEP CANCELLED DUE TO TIME LIMIT ***", "143"]
