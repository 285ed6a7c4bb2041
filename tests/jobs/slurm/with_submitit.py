import operator
import time
from pathlib import Path

import submitit


def rank():
    job = submitit.JobEnvironment()
    return job.global_rank, job.num_tasks


class Trainer(submitit.helpers.Checkpointable):
    step = 0

    def __call__(self):
        if self.step:
            return f"went on from step {self.step}"
        self.step = 1
        Path("training").touch()
        return time.sleep(600)


def executor(**parameters):
    made = submitit.AutoExecutor("logs/%j")
    assert made.cluster == "slurm"
    made.update_parameters(timeout_min=10, gpus_per_node=1, slurm_partition="dev", **parameters)
    return made


def until(condition):
    while not condition():
        time.sleep(0.1)


print("function:", executor(mem_gb=0.5).submit(operator.mul, 3, 4).result())
array = executor(slurm_array_parallelism=2).map_array(pow, range(3), [2] * 3)
print("array:", [job.result() for job in array])
print("tasks:", executor(tasks_per_node=2).submit(rank).results())
error = executor().submit(divmod, 1, 0).exception()
print("failure:", "ZeroDivisionError" if "ZeroDivisionError" in str(error) else error)

sleeper = executor().submit(time.sleep, 600)
sleeper.cancel()
until(lambda: sleeper.done(force_check=True))
print("cancel:", sleeper.state.split()[0])

training = executor().submit(Trainer())
until(Path("training").exists)
training._interrupt()
print("requeue:", training.result())
