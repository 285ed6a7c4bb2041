"""Replaces each `{name}` by a sweep's value, without letting a shell interpret the value."""

import os
import re
from collections.abc import Mapping, Sequence

from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.service.kinds import SHELLS

NAME = r"\w+(?:[./-]\w+)*"
"""The pattern of a parameter's name, such as `lr`, `optim.lr` or `batch-size`."""

# `${name}` belongs to a shell, or to a configuration language such as Hydra's.
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_SHELL_TOKEN = re.compile(rf"""\\.|\$\(|['"()]|{_PLACEHOLDER.pattern}""", re.DOTALL)
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def names_in(text: str) -> set[str]:
    return set(_PLACEHOLDER.findall(text))


def variable_for(name: str) -> str:
    return "VRAMQ_PARAM_" + re.sub(r"[./-]", "_", name)


def is_script(words: Sequence[str], at: int) -> bool:
    """Returns whether the word at index `at` follows the -c of a shell."""
    after_flag = at > 1 and re.fullmatch(r"-[a-z]*c", words[at - 1])
    return bool(after_flag) and any(os.path.basename(word) in SHELLS for word in words[:at])


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def fill_script(script: str, values: Mapping[str, str]) -> str:
    """Fills a script. A value with special characters becomes a variable, so no shell parses it."""
    # This is the stack of quotes and parentheses that are open at the current token.
    inside = [""]

    def replace(match: re.Match[str]) -> str:
        token, name, quote = match[0], match[1], inside[-1]
        if name in values:
            if _PLAIN.fullmatch(values[name]):
                return values[name]
            if re.search(r"(?<!<)<<(?!<)", script):
                raise InputError(
                    f"A here-document cannot take {quoted(values[name])} safely. "
                    f"Write ${variable_for(name)} for {token}."
                )
            variable = f"${{{variable_for(name)}}}"
            return {'"': variable, "'": f"'\"{variable}\"'"}.get(quote, f'"{variable}"')
        if (quote == "'" and token.endswith("'")) or token == quote or (quote, token) == ("(", ")"):
            inside.pop()
        elif quote != "'" and (token == "$(" or (quote != '"' and token in ("'", '"', "("))):
            inside.append(token[-1])
        return token

    # An apostrophe in a comment opens no quote.
    return "".join(
        line
        if not inside[-1] and line.lstrip().startswith("#")
        else _SHELL_TOKEN.sub(replace, line)
        for line in script.splitlines(keepends=True)
    )
