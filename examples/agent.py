"""A scheduling agent: the most urgent job goes on the tightest card.

python examples/agent.py            plays in this process
python examples/agent.py URL        plays against `vramq scenarios --serve`
"""

import sys

import vramq


def act(seen):
    jobs = {job["job_id"]: job for job in seen["pending"]}
    free_mb = {gpu["gpu_id"]: gpu["free_mb"] for gpu in seen["gpus"]}

    def cost(pair):
        job = jobs[pair["job_id"]]
        return job["deadline"] or float("inf"), -job["priority"], free_mb[pair["gpu_id"]]

    if not seen["feasible"]:
        return {"action": "defer", "rationale": "nothing fits"}
    return {"action": "place", "rationale": "most urgent", **min(seen["feasible"], key=cost)}


if len(sys.argv) == 1:
    env = vramq.SchedulingEnv()
    seen = env.reset("deadlines", seed=1)
    while not seen["done"]:
        seen = env.step(act(seen))
    score = seen["score"]
else:
    from openenv.core.generic_client import GenericEnvClient

    with GenericEnvClient(base_url=sys.argv[1]).sync() as client:
        result = client.reset(scenario="deadlines", seed=1)
        while not result.done:
            result = client.step(act(result.observation))
        score = client.state()["score"]
print(f"Score {score:.3f}")
