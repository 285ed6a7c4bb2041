"""Replaces the submitter's script in the processes that an Executor's call spawns.

multiprocessing makes this their `__main__`. It defines no name that could hide one of the script's,
and loads the call only in a process that asks for one.
"""


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    import os
    import runpy
    import sys

    main = sys.modules["__main__"]
    del main.__getattr__
    pickles = runpy.run_path(os.path.join(os.path.dirname(__file__), "call_pickles.py"))
    pickles["load"](os.environ["VRAMQ_ARGUMENTS"])
    return getattr(main, name)
