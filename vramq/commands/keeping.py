"""The keeper that `up` leaves behind. It stays for good, so it loads as little as it can."""

import logging

import click

from broker.home import Home
from broker.settings import home_only_settings
from vramq.stack import keeper
from vramq.stack.layout import Layout


@click.command(hidden=True)
def keep() -> None:
    home = Home(home_only_settings().home)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if layout := Layout.saved(home):
        keeper.keep(home, layout)
