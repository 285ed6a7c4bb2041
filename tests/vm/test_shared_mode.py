"""Shared mode under a real systemd: accounts, cgroups, devices, restarts, reboots, power cuts."""

import json
import shlex

import pytest

pytestmark = pytest.mark.vm

INSTALL = "vramq service --install --shared --fake-gpus 2x24G --no-flower"
OPEN_DEVICES = """
import errno, json, os
found = {}
for name in ("nvidia0", "nvidia1", "nvidiactl", "null"):
    try:
        os.close(os.open(f"/dev/{name}", os.O_RDWR))
        found[name] = "opened"
    except OSError as error:
        found[name] = errno.errorcode[error.errno]
print(json.dumps(found))
"""
ESCAPE = """
import os, signal
reader, writer = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(writer, str(os.getpid()).encode())
        os.execve("/bin/sleep", ["sleep", "infinity"], {})
    os._exit(0)
print(os.read(reader, 20).decode())
"""


class Job:
    def __init__(self, guest, *command, options="--vram 1G", user="ada"):
        self.guest, self.user = guest, user
        done = guest.run(f"submit {options} --parsable -- {shlex.join(command)}", user)
        self.id = int(done.stdout)

    def run(self, verb, status=0):
        return self.guest.run(f"vramq {verb} {self.id}", self.user, status).stdout

    def show(self):
        return json.loads(self.run("show --json"))

    def wait(self):
        self.run("wait", status=None)
        return self.show()

    def completes(self, attempts=1):
        info = self.wait()
        assert (info["state"], info["attempts"]) == ("complete", attempts), info
        return self


class Gated(Job):
    """A job that notes each start, and then runs until it is told to exit."""

    def __init__(self, guest, user="ada", **options):
        self.folder = new_folder(guest, user)
        super().__init__(guest, "sh", "/opt/tests/gated.sh", self.folder, user=user, **options)

    def started(self, times=1):
        """The pid of that start."""
        self.guest.until(f"sed -n {times}p {self.folder}/starts 2>/dev/null | grep -q .")
        return int(self.guest.run(f"sed -n {times}p {self.folder}/starts").stdout)

    def exit(self):
        self.guest.run(f"cd {self.folder} && echo 0 > draft && mv draft exit", self.user)
        return self


def new_folder(guest, user):
    """The folder is on the disk at once, so that a power cut does not take it."""
    return guest.run("mktemp -d -p ~ && sync", user).stdout.strip()


def cgroup_of(guest, pid):
    return guest.run(f"sed -n s/^0:://p /proc/{pid}/cgroup").stdout.strip()


def parent_of(guest, pid):
    return int(guest.run(f"sed -n s/^PPid://p /proc/{pid}/status").stdout)


def is_gone(pid):
    """A shell condition, which a zombie meets too."""
    return f"! grep -qs '^State:.[^Z]' /proc/{pid}/status"


@pytest.fixture(scope="module")
def host(guest):
    guest.run("echo 'device_filter = true' > /etc/vramq.toml")
    guest.run(INSTALL)
    return guest


@pytest.fixture
def gated(host):
    jobs = []

    def submit(**options):
        jobs.append(Gated(host, **options))
        return jobs[-1]

    yield submit
    for job in jobs:
        job.exit()


@pytest.fixture
def _devices(host):
    """No driver is behind these, so an open that the filter allows fails with ENXIO."""
    for name, minor in {"nvidia0": 0, "nvidia1": 1, "nvidiactl": 255}.items():
        host.run(f"rm -f /dev/{name} && mknod -m 666 /dev/{name} c 195 {minor}")


def test_the_install_makes_an_account_a_state_folder_and_units(host):
    host.run("id vramq && test -d /var/lib/vramq")
    for unit in ("vramq.service", "vramq-supervisor.socket"):
        host.run(f"systemctl is-active {unit}")
    host.run("systemctl cat vramq-supervisor@.service")


def test_doctor_finds_cgroups(host):
    findings = json.loads(host.run("vramq doctor --json").stdout)
    assert ("cgroups", "ok") in {(found["check"], found["verdict"]) for found in findings}


def test_the_daemons_run_as_vramq(host):
    listing = host.run("ps -e -ww -o user=,args=").stdout
    processes = [line.split(maxsplit=1) for line in listing.splitlines()]
    for daemon in ("redis-server", "vramq scheduler", "vramq worker"):
        assert {user for user, command in processes if daemon in command} == {"vramq"}, listing


@pytest.mark.parametrize("user", ["ada", "bob"])
def test_a_job_runs_as_its_owner(host, user):
    job = Job(host, "id", options="--vram 1G --wait", user=user)
    assert job.run("logs") == host.run("id", user).stdout
    assert job.show()["owner"] == user


def test_each_job_has_a_cgroup_of_its_own(host, gated):
    pids = [job.started() for job in (gated(), gated())]
    supervisors = [parent_of(host, pid) for pid in pids]
    cgroups = [cgroup_of(host, pid) for pid in pids]
    assert cgroups[0] != cgroups[1]
    assert not set(cgroups) & {cgroup_of(host, pid) for pid in supervisors}
    assert "/system.slice/vramq.service" not in cgroups


def test_another_user_can_neither_cancel_a_job_nor_read_its_log(host, gated):
    job = gated()
    job.started()
    host.until(f"vramq logs {job.id} | grep -q began", "ada")
    # This shows that bob reaches the queue, so what follows fails because he is refused.
    host.run("vramq ls", "bob")
    for words in ("cancel", "cancel --owner ada", "logs"):
        done = host.run(f"vramq {words} {job.id}", "bob", status=2)
        assert "began" not in done.stdout + done.stderr
    job.exit().completes()


def test_a_job_that_passes_its_memory_fails(host):
    job = Job(host, "python3", "-c", "b'x' * (300 << 20)", options="--vram 1G --mem 64M")
    info = job.wait()
    assert info["state"] == "failed"
    assert "--mem" in info["reason"]


def test_cpus_become_the_cgroups_quota(host, gated):
    cgroup = cgroup_of(host, gated(options="--vram 1G --cpus 0.5").started())
    assert host.run(f"cat '/sys/fs/cgroup{cgroup}/cpu.max'").stdout == "50000 100000\n"


def test_a_process_that_escapes_ends_with_its_job(host):
    job = Job(host, "python3", "-c", ESCAPE, options="--vram 1G --grace 1s").completes()
    host.run(is_gone(int(job.run("logs").split()[0])))


@pytest.mark.usefixtures("_devices")
@pytest.mark.parametrize("other_jobs", [0, 1])
def test_a_job_opens_only_the_card_that_it_booked(host, gated, other_jobs):
    # With one card full, the job gets the card that it would not have chosen.
    for _ in range(other_jobs):
        gated(options="--vram 24G").started()
    job = Job(host, "python3", "-c", OPEN_DEVICES).completes()
    (card,) = job.show()["gpus"]
    assert json.loads(job.run("logs")) == {
        f"nvidia{card}": "ENXIO",
        f"nvidia{1 - card}": "EPERM",
        "nvidiactl": "ENXIO",
        "null": "opened",
    }


@pytest.mark.usefixtures("_devices")
def test_a_job_without_gpus_opens_no_card(host):
    job = Job(host, "python3", "-c", OPEN_DEVICES, options="--gpus 0").completes()
    found = json.loads(job.run("logs"))
    assert (found["nvidia0"], found["nvidia1"], found["null"]) == ("EPERM", "EPERM", "opened")


def test_a_job_outlives_a_restart_of_the_unit(host, gated):
    job = gated()
    pid = job.started()
    host.run("systemctl restart vramq")
    host.run(is_gone(pid), status=1)
    host.until("vramq ls", "ada")
    job.exit().completes(attempts=1)


def test_a_job_whose_supervisor_is_killed_ends_and_runs_again(host, gated):
    job = gated()
    pid = job.started()
    host.run(f"kill -KILL {parent_of(host, pid)}")
    job.started(times=2)
    host.run(is_gone(pid))
    job.exit().completes(attempts=2)


def test_a_reboot_lets_a_job_save_and_runs_it_again(host):
    folder = new_folder(host, "ada")
    script = f"""
        if [ $VRAMQ_ATTEMPT = 1 ]; then exec python3 /opt/tests/saver.py {folder} fork; fi
        echo attempt $VRAMQ_ATTEMPT found $(cat {folder}/checkpoint)
    """
    job = Job(host, "sh", "-c", script, options="--vram 1G --grace 5m")
    host.until(f"test -e {folder}/ready")
    host.reboot()
    host.until("vramq ls", "ada")
    assert "attempt 2 found 42 after 1 signal" in job.completes(attempts=2).run("logs")


def test_a_power_cut_loses_no_job(host, gated):
    running = gated()
    running.started()
    ended = Job(host, "true").completes()
    record = ended.show()
    # It needs both cards whole, so it cannot start before it is held.
    held = Job(host, "true", options="--gpus 2")
    held.run("hold")

    host.cut_power()
    host.until("vramq ls", "ada")
    running.exit().completes(attempts=2)
    assert ended.show() == record
    assert held.show()["state"] == "queued"
    held.run("release")
    held.completes()


def test_a_job_outlives_a_rotation_a_restore_and_a_new_installation(host, gated):
    job = gated()
    job.started()
    password = "cat /var/lib/vramq/secrets/redis"
    before = host.run(password).stdout
    host.run("vramq rotate")
    assert host.run(password).stdout != before
    assert (
        "vramq.service" in host.run("cat /proc/$(cat /var/lib/vramq/daemons/up.pid)/cgroup").stdout
    )

    host.run("vramq backup /root/vramq.backup")
    later = gated()
    later.started()
    host.until(f"ls /var/lib/vramq/hosts/*/*/scratch/{later.id}-*.record")
    host.run("vramq service --uninstall --yes")
    host.run("systemctl is-active vramq.service vramq-supervisor.socket", status=3)
    host.run("vramq restore /root/vramq.backup")
    host.run(INSTALL)
    job.exit().completes()
    later.exit().completes()
