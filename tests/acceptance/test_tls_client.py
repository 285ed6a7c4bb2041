"""A caller over TLS, whose machine lacks the hosts' folders, and whose token may be revoked."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import vramq
from tests.support.processes import until
from tests.support.site import JOBS
from vramq.broker.store import keys

pytestmark = [pytest.mark.api, pytest.mark.parametrize("_shared_lab", ["tls"], indirect=True)]

WARM = "warm_functions:work"
FOLDER = "/only/on/the/hosts"


@pytest.fixture(autouse=True)
def _warm_functions(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    monkeypatch.chdir(tmp_path)


def test_every_entry_point_leaves_the_folder_to_the_hosts(lab, tmp_path):
    client = lab.client
    with mock.patch.dict(os.environ, lab.variables):
        awaited = vramq.AsyncClient()
    # With both cards taken, the jobs stay queued.
    lab.gated(gpus=2, vram=None).started()
    first = lab.store.jobs.last_id() + 1
    (tmp_path / "jobs.csv").write_text(f"cwd\n{FOLDER}\n")

    client.submit(["echo", "{cwd}"], file="jobs.csv")
    client.call("os:getcwd", cwd=FOLDER)
    results = client.map("math:sqrt", [4], cwd=FOLDER)
    asyncio.run(awaited.call("os:getcwd", cwd=FOLDER))
    call = client.call(WARM, cwd=FOLDER)
    ids = range(first, lab.store.jobs.last_id() + 1)
    assert [lab.store.jobs.spec(id).cwd for id in ids] == [FOLDER] * 5
    call.cancel()
    results.close()
    asyncio.run(awaited.close())
    with pytest.raises(vramq.InputError, match="not a full path"):
        client.call("os:getcwd", cwd=".")


def test_a_revoked_token_ends_every_wait(lab):
    token = lab.run("token", "create").stdout.strip()
    env = {"VRAMQ_API_TOKEN": token}
    with mock.patch.dict(os.environ, lab.variables | env):
        client, awaited = vramq.Client(), vramq.AsyncClient()
    job = client.submit(["sh", "-c", "echo begun; sleep 600"], gpus=2)
    commands = [lab.spawn(*words, job.id, env=env) for words in (["logs", "-f"], ["wait"])]
    until(lambda: "begun" in commands[0].log.read_text())
    waits = [client.call(WARM).result, job.wait, job.future().result]
    for handle in (asyncio.run(awaited.call(WARM)), asyncio.run(awaited.job(job.id))):
        waits.append(lambda timeout, handle=handle: asyncio.run(handle.result(timeout)))

    with client, ThreadPoolExecutor(len(waits)) as pool:
        waiting = [pool.submit(wait, 60) for wait in waits]
        lab.run("token", "revoke", token.split("_")[1])
        for each in waiting:
            with pytest.raises(vramq.BrokerError, match="revoked"):
                each.result()
    for command in commands:
        assert (command.wait(60), "revoked" in command.log.read_text()) == (1, True)
    asyncio.run(awaited.close())
    for key in lab.store.connection.command("KEYS", keys.CALLS + "*"):
        for id in lab.store.connection.command("LRANGE", key, 0, -1):
            lab.store.calls.cancel(id)
