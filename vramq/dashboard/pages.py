"""The pages: the cards, the list of jobs, one job, a sweep, and the timeline."""

import io
import math
import re
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

from tornado import web

from vramq.broker import tables
from vramq.broker.errors import InputError, UnknownJobError, suggestion
from vramq.broker.model.jobs import VIEWERS_ZONE
from vramq.broker.model.reports import Trial
from vramq.broker.model.states import FINAL_STATES
from vramq.client import results
from vramq.dashboard import plot, timeline
from vramq.dashboard.handlers import Page
from vramq.dashboard.log_routes import logs_of
from vramq.dashboard.rendering import hues, link
from vramq.service import selection
from vramq.service.cluster import QUEUE_PAGE_SIZE
from vramq.service.models import JobFilter, SearchPage
from vramq.views import details, overview
from vramq.views.why import describe_wait

_MOST_RUNNING = 100
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
_FILTERS = ("q", "owner", "group", "state", "since", "until")
_LOCAL_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?)?")
_PAGE_SIZE = 200
_TIMELINE_ROWS = 50
_CHOICES = ("owner", "group", "sort", "desc", "x", "y", "curve", "scale")
_MOST_CURVES = 30


class Gpus(Page):
    async def get(self) -> None:
        skip = ((self.number("page") or 1) - 1) * QUEUE_PAGE_SIZE
        found = await self.ask(
            lambda: self.cached(("gpus", skip), lambda: self.service.overview(skip))
        )
        view = overview.describe(found)
        running = sorted(view.active.values(), key=lambda job: not self.is_own(job.owner))
        self.render(
            "vramq/gpus.html",
            view=view,
            now=view.now,
            hues=hues({each.owner for host in view.hosts for each in host.running}),
            page=view.skip // QUEUE_PAGE_SIZE + 1,
            has_next=view.skip + QUEUE_PAGE_SIZE < view.counts["queued"],
            running=running[:_MOST_RUNNING],
            own=overview.jobs_of(view, self.viewer.name) if self.viewer else [],
        )

    def is_own(self, owner: str) -> bool:
        return self.viewer is not None and owner == self.viewer.name


class _CurvePage(Page):
    def curves(self, ids: list[int]) -> plot.CurvePlot | None:
        found = self.cached(("curves", *ids), lambda: self.service.curves(ids))
        return plot.draw_curves(found, self.text("curve"), self.text("scale") == "log")


class JobPage(_CurvePage):
    async def get(self, job_id: str) -> None:
        self.render("vramq/job.html", **await self.ask(lambda: self._read(int(job_id))))

    def _read(self, job_id: int) -> dict[str, Any]:
        found = self.service.details(job_id)
        job = found.job
        why = []
        if job.state == "queued":
            report = self.cached((job_id, job.is_ready), lambda: self.service.explain(job_id))
            why = describe_wait(report)["reasons"]
        may_see = self.service.principal.may_see(job.owned_by, "logs")
        return {
            "curves": self.curves([job_id]) if may_see else None,
            "job": job,
            "now": found.now,
            "why": why,
            "fields": details.describe(found).fields,
            "chart": plot.draw_vram(job, found.vram_history, found.now),
            "logs": logs_of(job),
            "chosen": self.text("log"),
        }


class TimelinePage(Page):
    async def get(self) -> None:
        period = self.text("period") or "day"
        if period not in _PERIODS:
            raise web.HTTPError(400, "%s", f"period is unknown. {suggestion(period, _PERIODS)}")

        def draw() -> timeline.Drawing:
            return timeline.draw(self.service.timeline(_PERIODS[period]))

        drawing = await self.ask(lambda: self.cached(("timeline", period), draw))
        job, start, end = map(self.number, ("job", "start", "end"))
        wanted = timeline.HoldingFilter(job, self.text("card"), self.text("owner"), start, end)
        held = await self.ask(lambda: timeline.listed(drawing.found, wanted))
        pages = math.ceil(len(held) / _TIMELINE_ROWS) or 1
        page = min(self.number("page") or 1, pages)
        self.render(
            "vramq/timeline.html",
            drawing=drawing,
            period=period,
            periods=_PERIODS,
            starts=drawing.found.starts[:_TIMELINE_ROWS],
            wanted=wanted,
            held=held[(page - 1) * _TIMELINE_ROWS : page * _TIMELINE_ROWS],
            held_count=len(held),
            page=page,
            has_next=page < pages,
        )


class JobList(Page):
    async def get(self) -> None:
        given = {name: self.text(name).strip() for name in _FILTERS}
        before = self.number("before")
        until = _to_end_of_day(given["until"])
        dated = given | {"since": _with_offset(given["since"]), "until": _with_offset(until)}
        has_empty = any(not value for [*_, value] in self.request.query_arguments.values())
        if dated != given or has_empty:
            self.redirect(link("/jobs", **dated, before=before))
            return
        found, problem = await self.ask(lambda: self._search(given, before))
        own = []
        if self.viewer and not self.request.query:
            cluster = await self.ask(lambda: self.cached(("gpus", 0), self.service.overview))
            own = overview.jobs_of(overview.describe(cluster), self.viewer.name)
        self.render(
            "vramq/jobs.html",
            given=given,
            found=found,
            now=found.now,
            problem=problem,
            own=own,
            is_first=before is None,
        )

    def _search(self, given: dict[str, str], before: int | None) -> tuple[SearchPage, str | None]:
        """Returns the page, or an empty one with what is wrong with the filters."""
        try:
            if job_id := re.fullmatch(r"#?([0-9]+)", given["q"]):
                return self._by_id(job_id[1])
            wanted = JobFilter(
                states=tuple(selection.parse_states(given["state"])),
                owner=given["owner"] or None,
                group=given["group"] or None,
                name=given["q"] or None,
                since=selection.parse_past_time("since", given["since"] or None),
                until=selection.parse_past_time("until", given["until"] or None),
            )
            return self.cached((wanted, before), lambda: self.service.search(wanted, before)), None
        except InputError as error:
            return SearchPage(0, [], None, 0), str(error)

    def _by_id(self, digits: str) -> tuple[SearchPage, None]:
        """Finds a job whatever the other filters say."""
        try:
            job = self.service.get(int(digits[:99]))
        except UnknownJobError as error:
            raise InputError(f"{error} To look for digits in names, write *{digits}*.") from None
        return SearchPage(self.service.now(), [job], None, 1), None


def _to_end_of_day(text: str) -> str:
    """Makes a date with no time include that day."""
    match = _LOCAL_DATE.fullmatch(text)
    return f"{text}T23:59:59" if match and not match[1] else text


def _with_offset(text: str) -> str:
    """Adds the viewer's offset from UTC to a date that has none."""
    zone = VIEWERS_ZONE.get()
    if not (zone and _LOCAL_DATE.fullmatch(text)):
        return text
    try:
        return datetime.fromisoformat(text).replace(tzinfo=zone).isoformat()
    except ValueError:
        return text


class _GroupPage(_CurvePage):
    def trials(self) -> list[Trial]:
        group, owner = self.required("group"), self.required("owner")
        return self.cached(("trials", group, owner), lambda: self.service.results(group, owner))

    def rows(self, trials: list[Trial]) -> list[dict[str, Any]]:
        params, figures = results.columns(trials)
        sort, desc = self.text("sort"), bool(self.text("desc"))
        # A figure is gone while the job that reported it runs again.
        if sort in (*results.own_columns(trials), *params, *figures):
            return results.rows(trials, sort, desc)
        return results.complete_first(results.rows(trials, "id", desc))


class SweepPage(_GroupPage):
    async def get(self) -> None:
        chosen = {name: self.text(name) for name in _CHOICES}
        if not chosen["owner"]:
            known = link("/sweep", **chosen | {"owner": self.viewer.name}) if self.viewer else None
            self.redirect(known or link("/jobs", group=chosen["group"]))
            return
        page = self.number("page") or 1
        names = await self.ask(lambda: self._read(chosen, page))
        self.render("vramq/sweep.html", chosen=chosen, **names)

    def _read(self, chosen: dict[str, str], page: int) -> dict[str, Any]:
        trials = self.trials()
        rows, (params, figures) = self.rows(trials), results.columns(trials)
        counts = Counter(trial.state for trial in trials)
        by_id = {trial.id: trial for trial in trials}
        pages = math.ceil(len(rows) / _PAGE_SIZE)
        page = min(page, pages)
        # The running trials are the ones to decide about, beside the table's first.
        reporting = [row for row in rows if by_id[row["id"]].figures]
        drawn = sorted(reporting, key=lambda row: row["state"] != "running")[:_MOST_CURVES]
        note = f"Of {len(reporting):,} jobs, the running ones and the table's first are drawn."
        return {
            "curves": self.curves([row["id"] for row in drawn]),
            "curves_note": note if len(drawn) < len(reporting) else "",
            "may_change": self.service.principal.may_name(chosen["owner"]),
            "has_failed": any(trial.counts_as_failed for trial in trials),
            "counts": counts,
            "pruned": sum(trial.pruned for trial in trials),
            "ended": sum(counts[state] for state in FINAL_STATES),
            "total": len(trials),
            "columns": [*params, *figures],
            "rows": rows[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE],
            "by_id": by_id,
            "page": page,
            "pages": pages,
            "plot": plot.draw(rows, by_id, [*params], [*figures], chosen["x"], chosen["y"]),
        }


class SweepCsv(_GroupPage):
    async def get(self) -> None:
        text = await self.ask(self._write)
        self.set_header("Content-Type", "text/csv; charset=UTF-8")
        self.write(text.encode(errors="surrogateescape"))

    def _write(self) -> str:
        rows, file = self.rows(self.trials()), io.StringIO()
        tables.write_to(file, [*rows[0]] if rows else [], ([*row.values()] for row in rows))
        return file.getvalue()
