"""The page of a sweep, or of any other group of jobs, and its table as CSV."""

import io
import math
from collections import Counter
from typing import Any

from vramq.broker import tables
from vramq.broker.reports import Trial
from vramq.broker.states import FINAL_STATES
from vramq.client import results
from vramq.dashboard import plot
from vramq.dashboard.handlers import Page
from vramq.dashboard.template_names import link

_PAGE_SIZE = 200
_CHOICES = ("owner", "group", "sort", "desc", "x", "y")


class _GroupPage(Page):
    def trials(self) -> list[Trial]:
        group, owner = self.required("group"), self.required("owner")
        return self.cached(("trials", group, owner), lambda: self.service.results(group, owner))

    def rows(self, trials: list[Trial]) -> list[dict[str, Any]]:
        params, figures = results.columns(trials)
        # A figure is gone while the job that reported it runs again.
        sort = self.text("sort") if self.text("sort") in ("state", *params, *figures) else "id"
        return results.rows(trials, sort, bool(self.text("desc")))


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
        return {
            "counts": counts,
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
