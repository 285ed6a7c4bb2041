"""An Optuna study whose trials are jobs: python examples/optuna_study.py

The study stays in this process. It keeps four trials running, and learns from each as it ends.
"""

from concurrent.futures import FIRST_COMPLETED, wait

import optuna
from optuna.trial import TrialState

import vramq

TRIALS, AT_ONCE = 12, 4


def train(lr, momentum):
    """Stands in for a trainer: gradient descent on a parabola, which a large rate blows up."""
    weight, velocity = 5.0, 0.0
    for _ in range(30):
        velocity = momentum * velocity - lr * 2 * weight
        weight += velocity
    if abs(weight) > 1e3:
        raise FloatingPointError("the loss diverged")
    return weight**2


study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1))
running = {}
with vramq.Executor(vram="2G", time="10m") as pool:
    while running or len(study.trials) < TRIALS:
        while len(running) < AT_ONCE and len(study.trials) < TRIALS:
            trial = study.ask()
            lr = trial.suggest_float("lr", 1e-3, 10, log=True)
            running[pool.submit(train, lr, trial.suggest_float("momentum", 0, 0.9))] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            if future.exception():
                study.tell(running.pop(future), state=TrialState.FAIL)
            else:
                study.tell(running.pop(future), future.result())

print(f"The best loss is {study.best_value:.3g}, with {study.best_params}.")
print(f"To see every trial: vramq results {pool.group}")
