"""The public way to make a token for one scope."""

import os

from ctrlplane._schema.arguments import check_name, check_token
from ctrlplane._schema.tokens import make_scoped


def scoped_token(scope: str, *, read_only: bool = False, token: str | None = None) -> str:
    """Return a token that is good for one scope only. This needs no running server.

    `token` is the administrator's, which the control plane starts with, and defaults to
    MESHRDMA_TOKEN. The holder of a `read_only` token can look at the scope, but cannot join it or
    change anything. Agents and clients that are given a scoped token use its scope.

    Example:
        >>> token = ctrlplane.scoped_token("team-a", token="the administrator's")
        >>> with ctrlplane.Client(ctrl.url, token=token) as member:
        ...     member.scope
        'team-a'
    """
    check_name("scope", scope)
    if not isinstance(read_only, bool):
        raise TypeError(f"read_only must be a bool, not {type(read_only).__name__}")
    admin_token = check_token(os.environ.get("MESHRDMA_TOKEN") if token is None else token)
    if admin_token is None:
        raise ValueError(
            "a scoped token is made from the administrator's, which the control plane starts "
            "with; pass that or set MESHRDMA_TOKEN"
        )
    return make_scoped(admin_token, scope, read_only=read_only)
