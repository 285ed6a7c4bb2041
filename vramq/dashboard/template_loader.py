"""Loads our templates beside Flower's, and links Flower's pages to ours."""

from pathlib import Path

from tornado.template import Loader, Template

_OURS = Path(__file__).with_name("templates")
_PREFIX = "vramq/"
# Our template of the same name is inserted into each of Flower's templates after this text.
_ANCHORS = {
    "navbar.html": '<ul class="app-nav navbar-nav">',
    "task.html": '<div class="detail-actions">',
}


class JointLoader(Loader):
    def resolve_path(self, name: str, parent_path: str | None = None) -> str:
        return name

    def _create_template(self, name: str) -> Template:
        ours = _OURS / name.removeprefix(_PREFIX)
        text = (ours if name.startswith(_PREFIX) else Path(self.root, name)).read_text("utf-8")
        if anchor := _ANCHORS.get(name):
            text = text.replace(anchor, anchor + ours.read_text("utf-8"), 1)
        return Template(text, name=name, loader=self)
