"""Translates --dependency into vramq's options."""

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.states import LIVE_STATES
from vramq.service import Service
from vramq.service.models import JobFilter
from vramq.slurm import jobs
from vramq.slurm.flags import Flags, invalid, unsupported

_OPTIONS = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}
_KINDS = "Use afterok, afterany, afternotok, aftercorr or singleton."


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
