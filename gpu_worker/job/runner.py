"""Runs a function: `python runner.py CALL_FILE [FD]`.

CALL_FILE ends in `.call`, and the member's other scratch files differ from it only in that suffix.
With FD it serves a warm function's calls on that socket, where each request and answer is one line.
It is started by path under the submitter's interpreter, which may lack vramq.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import pkgutil
import signal
import site
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Mapping
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

LARGEST_RESULT = 16 << 20
INTERRUPT = signal.SIGUSR1
LOADED, STALE = "loaded", "stale"
_MOST_FIGURES = 100
_LONGEST_SUMMARY = 1000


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


def _own_module(path: str) -> Any:
    """Loads a module of the runner's own release, and leaves the name `vramq` to the job."""
    package = os.path.realpath(__file__).rsplit("/", 3)[0]
    spec = importlib.util.spec_from_file_location(os.path.basename(path), f"{package}/{path}.py")
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _read_call(call_file: str) -> dict[str, Any]:
    """Returns the call, and gives the process the submitter's import path."""
    with open(call_file, encoding="utf-8") as file:
        call: dict[str, Any] = json.load(file)
    # The call may run under another interpreter, which needs its own folders too.
    is_other = "pickled" in call or call["import_path"] == [""]
    sys.path[:] = call["import_path"] + (sys.path[1:] if is_other else [])
    del sys.argv[1:]
    return call


def _apply(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    value = function(*args, **kwargs)
    if isinstance(value, Coroutine):
        import asyncio

        return asyncio.run(value)
    return value


def _as_json(value: object) -> str:
    try:
        result = json.dumps(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The result must be JSON: {error}. Return lists and dicts.") from None
    if len(result) > LARGEST_RESULT:
        raise ValueError("The result is over 16 MiB. Write it to a file, and return the path.")
    return result


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _traceback(error: BaseException) -> str:
    """Returns the traceback without the runner's own first frames."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def run_once(call_file: str) -> int:
    """Calls the function. The `result` file gets its JSON, or else says why it failed.

    For an Executor's call, the `pickle` file gets what the function returned or raised.
    """
    call, scratch = _read_call(call_file), call_file.removesuffix("call")
    disk = _own_module("broker/host/disk")
    pickles = _own_module("gpu_worker/job/call_pickles") if "pickled" in call else None

    def fail(reason: str, details: str = "") -> int:
        print(details.rstrip("\n") or reason, file=sys.stderr)
        summary = reason[:_LONGEST_SUMMARY].encode(errors="backslashreplace")
        disk.write_scratch(f"{scratch}result", summary)
        return 1

    if pickles and (problem := pickles.interpreter_problem(call["pickled"]["python"])):
        return fail(problem)
    try:
        if pickles:
            value = _apply(*pickles.open_call(f"{scratch}arguments"))
            disk.write_scratch(f"{scratch}pickle", pickles.header(), pickles.dumps_result(value))
        else:
            value = _apply(_plain_function(call["function"]), call["args"], call["kwargs"])
            disk.write_scratch(f"{scratch}result", _as_json(value).encode())
    except disk.NoRoomError as error:
        return fail(f"cannot keep its result: {error}. Free space on its host, and retry it")
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        return fail(_summary(ending), ending.code)
    except Exception as error:
        details = _traceback(error)
        status = fail(_summary(error), details)
        if pickles:
            # Without the pickle, the caller still gets the summary.
            with contextlib.suppress(disk.NoRoomError):
                header = pickles.header(traceback=details)
                disk.write_scratch(f"{scratch}pickle", header, pickles.dumps_error(error))
        return status
    if pickles:
        # A failure to report must not lose the result.
        with contextlib.suppress(Exception):
            _report(value, disk)
    return 0


def _plain_function(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(name)
    if hasattr(function, "vramq_setup"):
        raise TypeError(
            "The function is warm, but its name did not show that. Name the module that defines it."
        )
    return function


def _report(value: object, disk: Any) -> None:
    """Reports a returned number, or the plain values of a returned dict, for `vramq results`."""
    named: Mapping[Any, Any] = value if isinstance(value, Mapping) else {"result": value}
    credentials, figures = _own_module("broker/host/credentials"), {}
    for name, item in itertools.islice(named.items(), _MOST_FIGURES):
        plain = item.item() if getattr(item, "ndim", None) == 0 else item
        if isinstance(plain, int | float | str) and not credentials.is_secret(str(name), plain):
            figures[str(name)] = plain[:1000] if isinstance(plain, str) else plain
    with open(os.environ["VRAMQ_REPORT"], "ab", buffering=0) as file:
        line = json.dumps(figures).encode() + b"\n"
        if len(line) > disk.SMALL_BYTES:
            disk.require_room(file.fileno(), len(line))
        file.write(line)


def serve(call_file: str, fd: int) -> int:
    def say(text: str) -> None:
        connection.sendall(text.encode() + b"\n")

    def failure(error: BaseException) -> str:
        details = _traceback(error)
        print(details, end="", file=sys.stderr)
        return json.dumps({"error": _summary(error), "traceback": details})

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
        function = pkgutil.resolve_name(_read_call(call_file)["function"])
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
            outcome = f'{{"result":{_as_json(_apply(function, *json.loads(request)))}}}'
            calling = False
        except (Exception, Interrupted) as error:
            calling = False
            outcome = failure(error)
        say(outcome)
    return 0


if __name__ == "__main__":
    call_file, *fd = sys.argv[1:]
    sys.exit(serve(call_file, int(fd[0])) if fd else run_once(call_file))
