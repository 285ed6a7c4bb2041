"""The keeper that `up` leaves behind. It stays for good, so it loads as little as it can."""

import logging

import click

from vramq.broker.home import Home
from vramq.broker.settings import home_only_settings
from vramq.stack import watchdog
from vramq.stack.options import StackOptions


@click.command(hidden=True)
def keep() -> None:
    home = Home(home_only_settings().home)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if options := StackOptions.saved(home):
        watchdog.keep(home, options)
