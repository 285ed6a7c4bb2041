"""`service` and `doctor`."""

import configparser
import json
import os
import shlex
import shutil
import stat
import subprocess

import psutil
import pytest

from tests.support.processes import alive, free_port
from vramq.broker.store import keys
from vramq.commands import doctor


def verify(path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (done.returncode, path.name in done.stderr) == (0, False), done.stderr


def service_section(text):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    return unit["Service"]


@pytest.mark.parametrize(
    "words", [[], ["worker", "--capability", 'note=50% "of" $HOME'], ["scheduler"], ["flower"]]
)
def test_a_printed_unit_is_valid_and_holds_no_password(new_site, tmp_path, words):
    site = new_site(VRAMQ_HOME=tmp_path / "a home", VRAMQ_URL="redis://:hunter2@127.0.0.1:1")
    text = site.run("service", "--system", *words).stdout
    assert service_section(text)["LimitMEMLOCK"] == "infinity"
    assert " nvidia-fabricmanager.service\n" in text
    assert " nss-user-lookup.target autofs.service " in text
    assert (service_section(text)["KillMode"], "hunter2" in text) == ("process", False)
    [saved] = (tmp_path / "a home").glob("secrets/*.env")
    assert ("hunter2" in saved.read_text(), stat.S_IMODE(saved.stat().st_mode)) == (True, 0o600)
    site.run("service", *words, env={"VRAMQ_URL": ""})
    assert "hunter2" in saved.read_text()
    (tmp_path / "vramq.service").write_text(text)
    verify(tmp_path / "vramq.service")


@pytest.mark.slow
def test_the_installed_units_commands_restart_under_a_running_job(new_site, tmp_path, monkeypatch):
    for name in ("https_proxy", "HF_HOME", "SSL_CERT_FILE", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    site = new_site(XDG_CONFIG_HOME=tmp_path)
    # `service` runs in a shell that lacks these.
    of_up = {"https_proxy": f"http://ada:hunter2@127.0.0.1:{free_port()}", "HF_HOME": "/models"}
    of_up |= {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "LD_LIBRARY_PATH": str(tmp_path)}
    site.run("up", "--fake-gpus", "2x24G", "--no-flower", env=of_up)
    assert "enable-linger" in site.run("service", "--user", "--install").stderr
    path = tmp_path / "systemd/user/default.target.wants/vramq.service"
    section = service_section(path.read_text())
    gated = site.gated()
    pid = gated.started()

    with open(section["EnvironmentFile"].removeprefix("-")) as file:
        pairs = shlex.split(f"{section['Environment']} {file.read()}")
    env = {"PATH": os.defpath} | dict(pair.split("=", 1) for pair in pairs)
    for step in ("ExecStop", "ExecStart"):
        subprocess.run(shlex.split(section[step]), env=env, check=True, capture_output=True)
    with open(section["PIDFile"]) as file:
        assert alive(int(file.read()))
    assert (alive(pid), len(site.json("gpus"))) == (True, 2)
    # Celery's own processes would hide their variables if setproctitle were installed.
    found = psutil.Process(site.home.daemon_pid("agent")).environ()
    expected = of_up | {"XDG_CONFIG_HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    assert {name: found.get(name) for name in expected} == expected
    assert "hunter2" not in path.read_text()
    gated.exit(7)
    assert gated.job.wait(60).exit_code == 7
    verify(path.resolve())


def test_a_mistake_in_a_units_options_is_found_now(site):
    assert "like 2x24G" in site.run("service", "worker", "--fake-gpus", "2x", status=2).stderr
    assert "--devcies" in site.run("service", "worker", "--devcies", "0", status=2).stderr


def findings(site, status):
    found = json.loads(site.run("doctor", "--json", status=status).stdout)
    return {(f["check"], f["verdict"]): f["detail"] for f in found}


def test_doctor_on_a_healthy_stack_and_with_mixed_versions(lab):
    checks = ("redis", "scheduler", "workers", "versions")
    assert findings(lab, 0).keys() >= {(check, "ok") for check in checks}
    lab.store.connection.command("HSET", keys.META, "version", "0.0.1")
    assert "the scheduler runs 0.0.1" in findings(lab, 0)["versions", "warning"]


def test_doctor_names_each_fix(site, new_site, new_redis):
    assert "`vramq up`" in findings(site, 1)["redis", "problem"]
    server = new_redis("--maxmemory-policy", "allkeys-lru", "--appendonly", "yes")
    found = findings(new_site(VRAMQ_URL=server.url), 1)
    assert "noeviction" in found["redis", "warning"]
    assert "`vramq scheduler`" in found["scheduler", "problem"]
    assert "`vramq worker`" in found["workers", "problem"]


def test_doctor_finds_state_on_nfs(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        f"/dev/sda / ext4 rw 0 0\nnas:/ {tmp_path}/my\\040home nfs4 rw 0 0\n"
        f"/dev/sdb {tmp_path}/my\\040home/local xfs rw 0 0\n"
    )
    assert "is on nfs4" in doctor.check_state(tmp_path / "my home/state", mounts).detail
    for folder in ("my home/local/state", "my home2"):
        assert doctor.check_state(tmp_path / folder, mounts).verdict == "ok"


@pytest.mark.parametrize(
    ("main", "drop_in", "verdict"),
    [
        ("#KillUserProcesses=yes", "", "ok"),
        ("KillUserProcesses=yes", "", "warning"),
        ("KillUserProcesses = yes\r", "KillUserProcesses=no", "ok"),
        ("KillUserProcesses=yes", "KillExcludeUsers=root ada", "ok"),
        ("KillOnlyUsers=ada", "", "warning"),
    ],
)
def test_doctor_finds_a_login_manager_that_kills(tmp_path, monkeypatch, main, drop_in, verdict):
    monkeypatch.setenv("LOGNAME", "ada")
    (folder := tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (folder.parent / "logind.conf").write_text(f"[Login]\n{main}\n")
    (folder / "50-local.conf").write_text(f"[Login]\n{drop_in}\n")
    assert doctor.check_logout(tmp_path).verdict == verdict


@pytest.mark.slow
def test_the_private_redis_syncs_every_write_unless_told_otherwise(site):
    def policy():
        return site.store.connection.command("CONFIG", "GET", "appendfsync")[1]

    site.up()
    assert policy() == "always"
    site.run("up", env={"VRAMQ_APPENDFSYNC": "everysec"})
    assert policy() == "everysec"
