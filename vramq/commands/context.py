"""The settings and the store of the command being run."""

from typing import Any

from broker.settings import Settings, load_settings
from broker.store import Store
from vramq.client.connecting import open_store
from vramq.commands.options import given_url


def current_settings(**flags: Any) -> Settings:
    return load_settings(url=given_url(), **flags)


def current_store() -> Store:
    return open_store(current_settings())
