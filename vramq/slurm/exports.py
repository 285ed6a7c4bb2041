"""Reads --export, which says what a job or a step gets of its submitter's environment."""

import re
from collections.abc import Mapping

from vramq.slurm.flags import invalid

# A login would give a job the first of these. The rest let it find its queue, cards and peers.
_ALWAYS = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PATH|LANG|VRAMQ_.*|XDG_(CONFIG|STATE|DATA)_HOME|CUDA_DEVICE_ORDER"
    r"|MASTER_(ADDR|PORT)"
)


def split(text: str, env: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the variables that are passed on, and those that the flag sets itself."""
    names, added = set(), {}
    for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text):
        name, has_value, value = item.partition("=")
        if not name:
            raise invalid("export", text, "Write it like ALL,NAME=VALUE.")
        if has_value:
            added[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value, flags=re.DOTALL)
        else:
            names.add(name)
    is_all = "ALL" in map(str.upper, names)
    return {n: v for n, v in env.items() if is_all or n in names or _ALWAYS.fullmatch(n)}, added
