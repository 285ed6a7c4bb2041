"""Checks the words of a job's command, and puts them in a form that any host can run."""

import os
import re
import shutil

from vramq.broker.config.options import Options
from vramq.broker.errors import InputError
from vramq.broker.text import quoted

# Linux refuses a longer argument. Its limit on a whole command is about twice _LARGEST_COMMAND.
LONGEST_ARGUMENT = (128 << 10) - 1
_ARGUMENT_OVERHEAD = 9
_LARGEST_COMMAND = 1 << 20


def in_shell(script: str, options: Options) -> list[str]:
    if "\0" in script:
        raise InputError("The command holds a NUL character, which no program can take. Remove it.")
    if options.image:
        # Only the container can tell whether it has bash.
        return ["sh", "-c", 'exec "$(command -v bash || echo sh)" -c "$0"', script]
    return ["bash" if shutil.which("bash") else "sh", "-c", script]


def portable(text: str) -> str:
    """Returns text that gives the same bytes on any host, whatever the submitter's locale."""
    if text.isascii():
        return text
    try:
        return os.fsencode(text).decode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InputError(f"{quoted(text)} cannot be encoded in this locale. Use UTF-8.") from None


def as_words(command: object) -> list[str]:
    if command is None:
        command = []
    parts = command if isinstance(command, (list, tuple)) else [command]
    words = []
    for part in parts:
        if isinstance(part, str):
            words.append(part)
        elif isinstance(part, (int, float)) and not isinstance(part, bool):
            words.append(str(part))
        elif isinstance(part, bytes | os.PathLike):
            words.append(os.fsdecode(part))
        else:
            fix = "Use client.call for a function" if callable(part) else "Give a list of strings"
            raise InputError(f"{quoted(part)} cannot be part of a command. {fix}.")
    if not words or not words[0].strip():
        raise InputError(
            "There is no command. Give one, as in: submit --vram 8G -- python train.py"
        )
    if "\0" in "".join(words):
        raise InputError("The command holds a NUL character, which no program can take. Remove it.")
    return words


def check_size(words: list[str]) -> None:
    sizes = [len(word if word.isascii() else word.encode(errors="replace")) for word in words]
    if (
        max(sizes) > LONGEST_ARGUMENT
        or sum(sizes) + _ARGUMENT_OVERHEAD * len(sizes) > _LARGEST_COMMAND
    ):
        raise InputError(
            "The command is over 1 MiB, or one argument over 128 KiB. Put the data in a file."
        )


def check_program(program: str, cwd: str, on_our_path: bool) -> None:
    path = os.path.join(cwd, program)
    if os.path.exists(path):
        relative = not all(map(os.path.isabs, os.get_exec_path()))
        if (
            on_our_path
            and os.path.isfile(path)
            and not ("/" in program or relative or shutil.which(program))
        ):
            raise InputError(
                f"{quoted(program)} is in the folder, but not on PATH. "
                "Put ./ or its interpreter, such as bash or python, before it."
            )
    else:
        check_is_name(program)


def check_is_name(program: str) -> None:
    """Refuses a first word that was meant for a shell."""
    if len(program.split()) > 1:
        raise InputError(
            f"{quoted(program)} is one word, and no program has that name. "
            "Drop the quotes (in Python, pass a list), or add --shell."
        )
    if program.startswith("CUDA_VISIBLE_DEVICES="):
        raise InputError("vramq sets CUDA_VISIBLE_DEVICES itself. Remove that from the command.")
    if re.match(r"\w+=", program):
        raise InputError(
            f"{quoted(program)} is not a program. To set a variable, put --env before it."
        )
