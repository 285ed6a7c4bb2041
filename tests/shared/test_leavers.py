"""Accounts that expire, go away for a while, or are replaced by another of the same name."""

import json

import pytest

from tests.support.machine import UIDS
from tests.support.processes import alive, kill, until

pytestmark = pytest.mark.shared


def test_a_new_account_gets_nothing_of_a_leaver_with_its_name(lab):
    cy = lab.cy
    flags = ["--group", "g", "--key", "k", "--name", "secret-name"]
    old = cy.submit("echo secret; exit 1", *flags)
    cy.run("wait", old, status=1)
    token = cy.run("token", "create").stdout.split("_")[1]
    lab.root.sh("userdel -r cy; useradd --no-log-init --create-home --uid 58050 cy")

    for command in ("logs", "retry", "cancel", "requeue"):
        assert "an earlier account named 'cy'" in cy.run(command, old, status=2).stderr
    for words in (["results", "g"], ["retry", "--group", "g"], ["wait", "--group", "g"]):
        assert "has no group 'g'" in cy.run(*words, status=2).stderr
    assert "has no last job" in cy.run("show", "last", status=2).stderr
    assert "secret" not in cy.run("show", old).stdout + cy.run("ls", "--all").stdout
    assert cy.json("ls", "--all", "--mine") == cy.json("ls", "--all", "--name", "secret") == []
    assert cy.json("token", "ls") == []
    assert "another person's" in cy.run("token", "revoke", token, status=2).stderr

    new = cy.submit("true", *flags)
    assert [job["id"] for job in cy.json("ls", "--group", "g")] == [new] != [old]
    assert lab.eve.run("logs", old).stdout == "secret\n"
    lab.eve.run("retry", old)
    assert f"its uid is 58050 here, and {UIDS['cy']}" in lab.eve.run("wait", old, status=126).stderr


def test_an_expired_account_has_no_tokens_and_starts_no_jobs(lab):
    laptop = lab.bob.over_tls()
    job = lab.bob.submit("touch ran", "--hold")
    lab.root.sh("usermod --lock bob")
    assert laptop.json("show", job)["state"] == "queued"

    lab.root.sh("usermod --expiredate 2001-01-01 bob")
    status, answer = laptop.request("GET", "/v1/jobs")
    assert (status, "has expired" in json.loads(answer)["error"]) == (401, True)
    lab.eve.run("release", job)
    assert "the account has expired" in lab.eve.run("wait", job, status=126).stderr
    assert not lab.bob.file("ran").exists()

    lab.root.sh("usermod --expiredate 2999-01-01 bob")
    laptop.run("retry", job)
    laptop.run("wait", job)


def test_jobs_wait_for_an_account_that_cannot_be_looked_up(lab):
    job = lab.ada.submit("echo $VRAMQ_ATTEMPT", "--hold")
    lab.root.sh("cp /etc/passwd /run/passwd; sed -i /^ada:/d /etc/passwd")
    lab.eve.run("release", job)
    until(lambda: "there is no such account" in lab.eve.run("why", job).stdout)
    assert lab.eve.output("echo others go on") == "others go on\n"
    lab.root.sh("cp /run/passwd /etc/passwd")
    lab.ada.run("wait", job)
    assert lab.ada.run("logs", job).stdout == "1\n"


def test_a_job_saves_and_its_daemon_ends_when_its_root_supervisor_is_killed(lab):
    daemon = "(setsid env -i sh -c 'echo $$ > daemon; exec sleep 600' <&- >&- 2>&- &)"
    save = "seq 60000; touch saved; exit"
    script = f"{daemon}; trap '{save}' TERM; echo $PPID > supervisor; sleep 600 & wait"
    job = lab.ada.submit(script, "--on-lost", "fail")
    pid, supervisor = (int(lab.ada.await_file(name)) for name in ("daemon", "supervisor"))
    kill(supervisor)
    until(lambda: lab.ada.json("show", job)["state"] == "failed")
    assert (alive(pid), lab.ada.file("saved").exists()) == (False, True)
    assert lab.ada.run("logs", job).stdout.split()[-1] == "60000"
