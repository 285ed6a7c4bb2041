"""The progress bars of an upload, a fetch or a large submission."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

Unit = Literal["bytes", "jobs"]


@contextlib.contextmanager
def progress_bars(unit: Unit) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes the name of a step, its amount so far, and its amount in all."""
    bars: Progress | None = None
    steps: dict[str, TaskID] = {}

    def on_progress(step: str, done: int, total: int) -> None:
        nonlocal bars
        if not sys.stderr.isatty():
            return
        bars = bars or stack.enter_context(_bars(unit))
        if step not in steps:
            steps[step] = bars.add_task(step)
        bars.update(steps[step], completed=done, total=total)

    with contextlib.ExitStack() as stack:
        yield on_progress


def _bars(unit: Unit) -> "Progress":
    from rich.progress import DownloadColumn, MofNCompleteColumn, Progress, TransferSpeedColumn

    from vramq.commands.styled import console

    columns = [*Progress.get_default_columns()]
    if unit == "bytes":
        columns += DownloadColumn(binary_units=True), TransferSpeedColumn()
    else:
        columns.append(MofNCompleteColumn())
    return Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
