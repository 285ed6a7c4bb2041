"""Every kind of job runs under its owner's account, and touches only what the owner could."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.machine import HOME, UIDS
from tests.support.processes import alive, kill, until

pytestmark = pytest.mark.shared

ADA = UIDS["ada"]


def test_a_job_has_its_owners_uid_groups_and_home_and_its_files_are_the_owners(lab):
    script = (
        "id; echo $HOME $USER; echo more > /dev/stdout; touch made; grep ^[UG]id /proc/$$/status"
    )
    for flags in ([], ["--no-env"]):
        identity, home, more, uids, gids = lab.ada.output(script, *flags).splitlines()
        assert identity == lab.ada.sh("id").strip()
        assert "(lab)" in identity
        assert (home, more) == ("/home/ada ada", "more")
        assert uids.split()[1:] == gids.split()[1:] == [str(ADA)] * 4
    assert lab.ada.file("made").stat().st_uid == ADA


@pytest.mark.parametrize("through", ["the API", "Redis"])
def test_an_admins_variables_do_not_reach_the_job_of_another(lab, through):
    password = lab.path(f"{HOME}/secrets/redis").read_text()
    env = {"HF_TOKEN": "hush", "VRAMQ_FLOWER_PASSWORD": "hush"}
    if through == "Redis":
        env["VRAMQ_URL"] = f"unix://:{password}@{HOME}/redis/socket"
    flags = ["--owner", "bob", "--cwd", "/home/bob", "--env", "GIVEN=yes"]
    seen = lab.root.output("env; submit --follow --vram 1G id -un 2> /dev/null", *flags, env=env)
    assert ("hush" in seen, password in seen) == (False, False)
    assert {"GIVEN=yes", "HOME=/home/bob", "bob"} <= {*seen.splitlines()}


def test_a_job_inherits_no_descriptor_capability_or_ignored_signal(lab):
    seen = lab.ada.output("ls /proc/$$/fd; grep -E '^(CapPrm|CapEff|SigIgn)' /proc/$$/status")
    assert re.findall(r"(?m)^[0-9]+$", seen) == ["0", "1", "2"]
    # Signals 32 and 33 are the C library's own, which no program can set.
    masks = [int(mask, 16) for mask in re.findall(r":\s+(\w+)", seen)]
    assert (masks[0] & ~(0b11 << 31), *masks[1:]) == (0, 0, 0)


def test_no_job_gets_the_session_keyring_of_another(lab):
    keyctl = {"x86_64": 250, "aarch64": 219}[os.uname().machine]
    script = f"python -c 'import ctypes; print(ctypes.CDLL(None).syscall({keyctl}, 0, -3, 0))'"
    keyrings = {int(person.output(script, "--gpus", "2")) for person in (lab.ada, lab.ada, lab.bob)}
    if keyrings == {-1}:
        pytest.skip("this kernel offers no keyrings")
    assert len(keyrings) == 3


def test_only_the_supervisors_run_as_root(lab):
    assert {psutil.Process(pid).uids().real for pid in lab.pids().values()} == {
        lab.path(HOME).stat().st_uid
    }
    assert lab.path(HOME).stat().st_uid != 0


def test_an_array_reports_its_figures_and_notes_changed_code(lab):
    lab.ada.sh("mkdir array; echo 1 > array/train.py")
    report = 'echo "{\\"uid\\": $(id -u)}" >> $VRAMQ_REPORT; echo 0.5 >> $VRAMQ_PROGRESS'
    flags = ["--array", "0-1", "--group", "a", "--prepare", "id -un > prepared"]
    with lab.paused():
        lab.ada.submit(report, *flags, cwd="/home/ada/array")
        lab.ada.sh("echo 2 > array/train.py")
    lab.ada.run("wait", "--group", "a")
    results = lab.ada.run("results", "a", "--json")
    assert [row["uid"] for row in json.loads(results.stdout)] == [ADA, ADA]
    assert "(train.py)" in results.stderr
    assert lab.ada.file("array/prepared").read_text() == "ada\n"


def test_a_snapshot_is_unpacked_by_its_owner(lab):
    lab.ada.sh("git init -q code; echo 'import os; print(\"old\", os.getuid())' > code/run.py")
    script = "while [ ! -e ../edited ]; do sleep 0.05; done; python run.py"
    job = lab.ada.submit(script, "--snapshot", cwd="/home/ada/code")
    lab.ada.sh("echo 'print(\"new\")' > code/run.py; touch edited")
    assert lab.ada.run("logs", "-f", job).stdout == f"old {ADA}\n"
    [copy] = lab.ada.file(".cache/vramq/snapshots").glob("*/run.py")
    assert copy.stat().st_uid == ADA


def test_calls_and_warm_calls_run_as_their_caller_with_no_way_to_redis(lab):
    warm = """import glob, os, vramq
@vramq.warm(setup=os.getuid)
def probe(uid, n):
    files = glob.glob(os.environ["VRAMQ_PROGRESS"].replace("progress", "warm"))
    return uid, n, open(files[0]).read() + repr(os.environ)
"""
    lab.ada.file("model.py").write_text(warm)
    code = """import json
plain = client.call("os:getuid", vram="1G").result()
print(json.dumps([plain, *client.map("model:probe", range(3), vram="1G", idle=0.1)]))"""
    plain, *calls = json.loads(lab.ada.python(code))
    assert plain == ADA
    assert [call[:2] for call in calls] == [[ADA, 0], [ADA, 1], [ADA, 2]]
    assert "http+unix://" in calls[0][2]
    assert lab.path(f"{HOME}/secrets/redis").read_text() not in calls[0][2]


def test_an_interactive_job_books_a_card_for_its_caller(lab):
    done = lab.bob.run(
        "run", "--vram", "1G", "sh", "-c", "id -un; echo $CUDA_VISIBLE_DEVICES; exit 3", status=3
    )
    assert re.fullmatch(r"bob\n[01]\n", done.stdout)
    assert lab.bob.json("show", "last")["exit_code"] == 3


def test_a_job_submits_and_waits_for_another_as_its_owner(lab):
    assert lab.ada.output("submit --follow --vram 1G id -un 2> /dev/null") == "ada\n"


def test_cancelling_ends_the_whole_tree_after_the_grace_time(lab):
    script = """trap 'echo saved' TERM
    setsid sh -c 'trap "" TERM; echo $$ > stray; sleep 600' &
    while :; do sleep 0.1 || :; done"""
    job = lab.ada.submit(script, "--grace", "1s")
    stray = int(lab.ada.await_file("stray"))
    lab.eve.run("cancel", job)
    assert "cancelled by eve" in lab.ada.run("wait", job, status=137).stderr
    assert not alive(stray)
    assert "saved" in lab.ada.run("logs", job).stdout
    assert lab.eve.json("audit")[-1] | {"at": ""} == {
        "at": "",
        "user": "eve",
        "action": f"cancelled job {job} of ada",
    }


def test_the_processes_of_a_killed_supervisor_are_ended_before_the_job_runs_again(lab):
    job = lab.ada.submit('[ "$VRAMQ_ATTEMPT" = 2 ] || { echo $$ > first; sleep 600; }')
    first = int(lab.ada.await_file("first"))
    kill(psutil.Process(first).ppid())
    lab.ada.run("wait", job)
    assert not alive(first)


def test_root_owns_no_job_and_nobody_but_an_admin_submits_for_another(lab):
    assert "never run as root" in lab.root.run("submit", "true", status=2).stderr
    assert "never run as root" in lab.eve.run("submit", "--owner", "vramq", "true", status=2).stderr
    assert "Leave out --owner" in lab.bob.run("submit", "--owner", "ada", "true", status=2).stderr
    assert lab.root.output("id -un; echo $HOME", "--owner", "cy") == "cy\n/home/cy\n"
    assert lab.root.json("audit")[-1]["action"].endswith("of cy")


def test_a_host_refuses_a_job_whose_owner_has_another_uid_there(lab):
    lab.root.sh("useradd --no-log-init --uid 58009 dan")
    with lab.paused():
        job = lab.root.submit("true", "--owner", "dan")
        lab.root.sh("usermod --uid 58010 dan")
    assert "its uid is 58010 here, and 58009" in lab.root.run("wait", job, status=126).stderr


class TestLinks:
    """Each path that bob can give or write to is tried as a link to something of ada's."""

    SECRET = "only-ada-knows"

    @pytest.fixture(autouse=True)
    def _targets(self, lab):
        lab.ada.sh(f"""mkdir -p vault; cd vault; echo {self.SECRET} > data.py
                   printf '#!/bin/sh\\necho {self.SECRET}\\n' > program; chmod +x program""")
        lab.bob.sh("ln -sfn /home/ada/vault folder; ln -sf /home/ada/vault/program program")
        yield
        assert lab.ada.sh("ls vault; cat vault/data.py") == f"data.py\nprogram\n{self.SECRET}\n"

    def run_raw(self, lab, **job):
        """Goes past the client's own checks."""
        _, answer = lab.bob.request(
            "POST", "/v1/jobs", json.dumps({"jobs": [{"vram": "1G"} | job]})
        )
        [job_id] = json.loads(answer)["ids"]
        ended = lab.bob.run("logs", "-f", job_id)
        assert self.SECRET not in ended.stdout + ended.stderr
        return ended.stdout + ended.stderr

    def test_the_folder(self, lab):
        said = self.run_raw(lab, command=["cat", "data.py"], cwd="/home/bob/folder")
        assert "cannot enter /home/bob/folder on lab: Permission denied" in said

    def test_the_program_and_the_path(self, lab):
        assert "Permission denied" in self.run_raw(lab, command=["./program"])
        path = {"PATH": "/home/bob/folder"}
        assert "Permission denied" in self.run_raw(lab, command=["program"], env=path)
        assert "Permission denied" in self.run_raw(lab, command=["true"], prepare="./program")

    @pytest.mark.parametrize("kind", ["progress", "report", "result", "changes"])
    def test_the_scratch_files(self, lab, kind):
        script = f'ln -sf /home/ada/vault/data.py "${{VRAMQ_PROGRESS%.*}}.{kind}"'
        assert "Permission denied" in self.run_raw(lab, command=["sh", "-c", script])

    def test_the_watched_code_and_the_folder_of_snapshots(self, lab):
        lab.bob.sh(
            "git init -q code; echo 1 > code/a.py; mkdir -p .cache; ln -s ~ada/vault .cache/vramq"
        )
        job = lab.bob.submit("true", "--snapshot", cwd="/home/bob/code")
        assert "Permission denied" in lab.bob.run("logs", "-f", job).stdout
        # If vramq could read the file behind the link, bob would learn that he guessed its text.
        lab.bob.sh(f"echo {self.SECRET} > code/guess.py")
        with lab.paused():
            job = lab.bob.submit("true", "--array", "0-0", "--group", "guess", cwd="/home/bob/code")
            lab.bob.sh("ln -sf /home/ada/vault/data.py code/guess.py")
        lab.bob.run("wait", job)
        assert "(guess.py)" in lab.bob.run("results", "guess").stderr


def test_a_host_whose_root_supervisor_is_gone_says_so_and_loses_no_job(new_machine):
    lab = new_machine()
    # The kernel lists the sockets of all test machines, so this one needs a name of its own.
    lab.root.variables["VRAMQ_HOME"] = f"/var/lib/vramq-{lab.port}"
    lab.up()
    [pid_file] = lab.path("/run/vramq").glob("*.pid")
    kill(int(pid_file.read_text()))
    until(lambda: "root supervisor does not answer" in lab.ada.run("doctor", status=(0, 1)).stdout)
    assert "root supervisor does not answer" in lab.ada.run("doctor", status=1).stdout
    job = lab.ada.submit("true")
    lab.up()
    lab.ada.run("wait", job)


def test_an_executors_data_is_its_owners_alone(lab):
    code = """
import os
data = b"s3cr3t" * 100_000
future = vramq.Executor(vram="1G").submit(lambda: (os.getuid(), data))
assert future.result() == (os.getuid(), data)
print(future.job.id)
"""
    job_id = int(lab.ada.python(code))
    read = f"""
try: client.job({job_id}, owner="ada").result()
except vramq.InputError as error: print(error)
"""
    assert "could run their code as you" in lab.eve.python(read)
    assert "Only its owner" in lab.bob.python(read)
    kept = [*lab.path("/var/lib/vramq").glob("hosts/*/*/payloads/*")]
    assert len(kept) == 2
    for path in kept:
        inside = str(path).removeprefix(str(lab.path("")))
        assert "Permission denied" in lab.bob.execute("cat", inside, status=1).stderr


def test_calls_share_one_copy_that_only_their_owner_reads_and_nobody_changes(lab):
    code = """
import json, os, time
data = os.urandom(1 << 20)
def look(name):
    paths = json.load(open(os.environ["VRAMQ_ARGUMENTS"]))
    with open(name, "w") as file:
        file.write(os.environ["VRAMQ_ARGUMENTS"])
    while not os.path.exists("looked"):
        time.sleep(0.02)
    for path in paths:
        assert not os.access(path, os.W_OK) and os.stat(path).st_uid != os.getuid()
    return os.stat(paths[0]).st_ino, len(data)
print(len(set(vramq.Executor(vram="1G").map(look, ["first-call", "second-call"]))))
"""
    with ThreadPoolExecutor() as pool:
        copies = pool.submit(lab.ada.python, code)
        try:
            arguments = lab.ada.await_file("first-call")
            lab.ada.await_file("second-call")
            links = arguments.replace("arguments", "payloads")
            kept = next(lab.path("/var/lib/vramq").glob("hosts/*/*/payloads/*"))
            kept = str(kept).removeprefix(str(lab.path("")))
            for command in (f"cat {arguments}", f"ls {links}", f"cat {kept}"):
                assert "Permission denied" in lab.bob.sh(f"! {command} 2>&1")
        finally:
            lab.ada.sh("touch looked")
    assert copies.result() == "1\n"


def test_no_message_goes_to_a_host_that_the_admin_has_not_listed(lab, new_webhook):
    refused = lab.ada.run("submit", "--notify", new_webhook().url, "true", status=2)
    assert "An admin can add that to notify_hosts" in refused.stderr


def test_a_batch_script_and_its_tasks_run_as_the_owner_and_stay_private(lab):
    script = (
        "#!/bin/sh\n#SBATCH -J secret -G1 -n2 -a 3 -o batch.out\nsrun id -un; squeue --me -ho %j"
    )
    lab.ada.sh(f"echo '{script}' > job.sh; vramq sbatch --wait job.sh")
    assert lab.ada.file("batch.out").read_text() == "ada\nada\nsecret\n"
    assert lab.ada.file("batch.out").stat().st_uid == ADA

    id = int(lab.ada.run("sbatch", "--parsable", "--hold", "job.sh").stdout)
    assert lab.bob.sh(f"vramq slurm squeue -h -j {id} -o '%u %j %t'") == "ada (private) PD\n"
    assert "secret" not in lab.bob.sh(f"vramq slurm scontrol show job {id}")
    assert "belongs to 'ada'" in lab.bob.run("slurm", "scancel", id, status=1).stderr
    lab.ada.run("slurm", "scancel", id)
    assert lab.ada.json("show", id)["state"] == "cancelled"


def test_each_task_of_a_sweeps_job_gets_its_rank_and_an_output_file_of_the_owners(lab):
    lab.ada.output("echo $RANK", "--array", "0", "--tasks", "2", "--output", "rank{rank}")
    assert [lab.ada.file(f"rank{rank}").read_text() for rank in (0, 1)] == ["0\n", "1\n"]
    assert lab.ada.file("rank0").stat().st_uid == ADA
