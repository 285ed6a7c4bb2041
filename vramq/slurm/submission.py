"""Builds the requests of a batch job or an array, as sbatch and srun submit them."""

import itertools
import json
import os
import secrets
from collections.abc import Mapping
from typing import Any

from vramq.broker.config.options import Options
from vramq.broker.config.settings import Settings
from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.model.specs import Launcher
from vramq.broker.model.states import LIVE_STATES
from vramq.service import Service
from vramq.service.models import JobFilter, JobRequest
from vramq.slurm import job_options, jobs, values
from vramq.slurm import layout as layouts
from vramq.slurm.directives import Script
from vramq.slurm.flags import Flags, invalid, unsupported
from vramq.slurm.jobs import LABEL, MOST_ARRAY_TASKS
from vramq.submission import sweeps
from vramq.submission.command_lines import portable
from vramq.submission.job_requests import RequestBuilder

_OPTIONS = {
    "after": "after_start",
    "afterok": "after",
    "afterany": "after_any",
    "afternotok": "after_failure",
}
_KINDS = "Use after, afterok, afterany, afternotok, aftercorr or singleton."
_LAUNCHER = "vramq.slurm.batch"


class Dependencies:
    def __init__(self, service: Service, flags: Flags) -> None:
        text = flags.get("dependency", "")
        self._ids: dict[str, list[int]] = {option: [] for option in _OPTIONS.values()}
        self._by_index: dict[int | None, list[int]] = {}
        if "?" in text:
            raise unsupported("A --dependency with ? for `or`", "Use commas, which mean `and`.")
        for clause in filter(None, text.split(",")):
            try:
                self._add(service, clause, flags["job-name"])
            except UnknownJobError as error:
                raise InputError(f"Job dependency problem. {error}") from None

    def options(self, index: int | None) -> dict[str, list[int]]:
        """Returns the options of the array's task with that index, or of a single job."""
        return self._ids | {"after": self._ids["after"] + self._by_index.get(index, [])}

    @property
    def differ_by_task(self) -> bool:
        return bool(self._by_index)

    def _add(self, service: Service, clause: str, name: str) -> None:
        if clause == "singleton":
            live = service.list_jobs(JobFilter(LIVE_STATES, mine=True)).jobs
            self._ids["after_any"] += (job.id for job in live if job.name == name)
            return
        kind, *words = (clause if not clause[0].isdigit() else f"afterany:{clause}").split(":")
        if kind not in (*_OPTIONS, "aftercorr"):
            raise unsupported(f"--dependency={kind}", _KINDS)
        if "+" in clause:
            raise unsupported("A delay in --dependency", "Use --begin, or sleep in the script.")
        if not words or not all(map(jobs.is_id, words)):
            raise invalid("dependency", clause, "Write it like afterok:12:13.")
        if kind == "afternotok" and (words[1:] or self._ids["after_failure"]):
            raise unsupported("afternotok with several jobs", "Name one job, or one array.")
        for job in jobs.named(service, words, must_exist=True):
            if kind != "aftercorr":
                self._ids[_OPTIONS[kind]].append(job.id)
            elif (index := jobs.array_index(job)) is None:
                self._ids["after"].append(job.id)
            else:
                self._by_index.setdefault(index, []).append(job.id)


def build(
    service: Service, settings: Settings, flags: Flags, script: Script, command: list[str]
) -> list[JobRequest]:
    """`command` is what `vramq show` prints. The script takes the place of its first word."""
    layout = layouts.of_job(flags)
    if "vram" in script.own_options and not layout.gpus:
        layout = layout._replace(gpus=1)
    given = job_options.translate(service, flags, layout, script.own_options)
    kept, given["env"] = values.split_exports(flags.get("export", "ALL"), os.environ)
    variables = job_options.variables(flags, layout, given)
    indices: list[int] = []
    if "array" in flags:
        indices, given["max_running"] = _array(flags["array"])
        if "singleton" in flags.get("dependency", "").split(","):
            given["max_running"] = 1
        given["group"] = sweeps.group_name(flags["job-name"])
        given["label"][f"{LABEL}array"] = "yes"
        variables |= _array_variables(indices)

    files: dict[str, Any] = {
        name: portable(flags[name]) for name in ("input", "output", "error") if name in flags
    }
    launcher_settings = files | {
        "layout": layout,
        "variables": {name: portable(value) for name, value in variables.items()},
        "is_appending": flags.get("open-mode", "").lower() == "append",
        "secret": secrets.token_hex(16) if len(layout.tasks) > 1 else None,
    }
    dependencies = Dependencies(service, flags)
    builder = RequestBuilder(is_local=not settings.is_remote, passes_on=kept.keys())
    text = json.dumps(script.text)

    def request(index: int | None) -> JobRequest:
        options = Options.parse(
            given | dependencies.options(index), is_local=not settings.is_remote
        )
        job = builder.script(text, command, options)
        threads = options.threads and min(options.threads, layout.cpus_per_task or layout.cpus)
        own = {
            "launcher": Launcher(module=_LAUNCHER, settings=launcher_settings),
            "signal_to": job_options.signal_recipient(flags) if options.signal else None,
            "threads": None if layout.is_exclusive else threads,
        }
        return job._replace(spec=job.spec.model_copy(update=own))

    shared = request(None)
    tasks = (_task(request(n) if dependencies.differ_by_task else shared, n) for n in indices)
    return [*tasks] or [shared]


def _array(text: str) -> tuple[list[int], str | None]:
    try:
        indices, cap = sweeps.parse_array(text.removeprefix("[").removesuffix("]"))
    except InputError:
        raise invalid("array", text, "Write it like 0-15, 1-9:2,20 or 0-15%4.") from None
    if len(indices) > MOST_ARRAY_TASKS:
        raise invalid("array", text, f"Give at most {MOST_ARRAY_TASKS:,} indices.")
    return sorted(indices), None if cap == "0" else cap


def _array_variables(indices: list[int]) -> Mapping[str, Any]:
    steps = {after - before for before, after in itertools.pairwise(indices)}
    found = {
        "COUNT": len(indices),
        "MIN": indices[0],
        "MAX": indices[-1],
        "STEP": steps.pop() if len(steps) == 1 else 1,
    }
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in found.items()}


def _task(job: JobRequest, index: int) -> JobRequest:
    env = job.spec.env | {"VRAMQ_ARRAY_INDEX": str(index)}
    return job._replace(spec=job.spec.model_copy(update={"env": env}), params={"index": str(index)})
