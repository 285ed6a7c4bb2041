"""The progress bars of an upload or a fetch."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


@contextlib.contextmanager
def transfer_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes the name of a step, its bytes so far, and its bytes in all."""
    bars: Progress | None = None
    steps: dict[str, TaskID] = {}

    def on_progress(step: str, done: int, total: int) -> None:
        nonlocal bars
        if not sys.stderr.isatty():
            return
        bars = bars or stack.enter_context(_bars())
        if step not in steps:
            steps[step] = bars.add_task(step)
        bars.update(steps[step], completed=done, total=total)

    with contextlib.ExitStack() as stack:
        yield on_progress


def _bars() -> "Progress":
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from vramq.commands.styled import console

    columns = *Progress.get_default_columns(), DownloadColumn(True), TransferSpeedColumn()
    return Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
