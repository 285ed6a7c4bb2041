"""Runs a function: `python runner.py CALL_FILE RESULT_FILE [FD]`.

With FD it serves a warm function's calls on that socket. Each request and each answer is one line.
It is started by path under the submitter's interpreter, which may lack vramq, so it uses only the
standard library.
"""

import contextlib
import json
import os
import pkgutil
import signal
import site
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

LARGEST_RESULT = 16 << 20
INTERRUPT = signal.SIGUSR1
LOADED, STALE = "loaded", "stale"


class Interrupted(BaseException):
    """The call was cancelled, or passed its time limit."""


class CodeWatcher:
    """Detects whether any code that this process has loaded has since changed on disk."""

    def __init__(self) -> None:
        self._packages = (*site.getsitepackages(), site.getusersitepackages())
        self._installed = (*self._packages, os.path.dirname(os.__file__))
        # Installed files are not watched one by one, since an install changes their folder.
        self._seen = {folder: _stamp(folder) for folder in self._packages}
        real_get_code = SourceFileLoader.get_code
        real_exec_module = ExtensionFileLoader.exec_module

        # The user's code bypasses cached bytecode, whose whole-second dates can hide a quick edit.
        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if loader.path.startswith(self._installed):
                return real_get_code(loader, name)
            self._seen[loader.path] = _stamp(loader.path)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
            if not loader.path.startswith(self._installed):
                self._seen[loader.path] = _stamp(loader.path)
            real_exec_module(loader, module)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
        ExtensionFileLoader.exec_module = exec_module  # type: ignore[assignment, method-assign]

    def is_stale(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in list(self._seen.items()))


def _stamp(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size, found.st_ino
    return None


def _load(call_file: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    with open(call_file, encoding="utf-8") as file:
        call = json.load(file)
    sys.path[:] = call["import_path"]
    del sys.argv[1:]
    return pkgutil.resolve_name(call["function"]), call


def _apply(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> str:
    value = function(*args, **kwargs)
    if isinstance(value, Coroutine):
        import asyncio

        value = asyncio.run(value)
    try:
        result = json.dumps(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The result must be JSON: {error}. Return lists and dicts.") from None
    if len(result) > LARGEST_RESULT:
        raise ValueError("The result is over 16 MiB. Write it to a file, and return the path.")
    return result


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def run_once(call_file: str, result_file: str) -> int:
    """Calls the function, and writes its result or a summary of its exception to the file."""
    try:
        function, call = _load(call_file)
        if hasattr(function, "vramq_setup"):
            raise TypeError(
                "The function is warm, but its name did not show that. "
                "Name the module that defines it."
            )
        text, status = _apply(function, call["args"], call["kwargs"]), 0
    except Exception as error:
        traceback.print_exc()
        text, status = _summary(error), 1
    with open(result_file, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
    return status


def serve(call_file: str, fd: int) -> int:
    def say(text: str) -> None:
        connection.sendall(text.encode() + b"\n")

    def failure(error: BaseException) -> str:
        traceback.print_exc()
        return json.dumps({"error": _summary(error), "traceback": traceback.format_exc()})

    def interrupt(*_: object) -> None:
        if calling:
            raise Interrupted

    connection = socket.socket(fileno=fd)
    connection.set_inheritable(False)
    watcher = CodeWatcher()
    calling = False
    signal.signal(INTERRUPT, interrupt)
    # The warm process decides when the runner exits, so that the current call can finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        function, _ = _load(call_file)
        if hasattr(function, "vramq_setup"):
            function.vramq_setup()
    except Exception as error:
        say(failure(error))
        return 1
    say(LOADED)
    for request in connection.makefile("rb"):
        if watcher.is_stale():
            say(STALE)
            break
        try:
            calling = True
            outcome = f'{{"result":{_apply(function, *json.loads(request))}}}'
            calling = False
        except (Exception, Interrupted) as error:
            calling = False
            outcome = failure(error)
        say(outcome)
    return 0


if __name__ == "__main__":
    call_file, result_file, *fd = sys.argv[1:]
    sys.exit(serve(call_file, int(fd[0])) if fd else run_once(call_file, result_file))
