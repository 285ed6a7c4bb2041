"""`backup`, `restore` and `rotate` in personal mode, and a state folder that is put back."""

import json
import re
import shutil
import stat
import zipfile

import pytest

from tests.support import invariants
from tests.support.processes import alive, free_port, until
from tests.support.site import copy_without_sockets

pytestmark = pytest.mark.failures


def has_copy(site, gated):
    """Waits until the job runs, and its host has what a restored queue needs to adopt it."""
    pid = gated.started()
    until(lambda: any(site.home.path.glob(f"hosts/*/*/scratch/{gated.job.id}-*.record")))
    return pid


def test_a_restore_in_place_takes_back_running_jobs_and_holds_the_others(site):
    site.up(cards="1x24G")
    site.submit("echo", "old").result(60)
    stays, ends = site.gated(vram="8G"), site.gated(vram="16G")
    stays.started(), ends.started()
    starts = site.gated(vram="8G")
    said = site.run("backup", "file").stdout
    assert ("Saved 4 jobs" in said, "lab has" in said) == (True, True)
    assert stat.S_IMODE((site.folder / "file").stat().st_mode) == 0o600
    ends.exit()
    new = site.gated(vram="8G")
    pids = [has_copy(site, each) for each in (stays, starts, new)]
    assert "Run `vramq down` first" in site.run("restore", "file", status=1).stderr

    site.run("down")
    assert "is kept in" in site.run("restore", "file").stdout
    site.up(cards="1x24G")
    until(lambda: "queue was restored" in (ends.job.info().reason or ""))
    assert all(map(alive, pids))
    site.open_gates()
    infos = site.client.wait([each.job for each in (stays, starts, new)], 60)
    assert [(info.state, info.attempts) for info in infos] == [("complete", 1)] * 3
    assert [len(each.starts()) for each in (stays, ends, starts, new)] == [1] * 4
    assert site.run("logs", 1).stdout == "old\n"
    assert "joined after the backup" in site.run("release", "--restored", status=2).stderr
    assert site.run("release", "--restored", "--yes").stdout == f"Released job {ends.job.id}.\n"
    assert ends.job.wait(60).attempts == 2
    first = site.submit("true").wait(60).id
    invariants.check(site.store)

    site.run("down"), site.run("restore", "file")
    assert int(site.run("submit", "--parsable", "--hold", "true").stdout) > first > 1_000_000


def test_a_file_that_is_not_a_whole_backup_of_this_release_changes_nothing(lab, site):
    lab.run("backup", site.folder / "good")
    good = (site.folder / "good").read_bytes()

    def with_member(name, change):
        with (
            zipfile.ZipFile(site.folder / "good") as old,
            zipfile.ZipFile(site.folder / "bad", "w") as new,
        ):
            for each in old.namelist():
                new.writestr(each, change(old.read(each)) if each == name else old.read(each))
        return (site.folder / "bad").read_bytes()

    middle = len(good) // 2
    newer = with_member("manifest.json", lambda text: json.dumps({"format": 99}))
    for data, said in [
        (b"", "is damaged"),
        (good[:-30], "is damaged"),
        (good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :], "is damaged"),
        (newer, "from a newer vramq"),
        (with_member("dump.rdb", lambda dump: b"REDIS0999" + dump[9:]), "does not load"),
    ]:
        (site.folder / "bad").write_bytes(data)
        done = site.run("restore", "bad", status=None)
        assert (done.returncode > 0, said in done.stderr) == (True, True), done.stderr
        assert not (site.home.path / "redis").exists()
    (site.folder / "train.py").write_text("work")
    assert "is no backup" in lab.run("backup", site.folder / "train.py", status=2).stderr


def test_a_backup_of_a_supplied_redis_becomes_a_private_queue(new_site, new_redis):
    url = new_redis("--repl-diskless-sync", "no").url
    old = new_site(VRAMQ_URL=f"{url}?db=3" if url.startswith("unix") else f"{url}/3")
    old.run("submit", "--force", "--hold", "--name", "kept", "true")
    old.run("backup", "file")
    new = new_site()
    new.run("restore", old.folder / "file")
    assert [job["name"] for job in new.up().json("ls")] == ["kept"]


@pytest.mark.parametrize("goes_down", [True, False])
def test_an_older_copy_of_the_state_folder_runs_nothing_twice(site, goes_down):
    site.up()
    token = site.run("token", "create").stdout.strip()
    gated = site.gated(hold=True)
    site.run("drain", "lab"), site.run("release", 1), site.run("down")
    copy_without_sockets(site.home.path, site.folder / "older")
    site.up()
    site.run("resume", "lab"), site.run("token", "revoke", token.split("_")[1])
    later = site.gated()
    pids = [gated.started(), later.started()]
    if goes_down:
        site.run("down")
    else:
        copies = site.home.outside("*.spool")
        until(
            lambda: sum(p.read_text().count("born") for p in copies.parent.glob(copies.name)) == 2
        )
        pids += [process["pid"] for process in site.json("status")["processes"]]
    site.home.path.rename(site.folder / "newer")
    (site.folder / "older").rename(site.home.path)

    assert "has been put back" in site.run("up", "--no-flower").stdout
    until(lambda: not any(map(alive, pids)))
    site.run("resume", "lab")
    assert int(site.run("submit", "--parsable", "--wait", "true").stdout) > later.job.id
    assert "queue was restored" in site.json("show", 1)["reason"]
    assert (len(gated.starts()), site.json("token", "ls")) == (1, [])
    site.run("down")
    assert "put back" not in site.run("up", "--no-flower").stdout


def test_a_copy_is_older_only_if_vramq_has_run_since_and_it_undoes_no_rotation(site):
    def put_back(name):
        shutil.rmtree(site.home.path)
        (site.folder / name).rename(site.home.path)
        return site.run("up", "--no-flower").stdout

    site.up().run("down")
    for name in ("same", "older"):
        copy_without_sockets(site.home.path, site.folder / name)
    site.run("down")
    assert "put back" not in put_back("same")
    known_to_a_leaver = site.home.secret("redis")
    site.run("rotate"), site.run("down")
    assert "replaced once more" in put_back("older")
    assert (site.home.path / "secrets" / "redis").read_text() != known_to_a_leaver


def test_a_restore_keeps_the_time_limit_that_a_running_job_was_given_since(site):
    gated = site.up().gated(time="1h")
    gated.started()
    gated.job.update(time="2h")
    site.run("backup", "file")
    gated.job.update(time="3h")
    [spool] = site.home.path.glob("hosts/*/*/spool/1-*")
    until(lambda: "10800" in spool.read_text())
    site.run("down"), site.run("restore", "file"), site.up()
    site.run("signal", "CONT", 1)
    until(lambda: "signal:0" in spool.read_text())
    assert re.findall(r'"time_s": ?(\d+)', spool.read_text())[-1] == "10800"


def test_rotate_shuts_out_the_old_secrets_and_loses_no_job(new_site):
    head = new_site(VRAMQ_OFFLINE_AFTER_S=2)
    flags = ["--listen", f"127.0.0.1:{free_port()}", "--api-listen", f"127.0.0.1:{free_port()}"]
    said = head.run("up", "--fake-gpus", "1x24G", *flags).stdout
    [old] = re.findall(r"VRAMQ_URL=(\S+)", said)
    far = new_site(VRAMQ_URL=old, VRAMQ_NAME="far").up("--no-scheduler")
    here, there = head.gated(host="lab"), head.gated(host="far", on_lost="requeue")
    here.started(), there.started()
    files = ["secrets/redis", "secrets/flower", "secrets/redis.key", "secrets/api.key", "api.crt"]
    before = [(head.home.path / name).read_text() for name in files]

    [new] = re.findall(r"VRAMQ_URL=(\S+)", head.run("rotate").stdout)
    assert not {(head.home.path / name).read_text() for name in files}.intersection(before)
    assert "has another certificate" in far.run("ls", status=1).stderr
    old_password = f"{old.partition('?')[0]}?{new.partition('?')[2]}"
    assert "refused the login" in far.run("ls", "--url", old_password, status=1).stderr
    assert "Nothing was changed" in far.run("rotate", status=1).stderr
    assert far.home.daemon_pid("up")
    assert "must join again" in head.run("workers").stdout
    far.variables["VRAMQ_URL"] = new
    far.up("--no-scheduler")
    head.open_gates()
    infos = head.client.wait([here.job, there.job], 60)
    assert [(info.state, info.attempts) for info in infos] == [("complete", 1)] * 2


def test_a_renamed_host_serves_its_old_logs(site):
    job = site.up().submit("seq", 5000)
    job.result(60)
    site.up("--name", "new")
    assert [host["worker_id"] for host in site.json("workers")["workers"]] == ["new"]
    assert job.logs().split() == [str(number) for number in range(1, 5001)]


def test_a_job_whose_card_idles_is_warned_named_and_then_stopped_for_another(new_site, nvml):
    nvml.set_cards({})
    site = new_site(VRAMQ_IDLE_LIMIT="1s", **nvml.variables).up(cards=None)
    idle = site.submit("sh", "-c", "while :; do echo busy; sleep 0.1; done", vram=None)
    until(lambda: "cards have been idle for 1s" in idle.logs())
    assert f"lab:0 is booked but idle: job {idle.id} of " in site.run("gpus").stdout
    site.submit("true").result(60)
    assert idle.info().state == "timed_out"
