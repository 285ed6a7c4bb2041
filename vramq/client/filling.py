"""Fills a sweep's values in for `{name}`. In a shell's script they stay text."""

import re
from collections.abc import Mapping

from broker.errors import InputError
from broker.text import quoted

VARIABLE_PREFIX = "VRAMQ_PARAM_"

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SHELL_TOKEN = re.compile(r"""\\.|\$\{\w+\}|\$\(|['"()]|\{(\w+)\}""", re.DOTALL)
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def names_in(text: str) -> set[str]:
    return set(re.findall(r"(?<!\$)\{(\w+)\}", text))


def fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def fill_script(script: str, values: Mapping[str, str]) -> str:
    """Any value that is not plain is read from its variable, so no shell ever parses it."""
    inside = [""]

    def replace(match: re.Match[str]) -> str:
        token, name, quote = match[0], match[1], inside[-1]
        if name in values:
            if _PLAIN.fullmatch(values[name]):
                return values[name]
            if re.search(r"(?<!<)<<(?!<)", script):
                raise InputError(
                    f"A here-document cannot take {quoted(values[name])} safely. "
                    f"Write ${VARIABLE_PREFIX}{name} for {token}."
                )
            variable = f"${{{VARIABLE_PREFIX}{name}}}"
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
