"""Serves the manual from the installed package, so that reading it needs no internet."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from tornado import web

from vramq.dashboard.handlers import Context, Page

# This folder holds links to the top-level files, laid out so that their relative links work.
_FILES = Path(__file__).with_name("manual_files")
_SUFFIXES = {".md", ".png", ".py", ".sh", ".sbatch", ".csv", ".yml"}
_MARKDOWN = MarkdownIt("commonmark").enable("table")


def routes(context: Context) -> list[Any]:
    return [
        ("/manual", web.RedirectHandler, {"url": "/manual/"}),
        ("/manual/(.*)", Manual, {"context": context}),
    ]


class Manual(Page):
    async def get(self, name: str) -> None:
        file = _files().get(name or "README.md")
        if file is None:
            raise web.HTTPError(404, "%s", "The manual has no such page. It starts at /manual/.")
        if file.suffix == ".md":
            title, body = await self.ask(lambda: to_html(file.read_text("utf-8")))
            # Flower's script takes a link that holds only an anchor for a tab, and fails on it.
            body = body.replace('href="#', f'href="/manual/{name}#')
            self.render("vramq/manual.html", title=title, body=body, is_start=not name)
        else:
            kind = "image/png" if file.suffix == ".png" else "text/plain; charset=UTF-8"
            self.set_header("Content-Type", kind)
            self.write(file.read_bytes())


def _files() -> dict[str, Path]:
    """Lists what may be served, so that no path is ever built from a request."""
    # A recursive pattern would not follow the links.
    found = [file for pattern in ("*", "*/*", "*/*/*") for file in _FILES.glob(pattern)]
    return {
        file.relative_to(_FILES).as_posix(): file
        for file in found
        if file.suffix in _SUFFIXES or file.name == "LICENSE"
    }


def to_html(text: str) -> tuple[str, str]:
    """Returns a page's title and its body, in which each heading has the id that GitHub gives."""
    tokens = _MARKDOWN.parse(text)
    headings: dict[str, str] = {}
    for token, inline in pairwise(tokens):
        if token.type == "heading_open":
            words = "".join(part.content for part in inline.children or [])
            anchor = slug = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            repeats = 0
            while anchor in headings:
                repeats += 1
                anchor = f"{slug}-{repeats}"
            headings[anchor] = words
            token.attrSet("id", anchor)
    body: str = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return next(iter(headings.values()), "Manual"), body
