"""Setting shared mode up: a first host, a second one, and a queue that was personal."""

import json
import shlex

import psutil
import pytest

from tests.support import releases
from tests.support.machine import HOME
from tests.support.processes import free_port, until
from tests.support.site import ROOT

pytestmark = pytest.mark.shared


def test_only_root_starts_and_stops_it_and_users_never_fall_back_to_a_queue_of_their_own(
    new_machine,
):
    lab = new_machine()
    assert "Run this with sudo" in lab.ada.run("up", "--shared", status=1).stderr
    assert (
        "a group of its own" in lab.root.run("up", "--shared", "--account", "root", status=2).stderr
    )
    in_a_home = {"VRAMQ_HOME": "/home/ada/queue"}
    assert "belongs to ada" in lab.root.run("up", "--shared", env=in_a_home, status=2).stderr
    lab.up()
    assert lab.ada.json("status")["api_url"] == f"http+unix://{HOME}/api.sock"
    findings = {each["check"]: each for each in lab.root.json("doctor")}
    assert findings["install"]["verdict"] == "ok"
    assert findings["cgroups"]["detail"].startswith("Not enforced on lab: --mem and --cpus.")

    assert "Just `submit`" in lab.ada.run("up", status=1).stderr
    assert findings["policy"]["detail"] == "Admins: root, @keepers."
    settings = lab.path("/etc/vramq.toml")
    settings.write_text(settings.read_text() + "max_priority = 3\n")
    assert "`max_priority` in /etc/vramq.toml is not in force" in lab.root.run("doctor").stdout
    settings.write_text("max_tiem = 3")
    assert lab.ada.json("ls") == []
    settings.write_text('admins = ["eev"]\nflower_port = 0')

    job = lab.ada.submit("echo > started; until [ -e go ]; do sleep 0.05; done; echo done")
    lab.ada.await_file("started")
    follower = lab.ada.spawn("vramq", "logs", "-f", job)
    assert "Run this with sudo" in lab.ada.run("down", status=1).stderr
    until(lambda: lab.ada.json("show", job)["state"] == "running")
    assert "1 job still running" in lab.root.run("down").stdout
    assert "Ask its admin to start it" in lab.bob.run("submit", "true", status=1).stderr
    assert not lab.bob.file(".local").exists()
    lab.ada.file("go").touch()
    lab.up()
    assert lab.ada.run("logs", "-f", job).stdout == follower.communicate()[0] == "done\n"
    assert lab.ada.json("show", job)["attempts"] == 1
    assert "`admins` names 'eev'" in lab.ada.run("doctor").stdout


def test_an_installation_that_a_user_could_change_is_refused(new_machine):
    lab = new_machine()
    package = ROOT / "vramq" / "_in_job.py"
    lab.up()
    lab.root.sh(f"install -o bob {package} /run/theirs.py; mount --bind /run/theirs.py {package}")
    assert "_in_job.py belongs to bob" in lab.root.run("doctor", status=1).stdout
    for words in (["up", "--shared"], ["service", "--install", "--shared"]):
        assert "_in_job.py belongs to bob" in lab.root.run(*words, status=1).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("echo 'flower_password = \"x\"' >> /etc/vramq.toml", "can read `flower_password`"),
        ("chown bob /etc/vramq.toml", "belongs to bob"),
    ],
)
def test_a_settings_file_that_is_unsafe_to_share_is_refused(new_machine, change, message):
    lab = new_machine()
    lab.root.sh(change)
    assert message in lab.root.run("up", "--shared", status=1).stderr


def test_a_second_host_joins_with_one_command_and_runs_gangs_and_serves_logs(new_machine):
    head, far = new_machine('max_time = "1h"'), new_machine()
    flags = ["--shared", "--name", "lab", "--fake-gpus", "1x24G", "--no-flower"]
    said = head.root.run("up", *flags, "--listen", f"127.0.0.1:{free_port()}").stdout
    url = {"VRAMQ_URL": said.partition("URL, which is ")[2].split()[0]}
    assert "vramq service --install --shared --join" in said
    assert "in shared mode" in far.bob.run("worker", env=url, status=1).stderr
    joining = "vramq up --shared --join --name far --fake-gpus 1x24G"
    far.root.sh(f"echo {url['VRAMQ_URL']} | setsid -w {joining}")
    assert far.pids().keys() == {"up", "agent", "api", "worker"}

    lines = far.ada.output("echo $VRAMQ_RANK $(id -un)", "--nodes", "2", "--prepare", "true")
    assert sorted(lines.splitlines()) == ["[rank 0] 0 ada", "[rank 1] 1 ada"]
    assert head.ada.output("id -un", "--host", "far") == "ada\n"
    assert "max_time" in far.ada.run("submit", "--time", "2h", "true", status=2).stderr
    assert "belongs to 'ada'" in far.bob.run("logs", "1", status=2).stderr


def test_the_units_keep_the_password_out_of_the_daemons_folder_and_of_everyones_sight(new_machine):
    lab = new_machine()
    url = {"VRAMQ_URL": "redis://:hunter2@127.0.0.1:1"}
    said = lab.root.run("service", "--install", "--shared", "--join", env=url).stderr
    assert "systemd does not run here" in said
    unit = lab.bob.sh("cat /etc/systemd/system/vramq*")
    assert "User=vramq\n" in unit
    assert "up --reset --no-flower --no-scheduler\n" in unit
    assert "hunter2" not in unit + lab.bob.sh("cat /etc/vramq.env 2>&1 || :")
    assert "hunter2" in lab.root.sh("cat /etc/vramq.env")


def test_the_daemons_get_the_same_variables_under_a_unit_as_under_up(new_machine):
    lab = new_machine()
    lab.root.sh("mkdir /run/lib")
    passed = {"https_proxy": f"http://a:hunter2@127.0.0.1:{free_port()}", "SSL_CERT_DIR": "/run"}
    roots = passed | {"LD_LIBRARY_PATH": "/home/bob:/run/lib:", "XDG_CONFIG_HOME": "/run/config"}
    lab.root.run("up", "--shared", "--fake-gpus", "1x24G", "--no-flower", env=roots)
    of_up = psutil.Process(lab.pids()["agent"]).environ()
    lab.root.run("service", "--install", "--shared", env=roots)
    of_unit = dict(pair.split("=", 1) for pair in shlex.split(lab.root.sh("cat /etc/vramq.env")))
    for name in [*roots, "PATH", "HOME"]:
        assert of_unit.get(name) == of_up.get(name), name
    assert of_unit.items() >= (passed | {"LD_LIBRARY_PATH": "/run/lib"}).items()
    assert "XDG_CONFIG_HOME" not in of_unit
    for name in ("vramq.service", "vramq-supervisor@.service"):
        unit = lab.bob.sh(f"cat /etc/systemd/system/{name}")
        assert ("hunter2" in unit, " nss-user-lookup.target autofs.service" in unit) == (
            False,
            True,
        )


def test_a_queue_of_an_earlier_release_moves_to_shared_mode_with_its_history(new_machine):
    lab = new_machine()
    releases.archive("0.2.0", lab.path("/run/release.tar"))
    lab.root.sh("mkdir /run/release; tar -C /run/release -xf /run/release.tar")
    old = {"PYTHONPATH": "/run/release", "XDG_CONFIG_HOME": "/none", "VRAMQ_NAME": "lab"}
    lab.path("/etc/vramq.toml").rename(lab.path("/etc/later.toml"))
    lab.ada.run("up", "--fake-gpus", "2x24G", "--no-flower", env=old)
    assert lab.ada.output("echo history", env=old) == "history\n"
    lab.ada.run("drain", "lab", env=old)
    own = lab.ada.submit("id -un", env=old)
    named = lab.ada.submit("id -un", "--owner", "bob", "--cwd", "/", env=old)
    [folder] = (path.name for path in lab.ada.file(".local/state/vramq").iterdir())
    earlier = f"/home/ada/.local/state/vramq/{folder}"
    password = lab.path(f"{earlier}/secrets/redis").read_text()
    lab.ada.run("down", env=old)
    # With this marker, ada's folder must not pass for a shared one, and she for the daemons.
    lab.ada.sh(f"""echo '{{"daemon_uid": {lab.ada.uid}}}' > {earlier}/shared""")

    lab.root.sh(f"mv /etc/later.toml /etc/vramq.toml; mv {earlier} {HOME}")
    said = lab.root.run(
        "up", "--shared", "--name", "lab", "--fake-gpus", "2x24G", "--no-flower"
    ).stdout
    assert f"Held job {named}," in said
    assert lab.path(f"{HOME}/secrets/redis").read_text() != password
    # The job's record still names its log in ada's home, where she may now put a link.
    log = json.loads(lab.ada.request("POST", "/v1/operations/get", '{"job_id": 1}')[1])
    log = log["attempts"][0]["members"][0]["log"]
    lab.ada.sh(f"chmod 755 .; mkdir -p $(dirname {log}); chmod -R 755 .local")
    lab.ada.sh(f"ln -s {HOME}/secrets/redis {log}")
    assert lab.ada.run("logs", "1").stdout == "history\n"

    lab.eve.run("resume", "lab")
    assert lab.ada.run("logs", "-f", own).stdout == "ada\n"
    assert lab.bob.json("show", named)["reason"] == "held"
    lab.bob.run("release", named)
    assert lab.bob.run("logs", "-f", named).stdout == "bob\n"
