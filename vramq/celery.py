"""The app for Celery's own commands, as in `celery -A vramq.celery inspect active`."""

import os
import sys

from vramq.broker.config.settings import load_settings
from vramq.broker.errors import Error, InputError
from vramq.broker.store import open_store
from vramq.broker.transport.celery_app import create_app


def _redis_url() -> str:
    """Returns the Redis of the queue that `vramq` would use."""
    settings = load_settings()
    shared = None if settings.url else settings.shared_home()
    if shared and (os.geteuid() == 0 or shared.belongs_to_caller) and shared.daemon_pid("redis"):
        return shared.redis_url
    if settings.api_url():
        raise InputError(
            "Celery's commands need the queue's Redis, and not its API. Set VRAMQ_URL to that, or "
            "in shared mode run them as root on the host that has Redis."
        )
    connection = open_store(settings).connection
    # Celery would try for ever to reach a Redis that is not there.
    connection.open()
    return connection.url


try:
    app = create_app(_redis_url())
except Error as error:
    sys.exit(f"Error: {error}")
