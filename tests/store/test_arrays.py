"""A listing reads the records that it shows, however large an array is."""

from unittest import mock

import pytest

from tests.support import builders
from vramq.service.models import JobFilter
from vramq.submission import sending
from vramq.submission.job_requests import RequestBuilder


@pytest.fixture
def service(rig):
    service = builders.service(rig.store)
    given = {"array": "0-598:2", "group": "g", "vram": "24G", "max_running": 1}
    sending.submit(service, RequestBuilder().build(["true"], given))
    return service


def read(rig, service, wanted):
    with mock.patch.object(rig.store.jobs, "find", wraps=rig.store.jobs.find) as find:
        listing = service.list_jobs(wanted)
    return listing, sum(len(call.args[0]) for call in find.call_args_list)


@pytest.mark.parametrize(("indices", "ids"), [([14], [8]), ([0, 598], [1, 300]), ([3, 4], [3])])
def test_tasks_are_found_by_index(rig, service, indices, ids):
    listing, records = read(rig, service, JobFilter(group="g", indices=indices))
    assert ([job.id for job in listing.jobs], records) == (ids, len(ids))


def test_waiting_tasks_are_folded_and_other_peoples_jobs_are_not_read(rig, service):
    rig.place()
    listing, records = read(rig, service, JobFilter(fold_waiting=True))
    assert ([job.id for job in listing.jobs], records) == ([1, 300], 2)
    assert sorted(listing.folded[300].values()) == [*range(2, 600, 2)]
    assert read(rig, service, JobFilter(owner="another"))[1] == 0
