import json

import pytest

import vramq
from vramq.scheduler.environment import agents
from vramq.scheduler.environment.scenarios import SCENARIOS

DEFER = {"action": "defer", "rationale": "waiting"}


def place(job_id, gpu_id, rationale="it fits", **_):
    return {"action": "place", "job_id": job_id, "gpu_id": gpu_id, "rationale": rationale}


def test_place_takes_no_time_and_defer_one_tick():
    env = vramq.SchedulingEnv()
    first = env.reset("steady", 1)
    choice = first["suggested"][0]
    seen = env.step(place(**choice))
    assert (seen["tick"], seen["error"], seen["action_log"][0]["job_id"]) == (
        0,
        None,
        choice["job_id"],
    )
    assert [(job["job_id"], job["gpu_id"]) for job in seen["running"]] == [
        (choice["job_id"], choice["gpu_id"])
    ]
    assert (env.step(DEFER)["tick"], env.state["step_count"]) == (1, 2)
    assert (
        json.loads(json.dumps(first)) == first == env.reset("steady", 1) != env.reset("steady", 2)
    )


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (place(999, "a:0"), "No pending job"),
        (place(60, "a:0"), "No pending job"),
        (place([1], "a:0"), "No pending job"),
        (place(1, "z:9"), "no GPU 'z:9'"),
        (place(1, None), "give exactly"),
        (place(1, "a:0", ""), "1 to 240"),
        (place(1, "a:0", "x" * 241), "1 to 240"),
        (DEFER | {"job_id": 1}, "give exactly"),
        ({"action": ["place"]}, '"place" or "defer"'),
        ("defer", '"place" or "defer"'),
    ],
)
def test_a_bad_action_is_reported_and_changes_nothing(action, error):
    env = vramq.SchedulingEnv()
    before, after = env.reset(), env.step(action)
    assert error in after["error"]
    assert after | {"error": None} == before


def test_exactly_the_feasible_pairs_are_accepted():
    env = vramq.SchedulingEnv()
    seen, refused = env.reset("fragmentation", 3), 0
    while not seen["done"]:
        pairs = [
            {"job_id": j["job_id"], "gpu_id": g["gpu_id"]}
            for j in seen["pending"]
            for g in seen["gpus"]
        ]
        for pair in [pair for pair in pairs if pair not in seen["feasible"]][:2]:
            assert "feasible" in env.step(place(**pair))["error"]
            refused += 1
        seen = env.step(place(**seen["feasible"][0]) if seen["feasible"] else DEFER)
        assert seen["error"] is None
    assert refused > 0
    assert "episode is over" in env.step(DEFER)["error"]


def test_rewards_add_up_to_the_score_and_hosts_fail_and_overstate():
    env = vramq.SchedulingEnv()
    seen, rewards, offline, stuck = env.reset("unreliable", 0), 0, False, False
    while not seen["done"]:
        seen = env.step(place(**seen["suggested"][0]) if seen["suggested"] else DEFER)
        rewards += seen["reward"]
        offline |= not all(gpu["online"] for gpu in seen["gpus"])
        stuck |= any(job["progress"] == 0.99 for job in seen["running"])
    assert (offline, stuck, rewards) == (True, True, pytest.approx(seen["score"]))
    assert 0 < seen["score"] < 1


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.slow
def test_the_planner_outscores_the_simple_agents(scenario):
    scores = {agent: agents.mean_score(agent, scenario, 3) for agent in agents.AGENTS}
    assert max(scores, key=scores.get) == "planner"


def test_an_unknown_scenario_names_the_nearest():
    with pytest.raises(vramq.InputError, match="Did you mean steady"):
        vramq.SchedulingEnv().reset("stedy")
