"""Passes a job's port and ranks to the launchers that take them only as options."""

import os
from collections.abc import Sequence

from vramq.broker.store.members import Claim


def with_rendezvous(command: Sequence[str], claim: Claim) -> list[str]:
    """Adds options to a `deepspeed` or `accelerate launch` command, and returns others as they are.

    They go before the user's own options, which therefore win.
    """
    program = os.path.basename(command[0])
    if program == "deepspeed":
        return _in_shell('exec "$0" --master_port "$MASTER_PORT" "$@"', command)
    if program == "accelerate" and command[1:2] == ["launch"]:
        return _in_shell(f'shift; exec "$0" launch {_accelerate_options(claim)} "$@"', command)
    return [*command]


def _accelerate_options(claim: Claim) -> str:
    options = '--main_process_port "$MASTER_PORT"'
    if claim.member.master_address is None:
        return options
    processes = claim.world_size * (len(claim.member.bookings) or 1)
    return (
        f'{options} --main_process_ip "$MASTER_ADDR" --machine_rank {claim.member.rank} '
        f"--num_machines {claim.world_size} --num_processes {processes}"
    )


def _in_shell(script: str, command: Sequence[str]) -> list[str]:
    # A shell fills in the variables, since a gang's port is known only just before the start.
    return ["/bin/sh", "-c", script, *command]
