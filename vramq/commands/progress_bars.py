"""The progress bars of an upload, a fetch or a large submission."""

import contextlib
import sys
from typing import TYPE_CHECKING

from vramq.broker.units import format_bytes

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class ProgressBars(contextlib.ExitStack):
    """One bar for each step, on a terminal only. They appear with the first, and go at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: Progress | None = None
        self._steps: dict[str, TaskID] = {}

    def show_bytes(self, step: str, done: int, total: int) -> None:
        self._show(step, done, total, f"{format_bytes(done)} of {format_bytes(total)}")

    def show_jobs(self, step: str, done: int, total: int) -> None:
        self._show(f"{step} jobs", done, total, f"{done:,} of {total:,}")

    def _show(self, step: str, done: int, total: int, amount: str) -> None:
        if not sys.stderr.isatty():
            return
        bars = self._bars = self._bars or self.enter_context(_display())
        if step not in self._steps:
            self._steps[step] = bars.add_task(step, completed=done, total=total, amount=amount)
        bars.update(self._steps[step], completed=done, total=total, amount=amount)


def _display() -> "Progress":
    from rich.progress import Progress, TextColumn

    from vramq.commands.styled import console

    columns = *Progress.get_default_columns(), TextColumn("{task.fields[amount]}")
    return Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
