"""Headless Chromium, from PATH or else Playwright's own."""

import contextlib
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)
PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=PROGRAM)
        with contextlib.closing(browser):
            yield browser


class Visitor:
    """Opens pages and says yes to their questions. Notes errors, and requests to other servers."""

    def __init__(self, browser, url):
        self._browser, self._url = browser, url
        self.pages, self.questions, self.troubles = [], [], []

    def __call__(self, path, **options):
        page = self._browser.new_page(**options)
        self.pages.append(page)
        page.set_default_timeout(60_000)
        page.on("request", self._check)
        page.on("dialog", self._answer)
        page.on("pageerror", lambda error: self.troubles.append(str(error)))
        page.on("console", lambda said: said.type == "error" and self._note(said))
        page.goto(self._url + path)
        return page

    def close(self):
        for page in self.pages:
            page.close()

    def _note(self, said):
        self.troubles.append(f"{said.text} at {said.location['url']}")

    def _check(self, request):
        if not request.url.startswith("data:") and urlsplit(request.url).hostname != "127.0.0.1":
            self.troubles.append(request.url)

    def _answer(self, dialog):
        (self.questions if dialog.type == "confirm" else self.troubles).append(dialog.message)
        dialog.accept()
