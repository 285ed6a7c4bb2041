"""Debian's Slurm in namespaces of its own. `make compare-slurm` records its answers to the cases.

Its files, ports and processes exist only in there, and vanish with it.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.slurm import comparison
from tests.support.processes import until

SETTINGS = {
    "slurm.conf": """
        ClusterName=vramq
        SlurmctldHost=lab(127.0.0.1)
        SlurmUser=root
        StateSaveLocation=/run/slurm/state
        SlurmdSpoolDir=/run/slurm/spool
        SlurmctldLogFile=/run/slurm/slurmctld.log
        SlurmdLogFile=/run/slurm/slurmd.log
        MailProg=/bin/true
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        JobAcctGatherType=jobacct_gather/none
        AccountingStorageType=accounting_storage/slurmdbd
        AccountingStorageHost=127.0.0.1
        AccountingStorageTRES=gres/gpu
        AccountingStoreFlags=job_comment
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        DefMemPerCPU=100
        EnforcePartLimits=ALL
        SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
        SlurmdParameters=config_overrides
        GresTypes=gpu
        NodeName=lab NodeAddr=127.0.0.1 CPUs=4 RealMemory=8192 Gres=gpu:2
        PartitionName=main Nodes=lab Default=YES MaxTime=INFINITE State=UP
    """,
    "gres.conf": "Name=gpu File=/run/slurm/card[0-1] Flags=nvidia_gpu_env",
    "slurmdbd.conf": """
        DbdHost=localhost
        SlurmUser=root
        LogFile=/run/slurm/slurmdbd.log
        StorageType=accounting_storage/mysql
        StorageHost=127.0.0.1
        StorageUser=root
    """,
}

# The packages are laid over /usr, since Slurm's programs look for each other there.
START = """
hostname lab
ip link set lo up
# Without an address other than 127.0.0.1, the resolver would say that there is no IPv4.
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs -o mode=755 none /run
cp -a /etc /run/etc
mount --rbind /run/etc /etc
rm -f /etc/hosts
echo '127.0.0.1 localhost lab' > /etc/hosts
mkdir -p /etc/slurm /etc/munge /run/munge /run/mysql /run/bin/sbin /run/slurm/state /run/slurm/spool
cp -p "$SETTINGS"/*.conf /etc/slurm
for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm /run/bin/sbin/$name; done
mount -t overlay -o "lowerdir=/run/bin:$PACKAGES/usr:/usr" none /usr
mknod /run/slurm/card0 c 1 3
mknod /run/slurm/card1 c 1 5

mungekey --create
munged --force --log-file /run/munge/log --seed-file /run/munge/seed
mariadbd --no-defaults --user=root --datadir=/run/mysql --socket=/run/mysql/socket \\
    --bind-address=127.0.0.1 --skip-grant-tables &
until [ -S /run/mysql/socket ]; do kill -0 $!; sleep 0.1; done
slurmdbd -D &
until sacctmgr --immediate add cluster vramq; do kill -0 $!; sleep 0.2; done
sacctmgr --immediate add account physics
sacctmgr --immediate add user root account=physics
slurmctld -D &
slurmd -D &
until [ "$(sinfo -h -o %T)" = idle ]; do kill -0 $!; sleep 0.2; done
touch "$SETTINGS/ready"
wait
"""
KINDS = ["--mount", "--net", "--uts"]


class RealSlurm:
    """One node `lab` with four cores and two stand-ins for cards, in the partition `main`."""

    def __init__(self, packages, folder):
        for name, text in SETTINGS.items():
            (folder / name).write_text("".join(f"{line.strip()}\n" for line in text.splitlines()))
            (folder / name).chmod(0o600)
        self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(folder), "USER": "root"}
        log = folder / "log"
        with log.open("w") as output:
            # All that runs in a pid namespace ends with its first process, which ends with us.
            self._holder = subprocess.Popen(
                [
                    *("setpriv", "--pdeathsig", "KILL", "unshare", *KINDS),
                    *("--pid", "--kill-child", "--mount-proc", "bash", "-ec", START),
                ],
                env=self.env | {"PACKAGES": str(packages), "SETTINGS": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        with contextlib.suppress(AssertionError):
            until(lambda: (folder / "ready").exists() or self._holder.poll() is not None)
        if not (folder / "ready").exists():
            self.close()
            sys.exit(f"{log.read_text()}\nSlurm did not start, for the reason above.")
        pid = self._holder.pid
        self.prefix = ["nsenter", f"-t{pid}", *KINDS, f"--pid=/proc/{pid}/ns/pid_for_children"]

    def run(self, line):
        command = [*self.prefix, *shlex.split(line)]
        return subprocess.check_output(command, env=self.env, text=True)

    def answer(self, case, folder):
        folder.mkdir()
        output = case.run(folder, self.env, self.prefix)
        self.run("scancel --quiet --user root")
        until(lambda: not self.run("squeue --noheader"))
        return output

    def close(self):
        self._holder.kill()
        self._holder.wait()


def record(packages, *names):
    """Rewrites the answers to the named cases, or to all."""
    if os.geteuid() != 0:
        sys.exit("Slurm needs root to make its namespaces. Run `sudo make compare-slurm`.")
    cases = comparison.cases()
    if unknown := set(names) - {case.name for case in cases}:
        sys.exit(f"No case is named {min(unknown)}. See {comparison.FOLDER} for the names.")
    answers = comparison.answers()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with contextlib.closing(RealSlurm(Path(packages).resolve(), folder)) as slurm:
            version = slurm.run("sbatch --version").strip()
            for case in cases:
                if case.name in names or not names:
                    print(case.name, flush=True)
                    answers[case.name] = slurm.answer(case, folder / case.name)
    comparison.write_answers(version, answers)


if __name__ == "__main__":
    record(*sys.argv[1:])
