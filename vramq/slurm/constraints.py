"""Translates --constraint. A feature is a GPU model, a host's capability K=V, `gpu` or `cpu`."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vramq.broker.errors import InputError
from vramq.broker.model import fit
from vramq.broker.model.hosts import Inventory
from vramq.broker.model.specs import Request
from vramq.broker.text import quoted
from vramq.slurm.flags import unsupported

_FEATURE = r"[^|&,()\[\]*]+"
_ANY_OF = rf"{_FEATURE}(\|{_FEATURE})*"
_TERM = rf"({_FEATURE}|\({_ANY_OF}\)|\[{_ANY_OF}\])"
_SUPPORTED = re.compile(rf"{_ANY_OF}|{_TERM}([&,]{_TERM})*")
_MOST_TERMS = 6


class Constraint(NamedTuple):
    gpu_type: str | None
    require: list[str]
    excluded: set[str]


def translate(
    text: str, model: str | None, has_gpus: bool, hosts: Callable[[], Sequence[Inventory]]
) -> Constraint:
    """`model` is that of --gres. What no option can say rules out the hosts that lack it now."""
    terms = [term.strip("()[]").split("|") for term in re.split(r"[&,]", text) if term]
    if text and (not _SUPPORTED.fullmatch(text) or len(terms) > _MOST_TERMS):
        raise unsupported(f"--constraint={text}", "Write it like a100|h100 or (a100|h100)&K=V.")
    models, require, excluded = [[model]] if model else [], list[str](), set[str]()
    for choices in terms:
        if len(choices) == 1 and "=" in choices[0]:
            require += choices
        elif has_gpus and all(map(_is_model, choices)):
            models.append(choices)
        elif not (has_gpus and choices == ["gpu"]):
            excluded |= _lacking(choices, hosts())
    gpu_type = "|".join(map(" ".join, itertools.product(*models)))
    return Constraint(gpu_type or None, require, excluded)


def _is_model(feature: str) -> bool:
    return "=" not in feature and feature not in ("gpu", "cpu")


def _lacking(choices: Sequence[str], hosts: Sequence[Inventory]) -> set[str]:
    lacking = {host.name for host in hosts if not any(_has(host, each) for each in choices)}
    if not hosts or len(lacking) < len(hosts):
        return lacking
    # Where every host has cards, each of them is also the place for a job without.
    if "cpu" in choices:
        return set()
    raise InputError(
        f"No host has the feature {quoted('|'.join(choices))}. "
        "Name a GPU model, a capability K=V, gpu or cpu."
    )


def _has(host: Inventory, feature: str) -> bool:
    if _is_model(feature):
        return any(fit.is_type(Request(gpu_type=feature), card) for card in host.cards)
    key, has_value, value = feature.partition("=")
    return host.capabilities.get(key) == value if has_value else bool(host.cards) == (key == "gpu")
