"""What earlier releases stored opens whole, and what later ones stored is refused."""

import json
import shutil

import pytest

from tests.support import invariants
from tests.support.processes import until
from tests.support.site import ROOT
from vramq.broker.errors import BrokerError
from vramq.broker.store import keys

FORMATS = ROOT / "tests" / "formats"
WRITERS = {
    "string": lambda redis, key, value: redis.set(key, value),
    "hash": lambda redis, key, value: redis.hset(key, mapping=value),
    "set": lambda redis, key, value: redis.sadd(key, *value),
    "zset": lambda redis, key, value: redis.zadd(key, value),
    "list": lambda redis, key, value: redis.rpush(key, *value),
    "stream": lambda redis, key, value: [redis.xadd(key, fields, id) for id, fields in value],
}


def restore(version, server, site):
    for key, (kind, value) in json.loads((FORMATS / version / "store.json").read_text()).items():
        WRITERS[kind](server.client, key, value)
    workspace = site.home.folder("hosts", "a", server.client.hget(keys.META, "uuid")[:12])
    shutil.copytree(FORMATS / version / "spool", workspace / "spool")
    (site.home.folder("secrets") / "identity").write_text("identity-a")
    return workspace


@pytest.fixture
def server(new_redis):
    return new_redis()


@pytest.fixture
def site(new_site, server):
    return new_site(VRAMQ_URL=server.url, VRAMQ_NAME="a", VRAMQ_KEEP_FOR="3650d")


def test_the_current_format_is_recorded():
    assert (FORMATS / str(keys.FORMAT) / "store.json").exists()


@pytest.mark.parametrize("version", [path.parent.name for path in FORMATS.glob("*/store.json")])
def test_a_recorded_store_opens_and_its_queue_runs(server, site, version):
    restore(version, server, site)
    invariants.check(site.store)
    ids = {job["name"]: job["id"] for job in site.json("ls", "--all")}
    jobs = {name: site.client.job(id, owner="ada") for name, id in ids.items()}
    done = jobs["complete"]
    assert (done.result(0), done.logs(), done.info().progress_message) == (3, "the end\n", "done")
    assert site.submit("true", key="k", owner="ada", force=True) == done
    assert site.json("gpus")[1]["problem"] == "fan"

    site.up("--capability", "zone=east")
    until(lambda: all(jobs[name].info().finished_at for name in jobs.keys() - {"held", "later"}))
    outcomes = {
        name: (i.state, i.exit_code, i.attempts) for name in jobs if (i := jobs[name].info())
    }
    assert outcomes == {
        "complete": ("complete", 0, 1),
        "failed": ("failed", 3, 2),
        "timed out": ("timed_out", 143, 1),
        "cancelled": ("cancelled", None, 0),
        "exited unrecorded": ("failed", 7, 1),
        "lost": ("complete", 0, 2),
        "stopping": ("cancelled", None, 1),
        "starting": ("complete", 0, 1),
        "queued": ("complete", 0, 1),
        **dict.fromkeys(["dependent", "swept", "throttled", "dated"], ("complete", 0, 1)),
        "held": ("queued", None, 0),
        "later": ("queued", None, 0),
    }
    assert site.run("logs", ids["queued"], text=False).stdout == b"hello \x80\n"


def test_a_newer_store_is_refused_also_by_those_already_connected(server, site):
    site.submit("true")
    server.client.hset(keys.META, "format", keys.FORMAT + 1)
    with pytest.raises(BrokerError, match="Upgrade vramq"):
        site.submit("true")
    for words in (["ls"], ["submit", "true"], ["worker"], ["up"]):
        assert "written by a newer vramq" in site.run(*words, status=1).stderr
    assert server.client.hget(keys.META, "last_id") == "1"


def test_a_newer_spool_is_refused_and_left_alone(server, site):
    path = restore("1", server, site) / "spool" / "99-1-0-ff"
    path.write_text('{"format": 999}\n')
    assert "written by a newer vramq" in site.run("worker", status=1).stderr
    assert path.read_text() == '{"format": 999}\n'
