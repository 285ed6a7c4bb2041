"""The list of jobs. Its filters are in its address, so that a link shows everyone the same list."""

import re
from datetime import datetime

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.jobs import VIEWERS_ZONE
from vramq.dashboard.handlers import Page
from vramq.dashboard.template_names import link
from vramq.service import filters
from vramq.service.models import JobSearch, SearchPage
from vramq.views import overview

_FILTERS = ("q", "owner", "group", "state", "since", "until")
_LOCAL_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2})?)?")


class JobList(Page):
    async def get(self) -> None:
        given = {name: self.text(name).strip() for name in _FILTERS}
        before = self.number("before")
        dated = given | {name: _with_offset(given[name]) for name in ("since", "until")}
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
            wanted = JobSearch(
                states=tuple(filters.states(given["state"])),
                owner=given["owner"] or None,
                group=given["group"] or None,
                name=given["q"] or None,
                since=filters.past_time("since", given["since"] or None),
                until=filters.past_time("until", given["until"] or None),
                before=before,
            )
            return self.cached(wanted, lambda: self.service.search(wanted)), None
        except InputError as error:
            return SearchPage(0, [], None, 0), str(error)

    def _by_id(self, digits: str) -> tuple[SearchPage, None]:
        """Finds a job whatever the other filters say."""
        try:
            job = self.service.get(int(digits[:99]))
        except UnknownJobError as error:
            raise InputError(f"{error} To look for digits in names, write *{digits}*.") from None
        return SearchPage(self.service.now(), [job], None, 1), None


def _with_offset(text: str) -> str:
    """Adds the viewer's offset from UTC to a date that has none."""
    zone = VIEWERS_ZONE.get()
    if not (zone and _LOCAL_DATE.fullmatch(text)):
        return text
    try:
        return datetime.fromisoformat(text).replace(tzinfo=zone).isoformat()
    except ValueError:
        return text
