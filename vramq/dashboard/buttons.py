"""The routes behind the buttons of the pages: what a change would take with it, and the change."""

import base64

from tornado import web

from vramq.broker.model.states import LIVE_STATES
from vramq.broker.text import count, id_ranges
from vramq.dashboard.handlers import CHALLENGE, Api
from vramq.service.changes import describe_refusal
from vramq.service.models import Selection

_NOBODY = f"Basic {base64.b64encode(b'nobody:').decode()}"
_DONE = {"cancel": "Cancelled job {}", "prune": "Pruned job {}", "retry": "Queued job {} again"}


class _OnJobs(Api):
    def job(self, job_id: int) -> Selection:
        return Selection([str(job_id)], owner=self.service.get(job_id).owner)

    def group(self) -> Selection:
        return Selection(group=self.required("group"), owner=self.required("owner"))


class Dependents(_OnJobs):
    """Answers with what the question before a cancellation must add."""

    async def get(self) -> None:
        job_id = self.number("job")
        found = await self.ask(
            lambda: self.service.dependents(self.job(job_id) if job_id else self.group())
        )
        sentences = [
            f"That also {verb} {count(len(ids), 'dependent job')}: {id_ranges(ids)}."
            for verb, ids in (("cancels", found.cancelled), ("holds", found.held))
            if ids
        ]
        self.write({"message": " ".join(sentences)})


class ChangeJob(_OnJobs):
    """Also takes the place of Flower's revoke, which is a broadcast that a worker may miss."""

    async def post(self, job_id: str, verb: str = "cancel") -> None:
        self.write({"message": await self.ask(lambda: self._change(int(job_id), verb))})

    def _change(self, job_id: int, verb: str) -> str:
        changes = getattr(self.service, verb)(self.job(job_id))
        if refusal := changes.refused.get(job_id):
            return describe_refusal(verb, job_id, refusal).removesuffix(".")
        if self.service.states([job_id]) == ["stopping"]:
            return f"Job {job_id} is stopping"
        return _DONE[verb].format(job_id)


class ChangeGroup(_OnJobs):
    async def post(self, verb: str) -> None:
        self.write({"message": await self.ask(lambda: self._change(verb))})

    def _change(self, verb: str) -> str:
        changes = getattr(self.service, verb)(self.group())
        stopping = self.service.states(changes.changed).count("stopping")
        done = "Cancelled" if verb == "cancel" else "Queued again:"
        message = f"{done} {count(len(changes.changed) - stopping, 'job')}"
        if stopping:
            message += f". Still stopping: {count(stopping, 'job')}"
        if changes.refused:
            message += f". {count(len(changes.refused), 'other')} could not be changed"
        return message


class Ended(Api):
    """Tells static/live.js which of the jobs that have left a table have ended."""

    async def get(self, listed: str) -> None:
        ids = [*map(int, listed.split(","))]
        states = zip(ids, await self.ask(lambda: self.service.states(ids)), strict=True)
        self.write({"ended": [id for id, state in states if state not in LIVE_STATES]})


class LogOut(web.RequestHandler):
    """A browser forgets a login only for another that works, so this route accepts an empty one."""

    def check_xsrf_cookie(self) -> None:
        """Needs no check, since the route changes nothing on the server."""

    def post(self) -> None:
        if self.request.headers.get("Authorization") != _NOBODY:
            self.set_status(401)
            self.set_header("WWW-Authenticate", CHALLENGE)

    def get(self) -> None:
        self.render("vramq/logged_out.html", url_prefix="")
