import os

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        SLURMCluster(
            cores=1, memory="1GB", queue="cpu", log_directory="logs", scheduler_options=options
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        total = sum(client.gather(client.map(lambda x: x * x, range(10))))
        jobs = set(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())
        print(f"{total} from {len(jobs)} jobs")
