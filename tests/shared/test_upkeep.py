"""An admin's chores in shared mode, by the steps of docs/upkeep.md."""

import json

import pytest

from tests.shared.test_upgrade import INSTALL, install
from tests.support import releases
from tests.support.machine import HOME
from tests.support.processes import free_port, until
from tests.support.site import ROOT

pytestmark = pytest.mark.shared
FLAGS = "--fake-gpus 1x24G --no-flower"
WAIT = "echo $$ >> started-$VRAMQ_JOB_ID; until [ -e go ]; do sleep 0.05; done; echo done"


def url_in(said):
    return said.partition("URL, which is ")[2].split()[0]


def join(machine, name, url, vramq="vramq"):
    machine.root.sh(f"echo '{url}' | setsid -w {vramq} up --shared --join --name {name} {FLAGS}")


@pytest.mark.timeout(600)
def test_three_hosts_go_through_an_upgrade_a_rotation_and_the_loss_of_the_first(new_machine):
    head, spare = new_machine('max_time = "9d"'), new_machine()
    others = {"b": new_machine(), "c": new_machine()}
    vramq = f"{INSTALL}/bin/python -m vramq"
    for machine in (head, *others.values()):
        releases.archive("0.3.0", machine.path("/run/old.tar"))
        unpack = "mkdir /run/old; tar -C /run/old -xf /run/old.tar; cp -rL /run/old/vramq ."
        install(machine, "0.3.0", unpack)
    up = f"{vramq} up --shared --name a {FLAGS} --listen 127.0.0.1:{free_port()}"
    url = url_in(head.root.sh(up))
    for name, machine in others.items():
        join(machine, name, url, vramq)
    head.bob.sh(f"{vramq} submit --wait --vram 1G --host a sleep 0.2")
    running = {2: others["b"], 3: others["c"]}
    for name in "bca":
        head.ada.sh(f"{vramq} submit --vram 12G --host {name} --on-lost requeue sh -c '{WAIT}'")
    for id, machine in (running | {4: head}).items():
        machine.ada.await_file(f"started-{id}")

    for machine in (head, *others.values()):
        install(machine, "0.4.0", f"cp -rL {ROOT}/vramq .")
    for command in (up, f"{vramq} rotate"):
        url = url_in(head.root.sh(command))
        for name, machine in others.items():
            join(machine, name, url, vramq)
    running[head.ada.submit(WAIT, "--host", "b", "--hold")] = others["b"]
    head.ada.run("token", "create")
    usage = head.root.json("usage")
    assert "with sudo" in head.eve.run("backup", "file", status=1).stderr
    head.root.run("backup", "/run/backup")
    head.ada.run("release", 5)
    running[head.ada.submit(WAIT, "--host", "c")] = others["c"]
    for id, machine in running.items():
        until(
            lambda id=id, machine=machine: any(
                machine.path(HOME).glob(f"hosts/*/*/*/{id}-*.record")
            )
        )
    spare.path("/run/backup").write_bytes(head.path("/run/backup").read_bytes())
    head.root.run("down", "--kill")

    assert "settings of the backup's host" in spare.root.run("restore", "/run/backup").stdout
    assert "max_time" in spare.root.sh(f"cat {HOME}/copies/settings.toml")
    listen = f"--listen 127.0.0.1:{free_port()}"
    url = url_in(spare.root.sh(f"vramq up --shared --name d {FLAGS} {listen}"))
    assert (
        "a, b, c may be running"
        in spare.root.run("release", "--restored", "--yes", status=1).stderr
    )
    for name, machine in others.items():
        join(machine, name, url, vramq)
        machine.ada.sh("touch go")
    spare.root.run("remove-host", "a", "--yes")
    spare.ada.run("wait", ",".join(map(str, running)))
    for id, machine in running.items():
        assert len(machine.ada.file(f"started-{id}").read_text().split()) == 1
        assert (spare.ada.json("show", id)["attempts"], spare.ada.run("logs", id).stdout) == (
            1,
            "done\n",
        )
    assert "queue was restored" in spare.ada.json("show", 4)["reason"]
    assert (spare.ada.submit("true") > 1_000_000, spare.ada.json("token", "ls")) == (True, [])
    [before], [after] = (
        [row for row in rows if row["owner"] == "bob"] for rows in (usage, spare.root.json("usage"))
    )
    assert after == before


def test_a_joined_host_rejoins_after_a_down_until_it_is_reset(new_machine):
    head, far = new_machine(), new_machine()
    said = head.root.sh(f"vramq up --shared --name a {FLAGS} --listen 127.0.0.1:{free_port()}")
    join(far, "b", url_in(said))
    far.root.run("down")
    far.root.run("up", "--shared")
    assert far.pids().keys() == {"up", "agent", "api", "worker"}
    assert head.ada.output("id -un", "--host", "b") == "ada\n"
    far.root.run("service", "--install", "--shared")
    assert "VRAMQ_URL=" in far.root.sh("cat /etc/vramq.env")
    assert "--no-scheduler" in far.root.sh("cat /etc/systemd/system/vramq.service")

    assert "add --yes" in far.root.run("service", "--uninstall", status=2).stderr
    assert HOME in far.root.run("service", "--uninstall", "--yes").stdout
    assert far.root.sh("find /etc -name 'vramq*.s*' -o -name vramq.env") == ""
    assert "one of its own" in far.root.run("up", "--shared", "--reset", "--no-flower").stdout
    assert far.ada.json("ls") == []


def test_a_host_remembers_a_queue_on_a_mount_point_of_its_own(new_machine):
    lab = new_machine()
    lab.root.sh(
        "mkdir /var/lib/disk; mount -t tmpfs none /var/lib/disk; mkdir /var/lib/disk/lost+found"
    )
    lab.root.sh(f"VRAMQ_HOME=/var/lib/disk vramq up --shared {FLAGS}")
    job = lab.ada.submit("true", "--hold")
    lab.root.run("down")
    assert "Ask its admin to start it" in lab.ada.run("submit", "true", status=1).stderr
    lab.root.run("up", "--shared", "--no-flower")
    assert ([each["id"] for each in lab.ada.json("ls")], lab.path(HOME).exists()) == ([job], False)
    assert lab.ada.run("ls", env={"VRAMQ_HOME": "/home/ada/own"}, status=1).stderr.count("vramq up")


def test_a_personal_queue_is_copied_by_its_owner_onto_a_mount_point(new_machine):
    lab = new_machine()
    own = {"VRAMQ_HOME": "/home/ada/own", "VRAMQ_NAME": "lab"}
    lab.ada.run("up", *FLAGS.split(), env=own)
    lab.ada.output("echo history", env=own)
    lab.ada.run("down", env=own)
    lab.root.sh(
        f"""mkdir {HOME}; mount -t tmpfs none {HOME}; mkdir {HOME}/lost+found
        runuser -u ada -- tar -C /home/ada/own -c . | tar -C {HOME} -x"""
    )
    lab.up()
    assert lab.ada.run("logs", 1).stdout == "history\n"


def test_min_uid_lets_in_people_below_the_machines_own_limit(new_machine):
    lab = new_machine()
    lab.root.sh("sed -i 's/^UID_MIN.*/UID_MIN 58002/' /etc/login.defs")
    lab.up()
    assert "min_uid" in lab.ada.run("submit", "true", status=2).stderr
    refused = lab.root.run("up", "--shared", env={"VRAMQ_MIN_UID": "900"}, status=2)
    assert "line of its own" in refused.stderr
    lab.root.sh("echo 'min_uid = 58001' >> /etc/vramq.toml; vramq up --shared --no-flower")
    assert lab.ada.output("id -un") == "ada\n"


def test_groups_colleagues_and_a_leaver(new_machine):
    lab = new_machine('colleagues_see = "logs"').up()
    lab.eve.run("reserve", "lab", "--for", "@lab", "--until", "1h")
    outsider, member = lab.cy.submit("true"), lab.bob.submit(f"echo hello; {WAIT}")
    lab.bob.await_file(f"started-{member}")
    assert "@lab" in lab.cy.run("why", outsider).stdout
    until(lambda: lab.ada.run("logs", member).stdout == "hello\n")

    assert "1 of the jobs have not ended" in lab.eve.run("remove-user", "bob", status=2).stderr
    lab.eve.run("remove-user", "bob", "--yes")
    assert [job["id"] for job in lab.eve.json("ls")] == [outsider]
    assert not any(lab.path(HOME).glob("hosts/*/*/logs/*"))
    assert "bob" in json.dumps(lab.eve.json("usage"))
