"""The commands for people and their share of the cards: `token`, `reserve` and the like."""

import click

from vramq.broker.errors import Error, InputError
from vramq.broker.text import count, id_ranges, quoted
from vramq.broker.units import parse_moment
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.flags import acting_options, json_option, url_option, yes_option
from vramq.commands.output import answer, confirm, note, print_json, print_table
from vramq.service import Service
from vramq.service.cluster import When
from vramq.service.models import Reserved
from vramq.views.job_views import iso_time, local_time


@click.group()
def token() -> None:
    """Create, list or revoke the tokens for the API over TLS and for the web pages.

    \b
    Example:
      vramq token create
    """


@token.command()
@click.option("--for", "user", metavar="USER", help="Whose token it is.  [default: yours]")
@acting_options
def create(user: str | None) -> None:
    """Print a new token. It is shown only this once."""
    made = current_service().create_token(user)
    answer({"id": made.token.id, "user": made.token.user, "token": made.text}, made.text)
    note(
        f"Token {made.token.id} logs in as {made.token.user}. Put it in VRAMQ_API_TOKEN, or give "
        "it to the web pages as the password. It cannot be shown again."
    )


@token.command("ls")
@json_option
@url_option
def list_tokens(as_json: bool) -> None:
    """List your tokens, or as an admin everyone's."""
    tokens = current_service().tokens()
    if as_json:
        print_json([t.model_dump() | {"created_at": iso_time(t.created_at)} for t in tokens])
    elif tokens:
        rows = [[t.id, t.user, local_time(t.created_at), t.created_by] for t in tokens]
        print_table(["ID", "USER", "CREATED", "BY"], rows)
    else:
        print("No tokens. Make one: vramq token create")


@token.command()
@click.argument("id")
@acting_options
def revoke(id: str) -> None:
    """Revoke a token, by the id that `token ls` shows."""
    current_service().revoke_token(id)
    answer({"id": id}, f"Revoked token {id}.")


@click.command()
@click.argument("where", metavar="HOST[:GPU,...]", shell_complete=completion.hosts)
@click.option(
    "--for", "owner", metavar="OWNER", required=True, help="The person or @group that gets them."
)
@click.option("--until", metavar="WHEN", required=True, help="Like 2d or 2030-01-31T18:00.")
@click.option("--begin", metavar="WHEN", help="[default: now]")
@acting_options
def reserve(where: str, owner: str, until: str, begin: str | None) -> None:
    """Keep a host's cards, or some of them, for one person or one group over a period.

    Other people's jobs start there only if their time limit ends before the period begins, or if
    they are resumable.

    \b
    Example:
      vramq reserve lab-a:0,1 --for ada --begin 1d --until 3d
    """
    times = _when("until", until), None if begin is None else _when("begin", begin)
    made = current_service().reserve(where, owner, *times)
    kept = made.reservation
    answer(
        _as_json(made),
        f"Reservation {kept.id} keeps {_cards(made)} for {kept.owner}, "
        f"from {local_time(kept.begin_at)} until {local_time(kept.until_at)}.",
    )
    if made.in_the_way:
        note(
            f"Warning: job {id_ranges(made.in_the_way)} is on those cards, and may still run when "
            "the reservation begins. Unless it is preemptible or resumable, it goes on."
        )


@click.command()
@json_option
@url_option
def reservations(as_json: bool) -> None:
    """List the cards that are kept for people, now or later.

    \b
    Example:
      vramq reservations
    """
    found = current_service().reservations()
    if as_json:
        print_json([_as_json(each) for each in found])
    elif found:
        rows = [
            [
                kept.id,
                _cards(each),
                kept.owner,
                local_time(kept.begin_at),
                local_time(kept.until_at),
            ]
            for each in found
            for kept in [each.reservation]
        ]
        print_table(["ID", "CARDS", "FOR", "FROM", "UNTIL"], rows)
    else:
        print("No cards are reserved.")


@click.command()
@click.argument("id", type=int)
@acting_options
def unreserve(id: int) -> None:
    """End a reservation.

    \b
    Example:
      vramq unreserve 3
    """
    current_service().unreserve(id)
    answer({"id": id}, f"Ended reservation {id}.")


@click.command("remove-user")
@click.argument("user")
@yes_option
@acting_options
def remove_user(user: str, yes: bool) -> None:
    """Remove a person's jobs, logs, results, tokens and reservations. Live jobs are cancelled.

    `vramq usage` still has what they have used. Their account is left as it is.

    \b
    Example:
      vramq remove-user bob
    """
    service = current_service()
    found = service.belongings(user)
    if not any(found):
        raise InputError(f"The queue keeps nothing of {quoted(user)}. See `vramq ls --all`.")
    jobs = count(len(found.live_jobs) + len(found.ended_jobs), "job")
    others = (
        f"{count(len(found.tokens), 'token')} and {count(len(found.reservations), 'reservation')}"
    )
    if not yes:
        confirm(
            f"This removes {jobs} of {quoted(user)} with their logs and results, {others}. "
            f"{len(found.live_jobs):,} of the jobs have not ended, and will be cancelled."
        )
    left = service.remove_user(user)
    while left.live_jobs and not _offline_hosts_of(service, left.live_jobs):
        note(f"Waiting for job {id_ranges(left.live_jobs)} to stop.")
        for _ in service.wait(left.live_jobs, warn=note):
            pass
        left = service.remove_user(user)
    if ids := left.live_jobs + left.ended_jobs:
        raise Error(
            f"Job {id_ranges(ids)} may still run on {_offline_hosts_of(service, ids) or 'a host'}. "
            "Run this again once that is back, or after `vramq give-up`."
        )
    removed = {"user": user, "ids": sorted(found.live_jobs + found.ended_jobs)}
    answer(removed, f"Removed {jobs}, {others} of {user}.")


def _offline_hosts_of(service: Service, ids: list[int]) -> str:
    offline = (host for host in service.hosts() if host.status == "offline")
    return ", ".join(h.name for h in offline if any(each.job in ids for each in h.running))


@click.command()
@click.option(
    "--last", type=click.IntRange(1, 100_000), default=100, metavar="N", help="[default: 100]"
)
@json_option
@url_option
def audit(last: int, as_json: bool) -> None:
    """List what admins have done to the cluster and to other people's jobs, and who did it.

    \b
    Example:
      vramq audit --last 20
    """
    entries = current_service().audit(last)
    if as_json:
        print_json([entry.model_dump() | {"at": iso_time(entry.at)} for entry in entries])
    elif entries:
        print_table(
            ["TIME", "WHO", "ACTION"], [[local_time(e.at), e.user, e.action] for e in entries]
        )
    else:
        print("Nothing has been recorded.")


def _when(flag: str, text: str) -> When:
    try:
        return parse_moment(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _cards(reserved: Reserved) -> str:
    return f"{reserved.host}:{','.join(map(str, reserved.gpus))}"


def _as_json(reserved: Reserved) -> dict[str, object]:
    kept = reserved.reservation
    return {
        "id": kept.id,
        "owner": kept.owner,
        "host": reserved.host,
        "gpus": reserved.gpus,
        "begin": iso_time(kept.begin_at),
        "until": iso_time(kept.until_at),
        "made_by": kept.made_by,
    }
