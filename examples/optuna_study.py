"""An Optuna study whose trials are jobs: python examples/optuna_study.py [--no-pruning]

The study stays in this process. It keeps four trials running, and learns from each as it ends.
Optuna's pruner reads each trial's curve, and vramq frees the card of one that lags behind.
"""

import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait

import optuna
from optuna.trial import TrialState

import vramq

TRIALS, AT_ONCE, STEPS = 16, 4, 30


def train(lr, momentum):
    """Stands in for a trainer: gradient descent on a parabola, which a large rate blows up."""
    weight, velocity = 5.0, 0.0
    for step in range(STEPS):
        time.sleep(0.2)
        velocity = momentum * velocity - lr * 2 * weight
        weight += velocity
        if abs(weight) > 1e6:
            raise FloatingPointError("the loss diverged")
        vramq.report(step=step, loss=weight**2)
    return weight**2


def lags_behind(trial, job):
    """Tells Optuna the steps that it does not know yet, and asks its pruner."""
    known = study.get_trials(deepcopy=False)[trial.number].intermediate_values
    for row in job.history():
        if row["step"] not in known:
            trial.report(row["loss"], row["step"])
    return trial.should_prune()


pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1), pruner=pruner)
running = {}
with vramq.Executor(vram="2G", time="10m") as pool:
    while running or len(study.trials) < TRIALS:
        while len(running) < AT_ONCE and len(study.trials) < TRIALS:
            trial = study.ask()
            lr = trial.suggest_float("lr", 1e-3, 10, log=True)
            running[pool.submit(train, lr, trial.suggest_float("momentum", 0, 0.9))] = trial
        ended = wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done
        for future, trial in running.items():
            if lags_behind(trial, future.job) and "--no-pruning" not in sys.argv:
                future.job.prune()
        for future in ended:
            if not future.exception():
                study.tell(running.pop(future), future.result())
            else:
                state = TrialState.PRUNED if future.job.info().pruned else TrialState.FAIL
                study.tell(running.pop(future), state=state)

jobs = vramq.Client().jobs(group=pool.group)
card_s = sum((job.finished_at - job.started_at).total_seconds() for job in jobs if job.started_at)
print(f"{sum(job.pruned for job in jobs)} trials were pruned, and all ran for {card_s:.0f} s.")
print(f"The best loss is {study.best_value:.3g}, with {study.best_params}.")
print(f"To see every trial: vramq results {pool.group}")
