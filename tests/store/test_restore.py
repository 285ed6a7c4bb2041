"""A store that goes back to a backup, and the hosts that tell it what has run since."""

import io

import pytest
import redis

from tests.support import builders
from vramq.broker.errors import Error
from vramq.broker.store import backups, keys
from vramq.broker.store.hosts import UnregisteredError
from vramq.service.models import Selection

IN_DOUBT = "held, since the queue was restored, and it may have run after the backup"


class Backup:
    def __init__(self, rig):
        self.rig, self.at = rig, rig.store.connection.now()
        self._redis = redis.Redis.from_url(rig.store.connection.url, protocol=2)
        self._dumps = {key: self._redis.dump(key) for key in self._redis.scan_iter()}

    def restore(self):
        self._redis.flushall()
        for key, dump in self._dumps.items():
            self._redis.restore(key, 0, dump)
        self._redis.close()
        backups.catch_up(self.rig.store, 1000, self.at)


def copy_of(rig, member):
    return rig.store.members.copy_job(rig.host_id(member.host), member.token)


def report(rig, member, copy, is_found=True):
    """As its host does when it returns. Returns False if the member must stop."""
    rig.store.hosts.register(rig.host_id(member.host), builders.inventory(member.host))
    keeps = rig.store.members.adopt(member.token, copy, is_found=is_found)
    rig.beat(member.host)
    return keeps


def test_ids_skip_tokens_end_and_hosts_must_register_again(rig):
    _, token = rig.store.tokens.create("ada", None, "ada")
    Backup(rig).restore()
    assert (rig.submit(), rig.store.tokens.verify(token)) == (1001, None)
    assert rig.store.hosts.find("a").reason == "has not reported since the restore"
    with pytest.raises(UnregisteredError):
        rig.beat()


@pytest.mark.parametrize("known_as", ["running", "starting", "queued", "failed", "retried", None])
def test_what_a_host_runs_is_adopted_and_ends_once(rig, known_as):
    options = {"group": "g", "key": "k", "max_running": 2, "retries": 1, "deadline": "1h"}
    backup = Backup(rig) if known_as is None else None
    job = rig.submit(**options)
    backup = Backup(rig) if known_as == "queued" else backup
    rig.place()
    backup = Backup(rig) if known_as == "starting" else backup
    rig.claim(rig.member(job))
    backup = Backup(rig) if known_as in ("running", "retried") else backup
    if known_as == "retried":
        rig.finish(rig.member(job), exit_code=1)
        rig.fire(f"forgive:{job}")
        rig.start(job)
    if known_as == "failed":
        rig.finish(rig.member(job), "time_limit", 1)
        backup = Backup(rig)
        rig.store.control.retry([rig.job(job)])
        rig.start(job)
    member, before = rig.member(job), rig.job(job)
    copy = copy_of(rig, member)

    backup.restore()
    assert report(rig, member, copy)
    assert rig.job(job) == before
    assert rig.store.hosts.find("a").booked["jobs"] == 1
    assert rig.store.submissions.submit([builders.new_job(**options)])[0].id == job
    rig.finish(member)
    assert (rig.job(job).state, len(rig.job(job).attempts)) == ("complete", len(before.attempts))
    assert rig.command("HGET", keys.META, "attempts_counted") == str(len(before.attempts))


def test_an_adopted_job_has_all_that_it_needs_to_run_again(rig):
    backup = Backup(rig)
    job, member = rig.run(env="A=b")
    first, copy = rig.claim(member), copy_of(rig, member)
    backup.restore()
    report(rig, member, copy)
    rig.finish(member, "lost")
    second = rig.claim(rig.start(job))
    assert (second.spec, second.environment, second.attempt) == (first.spec, first.environment, 2)


def test_a_gang_is_adopted_whole_from_the_first_host_that_reports(rig):
    rig.join("b")
    backup = Backup(rig)
    job = rig.submit(nodes=2)
    rig.place()
    members = rig.job(job).attempts[0].members
    rig.claim(members[0])
    assert copy_of(rig, members[0]) is None
    rig.claim(members[1])
    copies = [copy_of(rig, member) for member in members]
    backup.restore()
    for member, copy in zip(members, copies, strict=True):
        assert report(rig, member, copy)
        assert bool(rig.job(job).restored) == (member.rank == 0)
    for member in members:
        rig.finish(member)
    assert rig.job(job).state == "complete"


@pytest.mark.parametrize("on_lost", ["wait", "requeue", "fail"])
def test_a_job_that_ended_after_the_backup_is_held_and_its_use_ends_at_the_backup(rig, on_lost):
    job, member = rig.run(on_lost=on_lost)
    backup = Backup(rig)
    backup.restore()
    rig.join()
    rig.finish(member, "lost")
    assert (rig.job(job).info().reason, rig.place()) == (IN_DOUBT, 0)
    assert rig.job(job).attempts[0].finished_at == backup.at


@pytest.mark.parametrize("act", ["cancel", "release", "no copy"])
def test_a_member_that_cannot_be_taken_back_is_stopped(rig, act):
    job = rig.submit()
    backup = Backup(rig)
    member = rig.start(job)
    copy = b"" if act == "no copy" else copy_of(rig, member)
    backup.restore()
    if act != "no copy":
        getattr(builders.service(rig.store), act)(Selection([str(job)]))
    assert not report(rig, member, copy)
    assert rig.job(job).attempts == []


def test_a_job_that_was_removed_after_the_restore_does_not_come_back(rig):
    Backup(rig).restore()
    rig.join()
    job, member = rig.run()
    copy = copy_of(rig, member)
    rig.finish(member)
    rig.store.control.remove([job])
    report(rig, member, copy)
    assert rig.store.jobs.find([job]) == []


def test_one_command_releases_what_the_restore_held_once_every_host_is_accounted_for(rig):
    rig.join("b")
    waiting, held = rig.submit(), rig.submit(hold=True)
    capped = [rig.submit(group="g", max_running=1) for _ in range(2)]
    later = rig.submit(begin="1h")
    Backup(rig).restore()
    service = builders.service(rig.store)
    rig.store.hosts.register(rig.host_id(), builders.inventory())
    with pytest.raises(Error, match=r"^a, b may be running"):
        service.release_restored()
    rig.join()
    assert (rig.place(), rig.job(waiting).info().reason) == (0, IN_DOUBT)
    with pytest.raises(Error, match=r"^b may be running"):
        service.release_restored()
    service.remove_host("b")
    assert service.release_restored().changed == [waiting, *capped, later]
    assert [rig.job(id).is_ready for id in (waiting, *capped)] == [True, True, False]
    assert rig.job(held).info().reason == "held"


@pytest.mark.parametrize(
    "sent", [b"\n\n$9\r\nREDIS0011*1\r\n", b"$EOF:%s\r\nREDIS0011%s" % (b"m" * 40, b"m" * 40)]
)
def test_a_dump_is_read_in_either_form_and_never_passes_for_whole_when_cut(sent):
    def read(data):
        return b"".join(backups._read_dump(io.BufferedReader(io.BytesIO(data), 7)))

    assert read(sent) == b"REDIS0011"
    with pytest.raises(Error, match="broke off"):
        read(sent[:-5])
