"""Registers this host, takes over from its earlier name, and tells the store what it runs."""

import logging
import shutil
from pathlib import Path

from vramq.broker.config.settings import Settings
from vramq.broker.host.home import Home
from vramq.broker.model.hosts import Host, Inventory
from vramq.broker.store import Store, renaming
from vramq.broker.store.hosts import HostIdentity
from vramq.broker.store.server_checks import check_rights
from vramq.gpu_worker import spool
from vramq.gpu_worker.spool import Found, SpoolFile
from vramq.gpu_worker.workspace import Workspace, exists

log = logging.getLogger(__name__)


def register(
    store: Store, settings: Settings, host_id: HostIdentity, inventory: Inventory
) -> Workspace:
    """Call this before the workers start, so that they find every member that was adopted."""
    home, store_uuid = Home(settings.home), store.connection.open()
    check_rights(store.connection)
    store.mode.join(home)
    if earlier := _under_earlier_name(store, host_id, inventory):
        log.info("This host was named %s. Its drains, reservations and jobs follow.", earlier.name)
        _move_files(home, earlier.name, host_id.name)
        waiting = store.jobs.find(store.jobs.in_states(["queued"]))
        renaming.repin(store, waiting, {earlier.name: host_id.name})
        store.hosts.rename(earlier, inventory)
    limits = settings.max_log_size, settings.log_budget
    workspace = Workspace(home, host_id.name, store_uuid, *limits)
    for path in map(workspace.spool, workspace.spooled_tokens()):
        spool.check_format(path, spool.peek(path))
    workspace.remove_stale_scratch()
    store.hosts.register(host_id, inventory)
    # A job's latest attempt comes first, since the store takes the first that it hears of.
    for token in sorted(workspace.spooled_tokens(), key=lambda each: -int(each.split("-")[1])):
        _offer(store, workspace, token)
    return workspace


def _offer(store: Store, workspace: Workspace, token: str) -> None:
    path = workspace.scratch(token, "record")
    copy = Path(path).read_bytes() if exists(path) else b""
    with SpoolFile(workspace.spool(token)) as file:
        is_found = file.found in (Found.HELD, Found.EXITED)
        is_adopted = store.members.adopt(
            token, copy, is_found=is_found, time_s=file.marks.get("time_s"), signals=file.signals()
        )
        if not is_adopted and file.found is Found.HELD:
            log.warning("Stopping member %s, which the restored queue cannot take back.", token)
            file.ask_to_stop("superseded")


def _under_earlier_name(store: Store, host_id: HostIdentity, inventory: Inventory) -> Host | None:
    """Returns the stopped host that this one was, if its present name is new to the store."""
    if store.hosts.find(host_id.name):
        return None
    ours = store.hosts.of_identity(host_id.identity)
    for host in store.hosts.all():
        is_stopped = host.has_left or host.status == "offline"
        has_real_cards = any(not card.simulated for card in host.inventory.cards)
        is_this_machine = host.name in ours or has_real_cards
        has_same_cards = _cards_of(host.inventory) == _cards_of(inventory)
        if is_stopped and is_this_machine and has_same_cards and not host.running:
            return host
    return None


def _cards_of(inventory: Inventory) -> list[object]:
    return [(c.index, c.capacity_mb) if c.simulated else c.uuid for c in inventory.cards]


def _move_files(home: Home, old: str, new: str) -> None:
    for folder in (home.path / "hosts" / old).glob("*/"):
        target = home.path / "hosts" / new / folder.name
        if folder.is_dir() and not target.exists():
            shutil.move(folder, target)
    home.agent_lock(old).with_suffix(".json").unlink(missing_ok=True)
