"""Reads the manual as the web pages serve it."""

import posixpath
import subprocess

from bs4 import BeautifulSoup

from tests.manual.pages import PAGES
from tests.support.site import ROOT

MANUAL = {str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"}
MANUAL |= {"CHANGELOG.md", "LICENSE", "docs/gpus.png", "examples/resumable/with_pytorch.py"}


def read_served(flower_url):
    """Follows every link from the first page, checks its anchor, and returns the files by name."""
    files, ids, links = {}, {}, [("", "")]
    for name, anchor in links:
        if name not in files:
            curl = ["curl", "-sSf", "--noproxy", "*", f"{flower_url}/manual/{name}"]
            files[name] = subprocess.check_output(curl)
            if not name or name.endswith(".md"):
                page = BeautifulSoup(files[name], "html.parser")
                ids[name] = [tag["id"] for tag in page.select("[id]")]
                links += _links(name, page)
        assert not anchor or ids[name].count(anchor) == 1, f"{name}#{anchor}"
    return files


def _links(name, page):
    folder = posixpath.dirname(f"/manual/{name}")
    for tag in page.select("article a, article img"):
        path, _, anchor = (tag.get("href") or tag["src"]).partition("#")
        assert path, "Flower's script fails on a link that holds only an anchor."
        if "://" not in path:
            target = posixpath.normpath(posixpath.join(folder, path))
            yield posixpath.relpath(target, "/manual").removesuffix("."), anchor
