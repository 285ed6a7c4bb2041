"""What an earlier release stored in shared mode opens whole."""

import contextlib
import sys

import pytest

from tests.formats import checks, samples
from tests.support.machine import HOME
from tests.support.receivers import MailServer

pytestmark = pytest.mark.shared


@pytest.fixture
def mail():
    with contextlib.closing(MailServer()) as server:
        yield server


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_a_sample_opens_and_its_queue_runs(mail, new_machine, release):
    machine, sample = new_machine(), samples.Sample(f"{release}-shared")
    machine.root.sh(samples.MAKE_DAEMON_ACCOUNT)
    sample.restore(machine.path("/"), keep_owners=True)
    up = ["up", "--shared", "--no-flower", "--api-listen", f"127.0.0.1:{machine.port}"]
    relay = {"VRAMQ_SMTP_URL": f"smtp://{mail.host}"}

    machine.root.run(*up, "--no-worker", env=relay)
    api = checks.Api(sample, machine.port, machine.path(f"{HOME}/api.crt"))
    checks.check_records(sample, api, machine.eve)

    machine.root.run(*up, env=relay)
    jobs = checks.await_jobs(machine.eve)
    checks.check_ends(sample, jobs)
    checks.check_output(
        sample, api, jobs, machine.ada.file("project"), {"ada": "ada", "bob": "bob"}
    )
    read = [sys.executable, "-B", "-c", checks.READ_RESULTS, *checks.RESULTS]
    checks.check_results(machine.ada.execute(*read).stdout)
    checks.check_message(mail)
    if release != "0.3.0":
        checks.check_format_2(api, jobs, machine.ada)
    checks.check_steering(jobs, machine.ada)
    refusal = machine.bob.run("logs", jobs["complete"][0]["id"], status=2)
    assert (refusal.stdout, "belongs to" in refusal.stderr) == ("", True)
