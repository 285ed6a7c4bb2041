"""The pages of the cards, of one job, and of the timeline."""

import math
from datetime import timedelta
from typing import Any

from tornado import web

from vramq.broker.cluster_state import LONGEST_ORDER
from vramq.broker.errors import suggestion
from vramq.dashboard import chart, timeline
from vramq.dashboard.handlers import Page
from vramq.dashboard.log_routes import logs_of
from vramq.service.cluster import QUEUE_PAGE_SIZE
from vramq.views import details, overview
from vramq.views.why import describe_wait

_MOST_RUNNING = 100
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}


class Gpus(Page):
    async def get(self) -> None:
        page = self.number("page") or 1
        skip = (page - 1) * QUEUE_PAGE_SIZE
        found = await self.ask(
            lambda: self.cached(("gpus", skip), lambda: self.service.overview(skip))
        )
        view = overview.describe(found)
        pages = math.ceil(min(view.ready_count, LONGEST_ORDER) / QUEUE_PAGE_SIZE)
        page, has_next = min(page, pages), page < pages
        # The jobs that wait for something other than room come at the end of the last page.
        queue = view.queue[: len(found.ready)] if has_next else view.queue
        running = sorted(view.active.values(), key=lambda job: not self.is_own(job.owner))
        self.render(
            "vramq/gpus.html",
            view=view,
            now=view.now,
            queue=queue,
            page=page,
            has_next=has_next,
            running=running[:_MOST_RUNNING],
            own=overview.jobs_of(view, self.viewer.name) if self.viewer else [],
        )

    def is_own(self, owner: str) -> bool:
        return self.viewer is not None and owner == self.viewer.name


class JobPage(Page):
    async def get(self, job_id: str) -> None:
        self.render("vramq/job.html", **await self.ask(lambda: self._read(int(job_id))))

    def _read(self, job_id: int) -> dict[str, Any]:
        found = self.service.details(job_id)
        job = found.job
        why = []
        if job.state == "queued":
            report = self.cached((job_id, job.is_ready), lambda: self.service.explain(job_id))
            why = describe_wait(report)["reasons"]
        return {
            "job": job,
            "now": found.now,
            "why": why,
            "fields": details.describe(found).fields,
            "chart": chart.draw(job, found.vram_history, found.now),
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
        self.render("vramq/timeline.html", drawing=drawing, period=period, periods=_PERIODS)
