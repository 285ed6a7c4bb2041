"""The settings and the service of the command that is being run."""

from typing import TYPE_CHECKING, Any

from vramq.broker.config.settings import Settings, load_settings
from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.commands.flags import given_url

# The service is slow to import, and the scheduler can do without it.
if TYPE_CHECKING:
    from vramq.broker.model.jobs import JobRecord
    from vramq.service import Service


def current_settings(**flags: Any) -> Settings:
    return load_settings(url=given_url(), **flags)


def current_service() -> "Service":
    from vramq.service import Service

    return Service.connect(current_settings())


def one_job(service: "Service", word: str, owner: str | None = None) -> "JobRecord":
    from vramq.service.models import Selection

    jobs = service.select(Selection([word], owner=owner))
    if len(jobs) > 1:
        raise InputError(f"{quoted(word)} names {len(jobs)} jobs. Give one id.")
    return jobs[0]
