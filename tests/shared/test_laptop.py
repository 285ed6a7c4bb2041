"""A researcher whose laptop has only a token and ssh. The sshd and Apptainer are real."""

import contextlib
import json
import os
import socket
import sys
import urllib.request

import psutil
import pytest

from tests.support import containers
from tests.support.machine import Machine, Person
from tests.support.processes import free_port, until
from tests.support.site import BIN

pytestmark = pytest.mark.shared

SSHD = """ListenAddress 127.0.0.1:{port}
HostKey /run/host-key
PidFile none
"""
# sshd needs that folder, which the real machine must not get.
WITH_VAR_EMPTY = """mkdir -p /run/var/empty /run/var/lib /run/var/tmp
mount --bind /var/lib /run/var/lib; mount --bind /var/tmp /run/var/tmp; mount --rbind /run/var /var
"""
CLIENT = """Host {host}
HostName 127.0.0.1
Port {port}
StrictHostKeyChecking no
BatchMode yes
"""
TRAIN = """import http.server, os, pathlib
pathlib.Path("runs").mkdir()
pathlib.Path("runs/checkpoint").write_text(os.environ["IN_IMAGE"] + open("config").read())
address = "127.0.0.1", int(os.environ["VRAMQ_PORT"])
server = http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler)
print("serving", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def lab():
    ssh, apptainer = map(containers.installed, ["openssh", "apptainer"])
    with contextlib.closing(Machine()) as machine:
        machine.root.variables["PATH"] += f":{ssh}:{apptainer}"
        machine.ssh_port = free_port()
        machine.path("/run/sshd.conf").write_text(SSHD.format(port=machine.ssh_port))
        machine.root.sh(WITH_VAR_EMPTY)
        machine.root.sh(
            "id sshd || useradd --system sshd; ssh-keygen -q -t ed25519 -N '' -f /run/host-key"
        )
        machine.up()
        sshd = machine.root.spawn(ssh / "sshd", "-D", "-f", "/run/sshd.conf", "-E", "/run/sshd.log")
        log = machine.path("/run/sshd.log")
        until(lambda: sshd.poll() is not None or (log.exists() and "listening" in log.read_text()))
        assert sshd.poll() is None, log.read_text()
        machine.laptops = {
            name: laptop_of(getattr(machine, name)) for name in ("ada", "bob", "eve")
        }
        yield machine


def laptop_of(person):
    """An account that the queue does not know, and whose files no job can read."""
    lab, name = person.machine, f"{person.name}-laptop"
    lab.root.sh(
        f"useradd --no-log-init --create-home --uid {person.uid + 500} {name};"
        f"chmod 700 /home/{name}; usermod --password '*' {person.name}"
    )
    laptop = Person(lab, name, **person.over_tls().variables)
    laptop.home = f"/home/{name}"
    laptop.prefix = ["unshare", "--uts", "sh", "-c", 'hostname laptop; exec "$@"', "sh"]
    laptop.variables |= {"HOME": laptop.home, "PATH": lab.root.variables["PATH"]}
    config = CLIENT.format(host=socket.gethostname(), port=lab.ssh_port)
    laptop.sh(f"mkdir -m 700 .ssh; echo '{config}' > .ssh/config")
    laptop.sh("ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
    key = laptop.file(".ssh/id_ed25519.pub").read_text()
    person.sh(f"mkdir -m 700 .ssh; echo '{key}' > .ssh/authorized_keys")
    return laptop


@pytest.mark.timeout(400)
def test_a_project_runs_in_a_container_and_only_its_owner_reaches_it(lab):
    ada, port, local_port = lab.laptops["ada"], free_port(), free_port()
    here = {"cwd": f"{ada.home}/project"}
    ada.sh("mkdir project; printf ' lr=1' > project/config")
    ada.file("project/train.py").write_text(TRAIN)
    lent = [
        f"--env={name}={value}"
        for name, value in (containers.WITH_PYTHON | containers.NO_TLS).items()
    ]
    with contextlib.closing(containers.Registry()) as registry:
        flags = ["--json", "--upload", "--image", registry.image, "--port", port, *lent]
        sent = ada.run("submit", *flags, "--", sys.executable, "train.py", **here)
        [id] = json.loads(sent.stdout)["ids"]
        forward = ada.spawn(BIN / "vramq", "forward", "--json", id, local_port)
        assert json.loads(forward.stdout.readline())["local_port"] == local_port
        until(lambda: "serving" in ada.run("logs", id).stdout or forward.poll() is not None, 120)

        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert browser.open(f"http://localhost:{local_port}/config").read() == b" lr=1"
        script = 'echo "$USER $IN_IMAGE $VRAMQ_JOB_ID $0" *; exit 3'
        looked = ada.run("exec", id, "--", "sh", "-c", script, "it's $HOME!", status=3)
        assert looked.stdout == f"ada yes {id} it's $HOME! config runs train.py\n"
    ada.run("fetch", id, **here)
    assert ada.file("project/runs/checkpoint").read_text() == "yes lr=1"

    for words in (["exec", id, "true"], ["fetch", id], ["forward", id]):
        for colleague in (lab.bob, lab.laptops["bob"]):
            assert "belongs to" in colleague.run(*words, "--owner", "ada", status=2).stderr
    assert "only its owner" in lab.laptops["eve"].run("exec", id, "true", status=2).stderr
    # The host itself refuses whoever has learnt where the socket and the folder are.
    [address] = lab.path("/var/lib/vramq").glob(f"hosts/**/scratch/{id}-*.exec")
    address = "/" + str(address.relative_to(lab.path("/")))
    enter = f"from vramq.commands import attach; attach.run({address!r}, ['touch', 'entered'])"
    assert "another account" in lab.bob.execute(sys.executable, "-c", enter, status=1).stderr
    folder = lab.ada.run("exec", id, "--", "sh", "-c", "pwd; test ! -e entered").stdout.strip()
    assert "denied" in lab.bob.execute("cat", f"{folder}/config", status=1).stderr

    ada.run("cancel", id)
    assert forward.wait(60) == 0
    ada.run("rm", id)
    until(lambda: not lab.path(folder).parent.exists())


def test_run_gets_a_card_on_another_host(lab):
    ada = lab.laptops["ada"]
    script = 'echo "$USER $CUDA_VISIBLE_DEVICES $(pwd)"; exit 3'
    done = ada.run("run", "--gpus", 2, "--cwd", "/home/ada", "sh", "-c", script, status=3)
    assert done.stdout == "ada 0,1 /home/ada\n"
    assert ada.json("show", "last")["exit_code"] == 3
    assert "--upload" in ada.run("run", "--cwd", "/only/here", "true", status=1).stderr


def goes_away(laptop):
    run = laptop.spawn(BIN / "vramq", "run", "--cwd", "/", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(run.stdout.readline())
    run.kill()
    until(lambda: not psutil.pid_exists(pid))
    laptop.run("wait", "last", status=128 + 1)


def test_the_card_is_freed_when_the_laptop_goes_away(lab):
    goes_away(lab.laptops["ada"])


def test_the_card_is_freed_though_a_shared_connection_of_ssh_stays_open(lab):
    eve = lab.laptops["eve"]
    eve.sh("echo 'ControlPath ~/.ssh/shared' >> .ssh/config")
    master = eve.spawn("ssh", "-M", "-N", "-l", "eve", socket.gethostname())
    until(eve.file(".ssh/shared").exists)
    goes_away(eve)
    assert master.poll() is None


def test_a_failure_of_ssh_names_the_fix_and_frees_the_card(lab):
    bob = lab.laptops["bob"]
    os.remove(lab.bob.file(".ssh/authorized_keys"))
    assert "~/.ssh/config" in bob.run("run", "--cwd", "/", "true", status=255).stderr
    until(lambda: bob.json("show", "last")["state"] == "cancelled")
