"""In shared mode, an answer reaches an ordinary user only if its type is known to be fit to."""

import typing
from typing import NamedTuple

import pytest

from vramq.broker.model.hosts import Host
from vramq.broker.model.jobs import JobRecord
from vramq.service import privacy
from vramq.service.models import Principal
from vramq.service.operations import OPERATIONS

ADA = Principal("ada", uid=1000)


class Unlisted(NamedTuple):
    command: str


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"key": (x,)}])
def test_a_type_that_is_not_listed_is_refused(wrap):
    answer = wrap(Unlisted("train.py --key secret"))
    with pytest.raises(TypeError, match="who may see a Unlisted"):
        privacy.visible(ADA, answer)
    assert privacy.visible(ADA._replace(is_admin=True), answer) is answer


def unlisted_in(hint):
    if hint in privacy.SHOWN_BY_FIELD:
        parts = typing.get_type_hints(hint).values()
    elif typing.get_origin(hint) is typing.Literal:
        parts = []
    elif not (parts := typing.get_args(hint)) and hint is not ...:
        return set() if issubclass(hint, (JobRecord, Host, *privacy.SHOWN_WHOLE)) else {hint}
    return set().union(*map(unlisted_in, parts))


def test_every_answer_to_an_ordinary_user_is_of_listed_types():
    methods = [each.method for each in OPERATIONS.values() if each.access == "anyone"]
    assert set().union(*(unlisted_in(typing.get_type_hints(m)["return"]) for m in methods)) == set()
