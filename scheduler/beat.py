"""The scheduler as a `celery beat` process."""

from typing import Any

from celery.beat import Scheduler

from broker.celery_app import create_app
from broker.settings import Settings
from broker.store import Store
from scheduler.loop import Loop


class PlacingScheduler(Scheduler):
    """Has no schedule: each tick is a pass, which itself sleeps until there is work."""

    def setup_schedule(self) -> None:
        # Beat builds a second instance for its banner, and does not set that one up.
        self._loop: Loop = self.app.conf["vramq_loop"]

    def tick(self, *args: Any, **kwargs: Any) -> float:
        self._loop.step()
        return 0

    def close(self) -> None:
        self._loop.close()


def run(settings: Settings, store: Store) -> None:
    app = create_app(store.connection.url)
    app.conf["vramq_loop"] = Loop(store, settings)
    app.Beat(quiet=True, socket_timeout=0, redirect_stdouts=False).run()
