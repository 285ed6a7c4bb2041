import json

import pytest

JOBS = "job_id,submit_s,duration_s,gpus,vram_mb\nx,0,100,2,\n=y,10,50,1,8000\n"
CLUSTER = "host,gpus,vram_mb,cpus,ram_mb,gpu_name\nh,2,24576,8,65536,card\n"
FILES = ["simulate", "jobs.csv", "cluster.csv"]


@pytest.fixture
def site(site):
    (site.folder / "jobs.csv").write_text(JOBS)
    (site.folder / "cluster.csv").write_text(CLUSTER)
    return site


def test_a_replay_needs_no_broker_and_writes_its_schedule_and_plot(site):
    figures = site.json(*FILES, "--until", 120, "--schedule", "out.csv", "--plot", "out.png")
    assert (figures["mean_wait_s"], figures["completion_rate"]) == (45, 0.5)
    assert (site.folder / "out.csv").read_text().splitlines() == [
        "job_id,start_s,end_s,host,gpus",
        "x,0,100.0,h,0;1",
        "'=y,100.0,,h,0",
    ]
    assert (site.folder / "out.png").read_bytes().startswith(b"\x89PNG")
    assert not site.home.path.exists()


def test_strategies_stand_side_by_side(site):
    table = site.run(*FILES, "--strategy", "auto,first-fit", "--strategy", "best-fit").stdout
    assert table.splitlines()[0].split() == ["auto", "first-fit", "best-fit"]
    assert table.splitlines()[2].split() == ["Mean", "wait", "45s", "45s", "45s"]


def test_a_generated_workload_follows_its_seed_and_survives_export(site):
    made = site.json("simulate", "--generate", 200, "--seed", 1, "--export", "w")
    assert made == site.json("simulate", "w.jobs.csv", "w.cluster.csv")
    assert made != site.json("simulate", "--generate", 200, "--seed", 2)
    assert (made["jobs"], made["never_fit"], made["deadline_hit_rate"] > 0) == (200, 0, True)


@pytest.mark.slow
def test_the_clusters_own_history_shows_what_more_cards_would_buy(site):
    site.up(cards="1x24G")
    assert "no history" in site.run("simulate", "--history", status=2).stderr
    site.client.wait(site.client.submit_many([{"command": ["sleep", "0.1"]}] * 3), 60)
    as_it_is = site.json("simulate", "--history", "--export", "lab")
    assert as_it_is == site.json("simulate", "lab.jobs.csv", "lab.cluster.csv")
    assert (
        as_it_is["mean_wait_s"]
        > site.json("simulate", "--history", "--add", "2x24G")["mean_wait_s"]
        == 0
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["simulate"], "Give JOBS.csv and CLUSTER.csv"),
        (["simulate", "cluster.csv", "jobs.csv"], "cluster.csv line 1: the header lacks job_id"),
        (["simulate", "nope.csv", "cluster.csv"], "Cannot read nope.csv"),
        ([*FILES, "--strategy", "bestfit"], "Did you mean best-fit?"),
        ([*FILES, "--pair-speed", "nan"], "Give 0.01 to 1"),
        ([*FILES, "--schedule", "jobs.csv"], "would be overwritten"),
        ([*FILES, "--plot", "no/x.png"], "no folder"),
    ],
)
def test_bad_input(site, words, message):
    assert message in site.run(*words, status=2).stderr


def test_scenarios_scores_three_agents(site):
    scores = json.loads(site.run("scenarios", "--seeds", 1, "--json").stdout)
    assert [list(row) for row in scores.values()] == [["random", "first-fit", "planner"]] * 4
