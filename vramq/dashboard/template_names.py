"""The functions that our templates may use."""

from typing import Any
from urllib.parse import urlencode

from vramq.broker.jobs import JobRecord, local_moment
from vramq.broker.states import STATES, tally
from vramq.broker.text import count, printable
from vramq.broker.units import format_duration, format_percent
from vramq.views import cluster_views, job_views, overview


def link(path: str, **arguments: object) -> str:
    """Returns the address of a page, without the arguments that are empty."""
    given = {name: value for name, value in arguments.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def short_time(ms: float) -> str:
    return f"{local_moment(ms):%b %d %H:%M}"


def note(job: JobRecord) -> str:
    progress = job.progress_message if job.state == "running" else None
    return printable(job.info().reason or progress or "", 400)


def cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value), 200)


NAMES: dict[str, Any] = {
    "STATES": STATES,
    "cell": cell,
    "cluster_views": cluster_views,
    "count": count,
    # Flower has a format_duration of its own.
    "duration": format_duration,
    "format_percent": format_percent,
    "in_gib": overview.in_gib,
    "job_views": job_views,
    "link": link,
    "note": note,
    "printable": printable,
    "short_time": short_time,
    "slices": overview.slices,
    "tally": tally,
}
