"""The hidden `keep` command runs the watchdog. It is long-lived, so it imports little."""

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
