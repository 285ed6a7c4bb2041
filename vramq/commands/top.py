"""The `top` command, which shows the cards, the running jobs and the queue live."""

import contextlib
import dataclasses
import os
import select
import sys
import termios
import time
import tty
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from vramq.broker.errors import OutageError
from vramq.broker.model import fit
from vramq.broker.model.hosts import Host
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import count, id_ranges, printable
from vramq.commands import output, styled, wait_bars
from vramq.commands.context import current_service
from vramq.commands.flags import url_option
from vramq.service import Service
from vramq.views import cluster_views, job_views, overview
from vramq.views.overview import OverviewPage, in_gib

T = TypeVar("T")

_PAUSE_S = 1
_BAR_WIDTH = 24
_UNBOUNDED = 1 << 20
# These lines hold the totals, three headers, the blank lines between them, and the legend.
_FRAME_LINES = 10


@click.command()
@url_option
def top() -> None:
    """Show the cards, the running jobs and the queue, live. q or Ctrl-C leaves.

    In a pipe, it prints them once.

    \b
    Example:
      vramq top
    """
    service = current_service()
    console = styled.console()
    view = overview.describe(service.overview())
    if not (sys.stdout.isatty() and console.is_interactive):
        for part in _parts(view, _UNBOUNDED):
            if isinstance(part, Text):
                print(part)
            else:
                output.print_plain_table(*part)
        return
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keys() as wait_for_quit,
        Live(console=console, screen=True, auto_refresh=False) as screen,
    ):
        while True:
            started = time.monotonic()
            view = _refreshed(service, view)
            screen.update(_screen(view, *console.size), refresh=True)
            # On a large cluster the screen refreshes less often, so as not to keep Redis busy.
            if wait_for_quit(max(_PAUSE_S, 3 * (time.monotonic() - started))):
                return


def _refreshed(service: Service, last: OverviewPage) -> OverviewPage:
    try:
        return overview.describe(service.overview())
    except OutageError as error:
        return dataclasses.replace(last, alarm=f"Out of date. {error}")


_Table = tuple[Sequence[str], Sequence[Sequence[object]]]


def _screen(view: OverviewPage, width: int, height: int) -> RenderableType:
    return Group(
        *(
            part if isinstance(part, Text) else styled.table(*part, caption="", width=width)
            for part in _parts(view, height)
        )
    )


def _parts(view: OverviewPage, height: int) -> Iterator[Text | _Table]:
    totals = view.totals
    room = max(3, height - _FRAME_LINES)
    simulated = f" ({totals['simulated_gpus']} simulated)" if totals["simulated_gpus"] else ""
    yield _line(
        f"{count(totals['total_gpus'], 'GPU')}{simulated}, "
        f"{in_gib(totals['used_gpu_memory_mb'])} of {in_gib(totals['total_gpu_memory_mb'])} GiB "
        f"in use. {totals['total_active_jobs']:,} running, {totals['queue_length']:,} queued."
    )
    yield Text(printable(view.alarm or ""), "red")
    rows = len(view.active) + len(view.queue)
    reserved = _reserved(view, max(1, room // 4))
    room = max(3, room - len(reserved))
    headers, cards = _cards(view.hosts, view.now, max(room // 2, room - rows))
    left = room - len(cards)
    running = _shortlist(
        [*view.active.values()],
        max(left // 2, left - len(view.queue)),
        _in_sweep_or_without_progress,
    )
    waiting = _shortlist(view.queue, left - len(running), lambda each: each.follows)
    jobs = [wait_bars.row(job, view.now) for job in running]
    queue = [
        [job.id, job.name, job.owner, job.priority, job_views.vram(job), reason]
        for job, reason in ((each.job, each.reason_and_followers()) for each in waiting)
    ]
    for table, notes in (
        ((headers, cards), reserved),
        ((wait_bars.HEADERS, jobs), []),
        ((("QUEUE", "NAME", "OWNER", "PRI", "VRAM", "WHY IT WAITS"), queue), []),
    ):
        if table[1]:
            yield table
            yield from map(_line, notes)
            yield _line("")
    hidden = {"running": len(view.active) - len(jobs), "queued": view.counts["queued"] - len(queue)}
    if more := ", ".join(f"{number:,} {what}" for what, number in hidden.items() if number > 0):
        yield _line(f"Not shown: {more}.", "dim")
    has_bars = headers[0] == "GPU" and bool(cards)
    legend = [styled.vram_legend() if has_bars else "", job_views.caption(running)]
    yield _line("  ".join(filter(None, legend)), "dim")


def _shortlist(items: list[T], most: int, drop_first: Callable[[T], bool]) -> list[T]:
    """Returns up to `most` items, in order. `drop_first` keeps a sweep from hiding other jobs."""
    kept = sorted(range(len(items)), key=lambda position: drop_first(items[position]))[:most]
    return [items[position] for position in sorted(kept)]


def _in_sweep_or_without_progress(job: JobRecord) -> bool:
    return job.params is not None or job.progress is None


def _reserved(view: OverviewPage, most_lines: int) -> list[str]:
    lines = [*cluster_views.reserved_lines(view.hosts, view.now)]
    if len(lines) > most_lines:
        lines[most_lines - 1 :] = ["`vramq reservations` lists all the cards that are reserved."]
    return lines


def _cards(hosts: Sequence[Host], now: int, most_rows: int) -> _Table:
    """Returns a row for each card if they fit, or else for each host, with troubled hosts first."""
    rows = [row for host in hosts for row in _card_rows(host, now)]
    if len(rows) <= most_rows:
        return ("GPU", "VRAM", "FREE", "BUSY", "JOBS"), rows
    troubled_first = sorted(hosts, key=lambda host: not cluster_views.health(host)[1])
    rows = [_host_row(host, now) for host in troubled_first[:most_rows]]
    more = len(hosts) - most_rows + 1
    if more > 1:
        rows[-1] = ["…", "", "", "", count(more, "more host")]
    return ("HOST", "CARDS", "FREE", "STATUS", "NOTE"), rows


def _card_rows(host: Host, now: int) -> Iterator[list[object]]:
    for card in host.inventory.cards:
        facts = cluster_views.gpu(host, card)
        parts = overview.slices(host, card)
        jobs = id_ranges(part.job for part in parts if part.job)
        reserved = cluster_views.reserved_mark(host, card, now)
        yield [
            f"{host.name}:{card.index}",
            styled.vram_bar(parts, _BAR_WIDTH),
            f"{in_gib(facts['free_mb'])}G",
            None if facts["busy_percent"] is None else f"{facts['busy_percent']}%",
            "; ".join(filter(None, [reserved, jobs, facts["problem"]])),
        ]


def _host_row(host: Host, now: int) -> list[object]:
    cards = host.inventory.cards
    status, reason = cluster_views.health(host)
    levels = "".join(styled.level_bar(overview.slices(host, card)) for card in cards)
    free_mb = sum(fit.free_mb(host, card) for card in cards)
    marks = Counter(cluster_views.reserved_mark(host, card, now) for card in cards)
    notes = [reason, *(f"{count(number, 'card')} {mark}" for mark, number in marks.items() if mark)]
    return [host.name, levels, f"{in_gib(free_mb)}G", status, "; ".join(filter(None, notes))]


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits for a key or a timeout, and returns whether to quit."""
    keyboard = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def pause(seconds: float) -> bool:
        pressed = select.select(keyboard, [], [], seconds)[0]
        return bool(pressed) and os.read(pressed[0], 1) in (b"q", b"Q", b"")

    with contextlib.ExitStack() as restore:
        for fd in keyboard:
            restore.callback(termios.tcsetattr, fd, termios.TCSAFLUSH, termios.tcgetattr(fd))
            tty.setcbreak(fd)
        yield pause
