"""Each file of the state folder is damaged as a power cut may leave it, and `up` recovers."""

import contextlib
import shutil

import pytest

from tests.support.damage import DAMAGE
from tests.support.processes import kill, until
from tests.support.site import Site, copy_without_sockets
from vramq.stack.daemons import ROLES

pytestmark = pytest.mark.failures

# No file shares its group with its copy, or with another that could make up for it.
GROUPS = {
    "the daemons' files": ["daemons/[!l]*", "daemons/layout.json", "redis/program", "redis/*.conf"],
    "the secrets": ["secrets/[!.]*", "redis/appendonlydir/*.manifest", "daemons/layout.copy.json"],
    "the host's files": ["hosts/**/*", "secrets/.*", "redis/appendonlydir/*.base.*"],
}


def cut_the_power(site, *pids):
    daemons = [site.home.daemon_pid(role) for role in ROLES]
    kill(*filter(None, daemons), *pids)
    until(lambda: not any(map(site.home.daemon_pid, ROLES)))


@pytest.fixture(scope="module")
def after_the_cut(tmp_path_factory):
    """A site whose job 1 had ended, 2 was running and 3 was waiting, and a copy of its state."""
    folder = tmp_path_factory.mktemp("cut")
    with contextlib.closing(Site(folder / "site")) as site:
        site.up("--capability", "zone=east", cards="1x24G", flower=True)
        site.submit("true").result(60)
        running = site.submit("sh", "-c", "test $VRAMQ_ATTEMPT = 2 || exec sleep 600", vram=None)
        site.submit("true", vram=None)
        pid = until(lambda: next((a.members[0].pid for a in site.store.jobs.get(2).attempts), 0))
        cut_the_power(site, site.supervisor_of(pid), pid)
        assert running.id == 2
        copy_without_sockets(site.home.path, folder / "state")
        yield site, folder / "state"


@pytest.fixture
def site(after_the_cut):
    site, state = after_the_cut
    shutil.rmtree(site.home.path)
    shutil.copytree(state, site.home.path)
    # With the count that earlier tests have left, this would be an old copy that was put back.
    site.forget_count()
    yield site
    site.run("down", "--kill")


def recovers(site, *options):
    output = site.run("up", *options).stdout
    assert "lab offers 1 x Simulated 24G" in output
    assert site.run("wait", "1-3", "--timeout", "60s").returncode == 0
    assert site.json("workers")["workers"][0]["capabilities"] == {"zone": "east"}
    return output


def test_the_groups_cover_every_file(after_the_cut):
    _, state = after_the_cut
    covered = {path for group in GROUPS.values() for name in group for path in state.glob(name)}
    rest = [path.name for path in state.rglob("*") if path.is_file() and path not in covered]
    assert rest == ["appendonly.aof.1.incr.aof"]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("patterns", GROUPS.values(), ids=GROUPS)
def test_up_recovers_with_its_options_and_all_its_jobs(site, patterns, damage):
    for path in {path for pattern in patterns for path in site.home.path.glob(pattern)}:
        if path.is_file():
            path.write_bytes(damage(path.read_bytes()))
    assert "Flower: http" in recovers(site)


@pytest.mark.parametrize("end", [bytes(4096), b"*3\r\n$3\r\nSE", b"*3\r\n$3\r\nSE" + bytes(4096)])
def test_a_torn_end_of_the_redis_log_is_cut_and_kept(site, end):
    [log] = site.home.path.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(log.read_bytes() + end)
    output = recovers(site, "--no-flower")
    [copy] = site.home.path.glob("redis/cut-*.aof")
    assert (copy.read_bytes(), f"kept a copy in {copy}" in output) == (end, True)


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_with_most_of_the_redis_log_gone_new_jobs_run(site, damage):
    [log] = site.home.path.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(damage(log.read_bytes()))
    site.run("up", "--no-flower")
    assert site.run("submit", "--gpus", 0, "--follow", "--", "echo", "hi").stdout == "hi\n"


def test_damage_in_the_middle_of_a_long_redis_log_is_not_cut(site):
    [log] = site.home.path.glob("redis/appendonlydir/*.incr.aof")
    whole = log.read_bytes()
    log.write_bytes(data := whole + b"\0" + b"*1\r\n$4\r\nPING\r\n" * (1 << 20))
    assert "is damaged at byte" in site.run("up", status=1).stderr
    assert log.read_bytes() == data
    log.write_bytes(whole)


def test_lost_options_are_owned_up_to(site):
    for path in site.home.path.glob("daemons/layout*"):
        path.write_bytes(b"")
    assert "options of `up` are lost" in site.run("up", "--no-flower", "--no-worker").stdout


def test_a_base_file_that_holds_jobs_is_never_dropped(site):
    def empty_the_base():
        [base] = site.home.path.glob("redis/appendonlydir/*.base.*")
        whole = base.read_bytes()
        base.write_bytes(b"")
        return base, whole

    empty_the_base()
    recovers(site, "--no-flower")
    site.store.connection.command("BGREWRITEAOF")
    until(lambda: not [*site.home.path.glob("redis/appendonlydir/*.1.incr.aof")])
    site.run("down")
    base, whole = empty_the_base()
    assert f"{base} holds the queue, and is damaged" in site.run("up", status=1).stderr
    base.write_bytes(whole)
    recovers(site, "--no-flower")


def test_an_emptied_redis_log_is_owned_up_to(site):
    [log] = site.home.path.glob("redis/appendonlydir/*.incr.aof")
    log.write_bytes(b"")
    assert f"{log} is empty" in site.run("up", "--no-flower", "--no-worker").stdout
