"""Gangs, shards, --prepare and --model, on two hosts."""

import contextlib
import json

import pytest

from tests.support.processes import alive, until
from tests.support.site import Site

ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)), end='')"


@pytest.fixture(scope="module")
def _shared_lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with contextlib.closing(Site(folder / "head").up(cards="1x24G")) as head:
        variables = {"VRAMQ_URL": head.home.redis_url, "HF_HUB_CACHE": folder / "hub"}
        with contextlib.closing(
            Site(folder / "far", VRAMQ_NAME="far", VRAMQ_MODELS="mine", **variables)
        ) as far:
            far.spawn("worker", "--fake-gpus", "1x16G,1x8G")
            until(lambda: [host.status for host in head.store.hosts.all()] == ["active"] * 2)
            head.hub = folder / "hub"
            yield head


def environments(job):
    job.result(60)
    lines = sorted(job.logs().splitlines())
    assert [line[:9] for line in lines] == [f"[rank {n}] " for n in range(len(lines))]
    return [json.loads(line[9:]) for line in lines]


def test_each_member_gets_what_torchrun_needs(lab):
    first, second = environments(lab.python(ENVIRONMENT, nodes=2))
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        assert first[name] == second[name] == second[f"PET_{name}"]
    for name, values in {"VRAMQ_RANK": "01", "PET_NODE_RANK": "01", "PET_NNODES": "22"}.items():
        assert first[name] + second[name] == values
    assert "Only 2 hosts" in lab.run("submit", "--nodes", 3, "true", status=2).stderr


def test_a_port_that_the_gang_chose_stays(lab):
    found = environments(lab.python(ENVIRONMENT, nodes=2, env={"MASTER_PORT": 12345}))
    assert [(env["MASTER_PORT"], env["PET_MASTER_PORT"]) for env in found] == [("12345",) * 2] * 2


def test_shards_get_their_layers_and_bookings(lab):
    job = lab.python(ENVIRONMENT, vram=None, shard_layers=32, model_size="40G")
    names = ["VRAMQ_LAYER_START", "VRAMQ_LAYER_END", "VRAMQ_N_LAYERS", "VRAMQ_VRAM_MB"]
    assert [[int(env[name]) for name in names] for env in environments(job)] == [
        [0, 11, 32, 11 * 1280 + 1024],
        [11, 16, 32, 5 * 1280 + 1024],
        [16, 32, 32, 16 * 1280 + 1024],
    ]
    assert "far:1, 7.2 GiB, layers 11 to 15" in lab.run("show", job.id).stdout


def test_nobody_starts_until_all_are_prepared(lab, tmp_path):
    prepare = (
        "echo 0.5 fetching >> $VRAMQ_PROGRESS; until [ -e go$VRAMQ_RANK ]; do sleep 0.05; done"
    )
    job = lab.submit("sh", "-c", "ls go0 go1", nodes=2, prepare=prepare, cwd=tmp_path)
    until(lambda: job.info().progress_message == "fetching")
    (tmp_path / "go0").touch()
    until(lambda: lab.store.jobs.get(job.id).attempts[0].members[0].prepared)
    assert (job.info().reason, job.logs()) == ("preparing", "")
    (tmp_path / "go1").touch()
    assert (job.wait(60).state, job.info().progress) == ("complete", None)


def test_a_failed_prepare_starts_nobody(lab):
    job = lab.submit("echo", "started", nodes=2, prepare="exit $((VRAMQ_RANK * 4))")
    assert (job.wait(60).reason, job.logs()) == ("rank 1: --prepare: exited with code 4", "")
    alone = lab.submit("echo", "second", prepare="echo first")
    assert (alone.wait(60).state, alone.logs()) == ("complete", "first\nsecond\n")


def test_one_members_failure_ends_the_rest_and_a_retry_restarts_them_together(lab, tmp_path):
    script = """case $VRAMQ_ATTEMPT$VRAMQ_RANK in
        10) echo $$ > pid; exec sleep 600;;
        11) until [ -s pid ]; do sleep 0.05; done; exit 5;;
        *) echo again;;
    esac"""
    job = lab.submit("sh", "-c", script, nodes=2, retries=1, cwd=tmp_path)
    assert (job.wait(60).state, job.logs()) == ("complete", "[rank 0] again\n[rank 1] again\n")
    assert lab.store.jobs.get(job.id).attempts[0].reason == "rank 1: exited with code 5"
    assert not alive(int((tmp_path / "pid").read_text()))


def test_gangs_that_want_the_same_hosts_take_turns(lab):
    jobs = lab.submit("true", nodes=2, vram="14G", array="1-4")
    assert {info.state for info in lab.client.wait(jobs, 90)} == {"complete"}


def test_a_job_goes_where_its_model_is(lab):
    weights = lab.hub / "models--org--tiny" / "snapshots" / "abc" / "weights"
    weights.parent.mkdir(parents=True)
    weights.touch()
    until(lambda: lab.json("workers")["workers"][0]["models"] == ["mine", "org/tiny"])
    lab.gated(host="far", gpus=1, vram="12G").started()
    lab.gated(host="far", gpus=1, vram="6G").started()
    hosts = [
        lab.submit("true", model=model).wait(60).host for model in ("org/tiny", "mine", "other")
    ]
    assert hosts == ["far", "far", "lab"]


def test_launchers_get_the_port_and_ranks_that_they_take_only_as_options(lab, tmp_path):
    for name in ("deepspeed", "accelerate"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$NODE_RANK $*" | sed "s/$MASTER_PORT/PORT/"')
        (tmp_path / name).chmod(0o755)
    alone = lab.submit(tmp_path / "deepspeed", "t.py", "$HOME; 'x'")
    gang = lab.submit(tmp_path / "accelerate", "launch", "t.py", nodes=2)
    assert [job.wait(60).state for job in (alone, gang)] == ["complete"] * 2
    assert alone.logs() == " --master_port PORT t.py $HOME; 'x'\n"
    assert "[rank 1] 1 launch --main_process_port PORT --main_process_ip " in gang.logs()
    assert "--machine_rank 1 --num_machines 2 --num_processes 2 t.py" in gang.logs()
