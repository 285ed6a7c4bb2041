"""Records a store with a job in every state, and the spool files of those that run."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from tests.support import builders
from tests.support.redis_server import RedisServer
from tests.support.rig import Rig
from vramq.broker.jobs import Progress
from vramq.broker.specs import Call, Dependencies
from vramq.broker.store import Store, keys
from vramq.broker.store.members import Report
from vramq.gpu_worker import spool
from vramq.gpu_worker.job.supervisor import append_marks

READERS = {
    "string": lambda redis, key: redis.get(key),
    "hash": lambda redis, key: redis.hgetall(key),
    "set": lambda redis, key: sorted(redis.smembers(key)),
    "zset": lambda redis, key: dict(redis.zrange(key, 0, -1, withscores=True)),
    "list": lambda redis, key: redis.lrange(key, 0, -1),
    "stream": lambda redis, key: redis.xrange(key),
}


def submit(rig, name, call=None, fields=(), **options):
    given = {"name": name, "owner": "ada", "cwd": "/", "vram": "1G"} | options
    command = ["python3"] if call else ["sh", "-c", 'echo "$GREETING $1"', "sh", "\udc80"]
    job = builders.new_job(command, **given)
    job = job._replace(spec=job.spec.model_copy(update={"call": call}), **dict(fields))
    return rig.store.submissions.submit([job])[0].id


def run(rig, folder, name, **marks):
    job_id = submit(rig, name)
    rig.place()
    with spool.SpoolFile(folder / "spool" / rig.member(job_id).token) as file:
        rig.claim(rig.member(job_id), file.marks["id"])
        append_marks(file.fd, started=True, supervisor=2, grace_s=30, **marks)
    return job_id


def stage(rig, folder):
    rig.join(cards=[24, 24], capabilities={"zone": "east"})
    call = Call(function="math:sqrt", args=[9], kwargs={}, import_path=[])
    member = rig.start(submit(rig, "complete", call, key="k", group="g"))
    report = Report(progress=Progress(fraction=1, message="done"))
    rig.finish(member, report=report, tail=b"the end\n", result=b"3.0")
    failing = submit(rig, "failed", retries=1)
    for _ in range(2):
        rig.finish(rig.start(failing), exit_code=3)
    rig.finish(rig.start(submit(rig, "timed out", time="1h")), "time_limit", 143)
    rig.cancel(submit(rig, "cancelled"))

    ending = {"cause": "exited", "status": 7, "time_s": None, "dropped": 0, "at": 0}
    run(rig, folder, "exited unrecorded", exit=ending)
    run(rig, folder, "lost")
    rig.cancel(run(rig, folder, "stopping"))
    submit(rig, "starting")
    rig.place()
    queued = submit(rig, "queued", priority=5, require={"zone": "east"})
    submit(rig, "dependent", fields={"dependencies": Dependencies(after=[queued])})
    for name in ("swept", "throttled"):
        submit(rig, name, fields={"params": {"lr": name}}, group="sweep", max_running=1)
    submit(rig, "dated", deadline="2999-01-01T00:00Z", preemptible=True)
    rig.store.control.hold([rig.job(submit(rig, "held"))])
    submit(rig, "later", begin="2999-01-01T00:00Z")
    rig.store.hosts.drain("a", rig.store.hosts.find("a").inventory.cards[1], "fan")
    rig.store.hosts.leave(rig.host_id(), away=True)


def main():
    folder = Path(__file__).with_name(str(keys.FORMAT))
    (folder / "spool").mkdir(parents=True)
    spool.pid_space = lambda: "an earlier boot"
    with contextlib.closing(RedisServer()) as server, tempfile.TemporaryDirectory() as home:
        os.environ.clear()
        os.environ.update(HOME=home)
        rig = Rig(Store(server.url))
        os.environ.update(HOME="/", PATH="/usr/bin:/bin", GREETING="hello")
        stage(rig, folder)
        redis = server.client
        lasting = (key for key in sorted(redis.keys()) if redis.ttl(key) == -1)
        dump = {key: [kind := redis.type(key), READERS[kind](redis, key)] for key in lasting}
    (folder / "store.json").write_text(json.dumps(dump, indent=1) + "\n")


if __name__ == "__main__":
    main()
