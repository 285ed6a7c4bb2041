"""Hosts that are renamed, cleaned, slow, bare, locked down or shared."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.processes import until
from vramq.broker.errors import Error
from vramq.broker.host.home import Home
from vramq.gpu_worker.worker import programs, supervisor_pool
from vramq.stack import daemons
from vramq.stack.saved_options import StackOptions

pytestmark = pytest.mark.failures

RULES = ["~vramq:*", "&*", "+@all", "-@dangerous", "+info"]


def test_after_a_change_of_hostname_the_user_is_told_where_the_queue_is(
    new_site, new_namespace, tmp_path
):
    space = new_namespace("--uts", setup="hostname before")
    site = new_site(prefix=space.prefix, VRAMQ_HOME="", VRAMQ_NAME="", XDG_STATE_HOME=tmp_path)
    old_home = {"VRAMQ_HOME": str(tmp_path / "vramq" / "before")}
    try:
        site.up().run("submit", "--", "sleep", 600)
        until(lambda: site.json("show", 1)["state"] == "running")
        space.run("hostname after")
        for words in (["ls"], ["up"], ["down"], ["submit", "true"]):
            assert f"is in {old_home['VRAMQ_HOME']}." in site.run(*words, status=1).stderr
        assert "running" in site.run("ls", env=old_home).stdout
        assert "Give --name before" in site.run("up", env=old_home, status=2).stderr
    finally:
        site.run("down", "--kill", env=old_home)


@pytest.mark.parametrize("keeper_runs", [True, False])
def test_a_removed_socket_comes_back(site, keeper_runs):
    running = site.up().gated()
    running.started()
    if not keeper_runs:
        daemons.stop(site.home, "up")
    site.home.redis_socket.unlink()
    if keeper_runs:
        until(site.home.redis_socket.exists)
    else:
        assert "was removed. Restarting Redis." in site.run("up").stdout
    running.exit()
    assert site.run("wait", running.job.id).returncode == 0


@pytest.mark.parametrize(("program", "is_working"), [("while :; do :; done", True), ("", False)])
def test_up_waits_for_as_long_as_a_daemon_works(tmp_path, monkeypatch, program, is_working):
    home = Home(tmp_path)
    monkeypatch.setattr(daemons, "QUIET_TIMEOUT_S", 1)
    command = ["sh", "-c", program or "exec sleep 600"]
    monkeypatch.setattr("vramq.stack.redis_server.command", lambda *_: command)
    child = daemons.start(home, StackOptions(), "redis", print)
    try:
        waiting = daemons.StartTimeout(home, "redis")
        if is_working:
            assert all("still starting" in until(waiting.check) for _ in range(2))
        else:
            with pytest.raises(Error, match="The redis is not ready after"):
                until(lambda: waiting.check() and None)
    finally:
        child.kill()
        child.wait()


def test_it_works_without_the_systems_time_zones(new_site):
    site = new_site(PYTHONTZPATH="").up()
    assert site.submit("true").result(60) is None


def test_up_fails_and_says_why_if_no_worker_can_start(site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tzdata'] = None")
    bare = {"PYTHONTZPATH": "", "PYTHONPATH": str(tmp_path)}
    refused = site.run("up", "--no-flower", "--fake-gpus", "1x8G", env=bare, status=1)
    assert "No time zone found with key UTC" in refused.stderr
    assert not any(map(site.home.daemon_pid, daemons.ROLES))


def site_with_rules(new_site, new_redis, *rules):
    server = new_redis()
    server.client.execute_command("ACL", "SETUSER", "lab", "on", ">secret", *rules)
    return new_site(VRAMQ_URL=server.url.replace("//", "//lab:secret@")), server


def test_the_acl_that_the_message_advises_is_enough(new_site, new_redis):
    site, server = site_with_rules(new_site, new_redis, *RULES)
    site.up(flower=True)
    assert site.run("submit", "--array", "1-3%2", "--wait", "--", "true").returncode == 0
    until(lambda: site.flower("/api/workers?refresh=1"))
    assert {entry["object"] for entry in server.client.acl_log()} <= {"config|get"}


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        (["-brpop"], "BRPOP"),
        (["-xadd", "-multi"], "XADD, MULTI"),
        (["resetchannels", "&vramq:*"], "PSUBSCRIBE vramq:celery:/0.celery.pidbox"),
        (["-evalsha"], "evalsha"),
    ],
)
def test_up_names_what_an_acl_lacks(new_site, new_redis, rules, named):
    site, _ = site_with_rules(new_site, new_redis, *RULES, *rules)
    message = site.run("up", "--fake-gpus", "1x8G", status=1).stderr
    assert (named in message, " ".join(RULES) in message) == (True, True), message


@contextlib.contextmanager
def another_users_agent(prefix):
    """Only the part of an agent that others can see, under a uid that has no account."""
    code = (
        "import os, sys; from vramq.gpu_worker.agent import neighbours; os.setuid(54321); "
        "sign = neighbours.announce('abc123'); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*prefix, sys.executable, "-c", code], **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_second_user_is_told_of_the_first_users_queue(new_site, new_namespace):
    prefix = new_namespace("--net", setup="ip link set lo up").prefix
    site = new_site(prefix=prefix, VRAMQ_FAKE_GPUS="1x8G")
    with another_users_agent(prefix):
        assert "uid 54321 also runs vramq on this machine" in site.run("submit", "true").stderr
        assert "uid 54321 also runs vramq" in site.run("doctor").stdout
    assert "also runs vramq" not in site.run("doctor").stdout


def test_doctor_starts_a_real_process(monkeypatch):
    assert supervisor_pool.self_test() is None
    monkeypatch.setitem(programs.FILES, "gpu_worker/job/supervisor.py", b"import absent")
    assert supervisor_pool.self_test() == "ModuleNotFoundError: No module named 'absent'"


def test_up_fails_and_says_why_if_a_worker_dies_of_its_first_request(site, tmp_path):
    code = "import kombu.transport.virtual as v; v.Channel.basic_consume = lambda *_, **__: 1 / 0"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif 'worker' in sys.orig_argv: {code}")
    env = {"PYTHONPATH": str(tmp_path)}
    refused = site.run("up", "--no-flower", env=env, status=1)
    assert "The Celery worker cpu@lab cannot start: ZeroDivisionError" in refused.stderr
