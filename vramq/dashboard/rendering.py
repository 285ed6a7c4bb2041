"""Loads our templates beside Flower's, and holds the functions that they may use."""

import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from tornado.template import Loader, Template

from vramq.broker.model.jobs import JobRecord, local_moment
from vramq.broker.model.states import STATES, tally
from vramq.broker.text import count, id_ranges, printable
from vramq.broker.units import format_duration, format_percent
from vramq.views import cluster_views, job_views, overview

_OURS = Path(__file__).with_name("templates")
_PREFIX = "vramq/"
# Our template of that name is inserted into Flower's after this text.
_INSERTIONS = {
    "base.html": {
        "address.html": '<meta charset="utf-8">',
        "head.html": """<link href="{{ static_url('css/flower.css') }}" rel="stylesheet">""",
        "notices.html": '<main class="app-content" id="main-content">',
        "scripts.html": """<script src="{{ static_url('js/flower.js') }}"></script>""",
    },
    "task.html": {"task.html": '<div class="detail-actions">'},
}
_FLOWERS_TABS = '<ul class="app-nav navbar-nav">'
# In Flower's template of that name, what a pattern matches is replaced.
_REPLACEMENTS = {
    "navbar.html": {
        r"<img [^>]*>\s*<span>Flower</span>": "<span>vramq</span>",
        r'(?s)<li class="nav-item">\s*<a class="app-icon-link nav-link" href="https:.*?</li>': "",
    },
    "task.html": {
        r"humanize\(getattr\(task, name, None\), type='time'\)": (
            "local_time(1000 * getattr(task, name))"
        ),
        # Flower's own buttons act without asking. Ours, which asks, is inserted above them.
        r'<button [^>]* id="task-(terminate|revoke)">\w+</button>': "",
    },
}
_FLOWERS_TITLE = re.compile(r"(?<=[} ])Flower(?=\{% end %\})")
_FEWEST_HUES = 6


def link(path: str, **arguments: object) -> str:
    """Returns the address of a page, without the arguments that are empty."""
    given = {name: value for name, value in arguments.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def short_time(ms: float) -> str:
    return f"{local_moment(ms):%b %d %H:%M}"


def exact_time(ms: float) -> str:
    return f"{local_moment(ms):%b %d %H:%M:%S}"


def ordinal(number: int) -> str:
    ending = {1: "st", 2: "nd", 3: "rd"}.get(0 if 11 <= number % 100 <= 13 else number % 10, "th")
    return f"{number:,}{ending}"


def hues(owners: Collection[str]) -> dict[str, int]:
    """Gives each owner the colour that their name picks, or the next one that is still free."""
    size = max(_FEWEST_HUES, len(owners))
    owners_by_slot: dict[int, str] = {}
    for owner in sorted(owners):
        slot = zlib.crc32(owner.encode(errors="replace")) % size
        while slot in owners_by_slot:
            slot = (slot + 1) % size
        owners_by_slot[slot] = owner
    return dict(sorted((owner, 20 + 360 * slot // size) for slot, owner in owners_by_slot.items()))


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
    "exact_time": exact_time,
    "format_percent": format_percent,
    "id_ranges": id_ranges,
    "in_gib": overview.in_gib,
    "job_views": job_views,
    "link": link,
    "note": note,
    "ordinal": ordinal,
    "printable": printable,
    "short_time": short_time,
    "slices": overview.slices,
    "tally": tally,
}


class JointLoader(Loader):
    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        return name

    def _create_template(self, name: str) -> Template:
        if name.startswith(_PREFIX):
            return Template(_ours(name.removeprefix(_PREFIX)), name=name, loader=self)
        text = Path(self.root, name).read_text("utf-8")
        for ours, anchor in _INSERTIONS.get(name, {}).items():
            text = text.replace(anchor, anchor + _ours(ours), 1)
        if name == "navbar.html":
            before, _, rest = text.partition(_FLOWERS_TABS)
            text = before + _ours("navbar.html") + rest.partition("</ul>")[2]
        for pattern, ours in _REPLACEMENTS.get(name, {}).items():
            text = re.sub(pattern, ours, text)
        return Template(_FLOWERS_TITLE.sub("vramq", text), name=name, loader=self)


def _ours(name: str) -> str:
    return (_OURS / name).read_text("utf-8")
