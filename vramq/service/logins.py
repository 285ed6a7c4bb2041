"""Decides who a caller of the API or the web pages is, and manages people's tokens."""

import os

from vramq.broker.config.validation import label
from vramq.broker.errors import AccessError, InputError, LoginError
from vramq.broker.host import accounts
from vramq.broker.model.jobs import Owner
from vramq.broker.store import Store
from vramq.broker.store.access import ApiToken
from vramq.broker.text import quoted
from vramq.service.models import NewToken, Principal

_MOST_TOKENS = 100


def by_uid(store: Store, uid: int, *, is_shared: bool) -> Principal:
    """Returns the caller whom the kernel has named."""
    account = accounts.find(uid)
    if not is_shared:
        return Principal(account.pw_name if account else str(uid))
    if account is None:
        raise LoginError(f"This host has no account with the uid {uid}. Ask an admin for one.")
    policy = store.cluster_state.policy()
    admins = policy.admins.split(",")
    # The daemons' account can reach the store itself, so there is nothing to keep from it.
    is_admin = uid in (0, os.getuid()) or accounts.is_listed(account, admins)
    if not is_admin and accounts.why_not_owner(account.pw_name, uid, os.getuid()):
        raise AccessError(
            f"{quoted(account.pw_name)} is a system account. Use the queue from a person's "
            "account, or ask an admin to lower min_uid."
        )
    return Principal(account.pw_name, is_admin, uid=uid, sees=policy.colleagues_see)


def by_token(store: Store, text: str, *, is_shared: bool) -> Principal:
    token = store.tokens.verify(text)
    if token and not is_shared:
        return Principal(token.user)
    account = accounts.find(token.user) if token else None
    if not (token and account and account.pw_uid == token.uid):
        raise LoginError(
            "The token is missing, wrong or revoked. Run `vramq token create` on a host of the "
            "queue, and put what it prints in VRAMQ_API_TOKEN."
        )
    # This is imported late, since every command loads this module and only servers get here.
    from vramq.gpu_worker.worker.supervisor_pool import account_has_expired

    if account_has_expired(store.shared_home, account.pw_name):
        raise LoginError(f"The account {quoted(token.user)} has expired. Ask an admin to renew it.")
    return by_uid(store, account.pw_uid, is_shared=True)


def create_token(store: Store, principal: Principal, user: str | None) -> NewToken:
    user = label(principal.name if user is None else user)
    if not principal.may_name(user):
        raise AccessError("Only an admin may make a token for another person. Leave out --for.")
    account = accounts.find(user) if principal.is_verified else None
    if principal.is_verified and account is None:
        raise InputError(f"This host has no account named {quoted(user)}. Check the name.")
    if account and user != principal.name and accounts.why_not_owner(user, None, os.getuid()):
        raise InputError(f"{quoted(user)} is a system account. Make the token for a person.")
    owner = Owner(user, account.pw_uid if account else None)
    if sum(token.owned_by == owner for token in store.tokens.all()) >= _MOST_TOKENS:
        raise InputError(f"{quoted(user)} has {_MOST_TOKENS} tokens already. Revoke some first.")
    made = NewToken(*store.tokens.create(*owner, principal.name))
    if user != principal.name:
        store.audit.record(principal.name, f"created token {made.token.id} for {user}")
    return made


def list_tokens(store: Store, principal: Principal) -> list[ApiToken]:
    return [token for token in store.tokens.all() if principal.may_use(token.owned_by)]


def revoke_token(store: Store, principal: Principal, id: str) -> None:
    token = next((token for token in store.tokens.all() if token.id == id), None)
    if token is None:
        # The argument is not repeated, since it may be a whole token that was given by mistake.
        raise InputError("No token has that id. `vramq token ls` lists the ids.")
    if not principal.may_use(token.owned_by):
        raise AccessError(f"Token {id} is another person's. Only an admin may revoke it.")
    store.tokens.revoke(id)
    if token.user != principal.name:
        store.audit.record(principal.name, f"revoked token {id} of {token.user}")
