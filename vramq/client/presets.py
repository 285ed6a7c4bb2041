"""Puts one of the admin's presets beneath the options that a user gave."""

from collections.abc import Mapping
from typing import Any

from vramq.broker.errors import InputError, suggestion
from vramq.broker.policy import Policy
from vramq.broker.text import quoted

_OF_CARDS = ("vram", "gpu_type")


def applied(policy: Policy, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    presets = policy.preset_options()
    if not presets:
        raise InputError("This queue has no presets. Remove --preset.")
    if name not in presets:
        raise InputError(f"This queue has no preset {quoted(name)}. {suggestion(name, presets)}")
    has_cards = str(given.get("gpus")) != "0"
    return dict(given) | {
        option: value
        for option, value in presets[name].items()
        if given.get(option) in (None, ()) and (has_cards or option not in _OF_CARDS)
    }
