"""The Celery app. Redis holds each job's record, so a message only wakes a worker."""

import os
import ssl
from typing import Any
from urllib.parse import quote

from celery import Celery
from redis.connection import parse_url

from vramq.broker.store import keys

# Celery lets these override any configuration, and users may set them for their own apps.
_OVERRIDES = (
    "CELERY_BROKER_URL",
    "CELERY_BROKER_READ_URL",
    "CELERY_BROKER_WRITE_URL",
    "CELERY_RESULT_BACKEND",
    "CELERY_CONFIG_MODULE",
    "CELERY_LOADER",
)


def create_app(url: str) -> Celery:
    for name in _OVERRIDES:
        os.environ.pop(name, None)
    app = Celery("vramq", fixups=[])
    app.conf.update(
        **_broker_options(url),
        broker_transport_options={
            "global_keyprefix": keys.CELERY,
            # With emulated acks, a consumer that loses Redis can stay alive but receive nothing.
            "ack_emulation": False,
            # The planner handles priorities, and each step here is another list to watch.
            "priority_steps": [0],
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A Redis that is full, or has become a replica, answers with errors for a while.
        broker_channel_error_retry=True,
        # No task runs long. Without this, Celery logs a warning whenever Redis restarts.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        accept_content=["json"],
        task_ignore_result=True,
        worker_disable_rate_limits=True,
        worker_prefetch_multiplier=0,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        beat_scheduler="vramq.scheduler.beat:PlacingScheduler",
    )
    return app


def _broker_options(url: str) -> dict[str, Any]:
    """Returns the Celery options that stand for a redis-py URL."""
    parts: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
    login = ""
    if "password" in parts:
        login = f"{quote(parts.get('username', ''), safe='')}:{quote(parts['password'], safe='')}@"
    database = parts.get("db", 0)
    if "path" in parts:
        return {"broker_url": f"redis+socket://{login}{parts['path']}?virtual_host={database}"}
    host = parts.get("host", "localhost")
    if ":" in host:
        host = f"[{host}]"
    address = f"{login}{host}:{parts.get('port', 6379)}/{database}"
    if not url.startswith("rediss://"):
        return {"broker_url": f"redis://{address}"}
    # By default, kombu does not check the server's certificate.
    tls = {key: value for key, value in parts.items() if key.startswith("ssl_")}
    return {
        "broker_url": f"rediss://{address}",
        "broker_use_ssl": {"ssl_cert_reqs": ssl.CERT_REQUIRED} | tls,
    }
