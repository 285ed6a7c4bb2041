"""`--notify` on a running stack."""

import psutil
import pytest

from tests.support.processes import until
from tests.support.receivers import SECRET


@pytest.mark.slow
def test_ps_does_not_show_the_address_of_a_command_that_waits(lab, new_webhook, gate):
    hook = new_webhook()
    script = f"touch {gate}.$VRAMQ_JOB_ID; until [ -e {gate} ]; do sleep 0.05; done"
    commands = [
        lab.spawn("submit", "--wait", "--vram", "1G", *flag, "--", "sh", "-c", script)
        for flag in (["--notify", hook.url], [f"--notify={hook.url}"])
    ]
    until(lambda: len([*gate.parent.glob("gate.*")]) == 2)
    shown = [" ".join(psutil.Process(command.pid).cmdline()) for command in commands]
    assert [(SECRET in line, script in line) for line in shown] == [(False, True)] * 2
    gate.touch()
    assert [command.wait() for command in commands] == [0, 0]
    until(lambda: hook.paths == [f"/{SECRET}"] * 2)
