"""A throwaway stack, with the default heartbeat."""

import contextlib
import tempfile
from pathlib import Path

from tests.support.site import Site


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(cards="2x24G", **variables):
    with scratch_folder() as folder:
        site = Site(folder, VRAMQ_HEARTBEAT_S=2, **variables)
        with contextlib.closing(site):
            yield site.up(cards=cards)
