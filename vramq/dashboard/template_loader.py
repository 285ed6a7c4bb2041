"""Loads our templates beside Flower's, and makes a few changes to Flower's."""

from pathlib import Path

from tornado.template import Loader, Template

_OURS = Path(__file__).with_name("templates")
_PREFIX = "vramq/"
# Our template of that name is inserted into Flower's after this text.
_INSERTIONS = {
    "base.html": {
        "head.html": """<link href="{{ static_url('css/flower.css') }}" rel="stylesheet">""",
        "notices.html": '<main class="app-content" id="main-content">',
        "scripts.html": """<script src="{{ static_url('js/flower.js') }}"></script>""",
    },
    "task.html": {"task.html": '<div class="detail-actions">'},
}
_FLOWERS_TABS = '<ul class="app-nav navbar-nav">'
_FLOWERS_TIME = "humanize(getattr(task, name, None), type='time')"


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
        if name == "task.html":
            text = text.replace(_FLOWERS_TIME, "local_time(1000 * getattr(task, name))")
        return Template(text, name=name, loader=self)


def _ours(name: str) -> str:
    return (_OURS / name).read_text("utf-8")
