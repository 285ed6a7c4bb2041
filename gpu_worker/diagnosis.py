"""Finds whose fault a member's end was: its own, its size's, a neighbour's, or the card's."""

from collections.abc import Sequence

from broker import sizing
from broker.hosts import Inventory
from broker.jobs import JobRecord, Member, Outcome
from broker.units import format_size

# After so many, the crowd is more likely the job itself, on a card with no per-process figures.
_MOST_CROWDINGS = 3


def on_bad_gpu(outcome: Outcome, member: Member) -> Outcome:
    cards = ",".join(str(booking.index) for booking in member.bookings)
    reason = f"a GPU of {member.host}:{cards} was lost"
    return outcome.model_copy(update={"cause": "bad_gpu", "reason": reason})


def stalled(outcome: Outcome) -> Outcome:
    reason = "stalled: no output, progress, CPU time or GPU use for as long as --stall allows"
    return outcome.model_copy(update={"cause": "stalled", "reason": reason})


def out_of_vram(
    outcome: Outcome, job: JobRecord, member: Member, retry: bool, hosts: Sequence[Inventory]
) -> Outcome:
    """For a member that ran out of memory, or was stopped for passing its booking."""
    request = job.shape.request
    booked_mb, peak_mb = member.bookings[0].vram_mb, member.peak_vram_mb or 0
    booked = format_size(booked_mb)
    if member.crowded and peak_mb <= booked_mb and job.crowdings < _MOST_CROWDINGS:
        reason = f"out of VRAM within its {booked}, because others filled the card"
        update = {"cause": "crowded", "reason": reason}
        # An `auto` job may have been given a card that others were using. Next time it is not.
        whole = request.auto and booked_mb in (c.capacity_mb for h in hosts for c in h.cards)
        return outcome.model_copy(
            update=update | {"growth": (booked_mb, booked_mb) if whole else None}
        )

    reason = f"out of VRAM with {booked} booked"
    if outcome.cause == "stopped":
        reason = f"stopped at {format_size(peak_mb)} of VRAM, over the {booked} booked"
    growth = sizing.grown(request, booked_mb, peak_mb, sizing.largest_card_mb(request, hosts))
    if member.layers:
        growth, reason = None, f"{reason}. Give a larger --model-size"
    elif growth is None:
        reason += ", and no card has more. Use a smaller batch or model, or more --gpus"
    elif not retry:
        reason += f". Ask for {sizing.flag_for(growth.vram_mb)}, or add --retry-oom"
    return outcome.model_copy(
        update={
            "cause": "out_of_memory",
            "reason": reason,
            "growth": growth if retry else None,
            "needs_mb": max(peak_mb, 2 * booked_mb) if growth else None,
        }
    )
