"""The `service` command, which prints, installs or uninstalls a systemd unit."""

import os
import sys
from dataclasses import replace

import click

from vramq.broker.config.settings import SETTINGS, Settings, home_only_settings, settings_files
from vramq.broker.errors import Error, InputError, suggestion
from vramq.broker.host import accounts
from vramq.broker.host.home import LAST_SHARED_HOME_LINK, Home
from vramq.broker.text import quoted
from vramq.commands import roles, stack
from vramq.commands.context import current_settings
from vramq.commands.flags import acting_options, shared_options, without_url, yes_option
from vramq.commands.output import answer, confirm, note, say
from vramq.stack import shared, shared_home, systemd
from vramq.stack.lifecycle import Stack
from vramq.stack.saved_options import StackOptions, daemon_variables, inherited_variables
from vramq.stack.systemd import Unit

_ROLES = {
    "up": stack.up,
    "worker": roles.worker,
    "scheduler": roles.scheduler,
    "flower": roles.flower,
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--install", is_flag=True, help="Write and enable the unit, instead of printing it.")
@click.option("--uninstall", is_flag=True, help="Stop and remove the role's unit, or all of them.")
@yes_option
@click.option("--system/--user", default=None, help="[default: --system for root, else --user]")
@shared_options
@acting_options
@click.argument("words", metavar="[up|worker|scheduler|flower] [ITS OPTIONS]", nargs=-1)
def service(
    words: tuple[str, ...],
    install: bool,
    uninstall: bool,
    yes: bool,
    system: bool | None,
    is_shared: bool,
    join: bool,
    account: str | None,
) -> None:
    """Print, install or uninstall a systemd unit that starts a role at boot. Jobs outlive it.

    Without a role, the unit runs `up` with the options that it last had. The URL, your other
    VRAMQ_ settings, and variables such as https_proxy are saved for the unit, in a file that only
    you can read.

    With --shared, the units serve all of the users, and are started too.

    \b
    Example:
      vramq service --install worker --devices 0,2
    """
    if words and words[0] not in _ROLES and not words[0].startswith("-"):
        raise InputError(f"{quoted(words[0])} is not a role. {suggestion(words[0], _ROLES)}")
    role, *options = words if words and words[0] in _ROLES else ("up", *words)
    system = os.geteuid() == 0 if system is None else system
    if uninstall:
        if install or options:
            raise InputError("--uninstall takes only a role, --system or --user, and --yes.")
        _uninstall(role if words else None, system=system or is_shared, yes=yes)
        return
    context = click.get_current_context()
    # The role's options are parsed here, so that a mistake shows now and not at the next boot.
    given = _ROLES[role].make_context(role, list(options), parent=context.parent).params
    settings = current_settings(**{k: v for k, v in given.items() if k in SETTINGS})
    if is_shared:
        if role != "up" and not (role == "worker" and settings.url):
            raise InputError("--shared takes no role. To add this host to a queue, give --join.")
        home, join = shared.home_for(settings), join or role == "worker"
        if install or join:
            settings, flags = stack.with_queue(
                settings, home, join=join, reset=given.get("reset", False)
            )
            options += flags
        _shared(home, settings, without_url(options), account, install=install)
        return
    home = Home(settings.home)
    if account or join or home.is_shared:
        raise InputError("--account, --join and a shared queue's folder need --shared. Add it.")
    saved = None if words else StackOptions.saved(home)
    if saved:
        options = saved.as_flags()

    unit = Unit(home, role, without_url(options), system)
    variables = (saved.inherited | saved.variables if saved else {}) | inherited_variables()
    variables |= daemon_variables()
    url = settings.url or (saved.url if saved else None)
    if url:
        variables["VRAMQ_URL"] = url
    if install or not unit.variables_file.exists():
        unit.save_variables(variables)
    else:
        note(f"The unit's settings, in {unit.variables_file}, were left as they are.")
    if not install:
        answer({"units": {unit.name: unit.text()}}, *unit.text().splitlines())
        return
    systemctl = "systemctl" if unit.system else "systemctl --user"
    note(f"Installed and enabled {unit.install()}. To start it now:")
    if role == "up" and home.daemon_pid("up"):
        note("  vramq down")
    note(f"  {systemctl} daemon-reload && {systemctl} start {unit.name}")
    if not unit.system:
        note("To have it start at boot and outlast your logout: loginctl enable-linger")
    answer({"installed": [unit.name], "started": False})


def _shared(
    home: Home, settings: Settings, options: list[str], account: str | None, *, install: bool
) -> None:
    if not install:
        texts = systemd.shared_unit_texts(home, account or shared_home.DEFAULT_ACCOUNT, options)
        whole = "\n".join(f"# {name}\n{text}" for name, text in texts.items())
        answer({"units": texts}, *whole.splitlines())
        return
    owner = shared.set_up(home, settings, account, note)
    shared.stop_unless_systemd_runs_it(home)
    variables = shared.environment(owner, home) | shared.variables(settings)
    systemd.install_shared_units(home, owner.pw_name, options, variables)
    shared.remember(home)
    installed = [unit.name for unit in systemd.installed(None, system=True)]
    if not systemd.start_shared_units():
        note("Installed and enabled the units, but systemd does not run here.")
        note("To start the queue now: vramq up --shared")
        answer({"installed": installed, "started": False})
        return
    with accounts.acting_as(owner.pw_uid, owner.pw_gid):
        running = Stack(replace(settings, home=home.path), note)
        described = stack.describe(running, StackOptions.saved(home) or StackOptions())
    answer({"installed": installed, "started": True} | described)


def _uninstall(role: str | None, *, system: bool, yes: bool) -> None:
    settings = home_only_settings()
    home = shared.home_to_manage(settings) or Home(settings.home)
    if not (units := systemd.installed(role, system=system)):
        other = "--user" if system else "--system"
        raise Error(f"No such unit of vramq is installed. For the other type, add {other}.")
    if not yes:
        confirm(
            f"This stops and removes {', '.join(map(str, units))}. "
            "Running jobs go on, and no data is removed."
        )
    systemd.uninstall(units, home, system=system)
    say(f"Removed {', '.join(unit.name for unit in units)}. These are left:")
    say(f"  {home.path}, with the queue, the logs and the passwords")
    for path in filter(os.path.lexists, [*settings_files(), LAST_SHARED_HOME_LINK]):
        say(f"  {path}")
    if home.is_shared:
        say(f"  the account {shared_home.owner_of(home).pw_name}, and each user's ~/.cache/vramq")
    say(f"  vramq itself, in {sys.prefix}")
    answer({"removed": [unit.name for unit in units]})
