"""A host that registers under a new name."""

from datetime import timedelta
from pathlib import Path

import pytest

from tests.support import builders
from vramq.broker.config.settings import Settings
from vramq.broker.store.hosts import HostIdentity
from vramq.gpu_worker.agent.registration import register
from vramq.service.models import Selection


def simulated(name, cards=(24, 24)):
    found = builders.inventory(name, cards)
    cards = [card.model_copy(update={"simulated": True}) for card in found.cards]
    return found.model_copy(update={"cards": cards, "boot_id": "boot"})


@pytest.fixture
def join(rig, tmp_path):
    def join(inventory, identity="identity-old"):
        host_id = HostIdentity(inventory.name, identity)
        return register(rig.store, Settings(home=tmp_path), host_id, inventory)

    return join


def stop(rig, name="old"):
    rig.store.hosts.leave(HostIdentity(name, "identity-old"), away=True)


def names(rig):
    return [host.name for host in rig.store.hosts.all()]


def test_its_drains_reservations_files_and_waiting_jobs_follow(rig, join):
    Path(join(simulated("old")).log("1-1-0-ab")).write_text("kept")
    service = builders.service(rig.store)
    service.drain("old:1", "fan")
    service.reserve("old:0", "ada", timedelta(hours=1))
    pinned, excluded = rig.submit(host="old"), rig.submit(exclude="a,old")
    ended = rig.submit(host="old")
    service.cancel(Selection([str(ended)], owner=rig.job(ended).owner))
    stop(rig)

    workspace = join(simulated("new"))
    new = rig.store.hosts.find("new")
    assert (names(rig), [*new.drained], new.reserved[0].cards) == (["a", "new"], ["new1"], ["new0"])
    assert Path(workspace.log("1-1-0-ab")).read_text() == "kept"
    assert rig.job(pinned).shape.request.host == "new"
    assert rig.job(excluded).shape.request.exclude == ("a", "new")
    service.retry(Selection([str(ended)], owner=rig.job(ended).owner))
    assert rig.job(ended).shape.request.host == "new"


def test_real_cards_tell_the_host_even_after_a_new_installation(rig, join):
    join(builders.inventory("old"))
    stop(rig)
    join(builders.inventory("old").model_copy(update={"name": "new"}), "another")
    assert names(rig) == ["a", "new"]


@pytest.mark.parametrize("differs", ["runs", "cards", "folder"])
def test_another_host_is_not_taken_for_it(rig, join, differs):
    join(simulated("old"))
    if differs != "runs":
        stop(rig)
    join(
        simulated("new", [80] if differs == "cards" else [24, 24]),
        "another" if differs == "folder" else "identity-old",
    )
    assert names(rig) == ["a", "new", "old"]
