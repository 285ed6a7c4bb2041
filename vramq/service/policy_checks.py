"""Holds jobs to the admin's policy. In shared mode, the admins themselves are exempt."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from vramq.broker.config import notify_addresses
from vramq.broker.config.options import Options
from vramq.broker.errors import InputError
from vramq.broker.model.policy import Policy
from vramq.broker.store import Store
from vramq.broker.text import count, quoted
from vramq.broker.units import format_duration
from vramq.service.models import Principal

# With a longer grace time, a job could outlast its time limit and an admin's `cancel`.
_LONGEST_GRACE_S = 3600


def applied(policy: Policy, principal: Principal, options: Options, *, runs_once: bool) -> Options:
    """Returns the options with the policy's defaults, or raises InputError if they break it.

    `runs_once` is for an interactive job or a warm process, which cannot run again with more VRAM.
    """
    if principal.is_restricted and options.grace > _LONGEST_GRACE_S:
        raise InputError("In shared mode, --grace is at most 1h. Give a shorter one.")
    if options.notify:
        _check_notify(policy, principal, options.notify)
    time_s = time_limit(policy, principal, options.time)
    priority = options.priority
    if policy.max_priority and priority == Options.priority and not principal.is_admin:
        priority = min(priority, policy.max_priority)
    check_priority(policy, principal, priority)
    vram = options.vram
    if vram is None and options.gpus and not options.shard_layers:
        vram = None if runs_once and policy.default_vram == "auto" else policy.default_vram
    if (time_s, priority, vram) == (options.time, options.priority, options.vram):
        return options
    return replace(options, time=time_s, priority=priority, vram=vram)


def _check_notify(policy: Policy, principal: Principal, url: str) -> None:
    if url.startswith("mailto:") and not policy.sends_mail:
        raise InputError("notify: this queue has no mail server. Set smtp_url, and run `vramq up`.")
    refusal = notify_addresses.why_refused(
        url, policy.notify_hosts, is_shared=principal.is_verified
    )
    if refusal:
        raise InputError(f"notify: {refusal}")


def time_limit(policy: Policy, principal: Principal, asked_s: float | None) -> float | None:
    most_s = None if principal.is_admin else policy.max_time
    if asked_s and most_s and asked_s > most_s:
        raise InputError(
            f"This queue allows a --time of at most {format_duration(most_s)} (max_time). "
            "Ask for less, or ask an admin."
        )
    return asked_s or policy.default_time or most_s


def check_priority(policy: Policy, principal: Principal, priority: int) -> None:
    if policy.max_priority and priority > policy.max_priority and not principal.is_admin:
        raise InputError(
            f"This queue allows a --priority of at most {policy.max_priority} (max_priority). "
            "Ask for less, or ask an admin."
        )


def check_queued(store: Store, policy: Policy, principal: Principal, owners: Iterable[str]) -> None:
    """Refuses jobs that would pass max_queued_per_owner. `owners` has the owner of each."""
    most = policy.max_queued_per_owner
    if not most or principal.is_admin:
        return
    added, coming = Counter(owners), store.submissions.committed_by_owner()
    # Counting by owner reads every queued job, which a short queue makes unnecessary.
    if store.jobs.counts()["queued"] + coming.total() + added.total() <= most:
        return
    queued = store.jobs.queued_by_owner() + coming
    for owner, number in added.items():
        if queued[owner] + number > most:
            raise InputError(
                f"{quoted(owner)} has {count(queued[owner], 'queued job')}, and {number:,} more "
                f"would pass this queue's limit of {most:,} (max_queued_per_owner). "
                "Queue fewer, or wait until some have started."
            )
