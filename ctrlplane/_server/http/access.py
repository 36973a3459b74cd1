"""Finds out what a request's token allows, and refuses the rest."""

import enum
import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import dataclass

from ctrlplane._schema import tokens
from ctrlplane._schema.errors import Forbidden, Unauthorized


class Need(enum.Enum):
    """The least token that a route accepts. Each value is how /openapi.json puts it."""

    NOTHING = "It needs no token."
    READ = "Any token of the scope may call it, including a read-only one."
    WRITE = "A token of the scope may call it, unless that is read-only."
    ADMIN = "Only the administrator's token may call it."


@dataclass(frozen=True)
class Permissions:
    """What a token allows."""

    scope: str | None = None  # None stands for every scope.
    is_read_only: bool = False

    def covers(self, scope: str) -> bool:
        return self.scope in (None, scope)

    def visible(self, scopes: Iterable[str]) -> list[str]:
        return [scope for scope in scopes if self.covers(scope)]

    def check_need(self, need: Need, route: str) -> None:
        if self.scope is not None and need is Need.ADMIN:
            raise Forbidden(
                f"the token is for scope {self.scope!r}, and {route} needs the administrator's"
            )
        if self.is_read_only and need is not Need.READ:
            raise Forbidden(
                f"the token for scope {self.scope!r} is read-only, so it cannot call {route}; "
                "use one that `ctrlplane token` made without --read-only"
            )

    def check_scope(self, scope: str) -> None:
        if not self.covers(scope):
            raise Forbidden(tokens.wrong_scope(str(self.scope), scope))


_EVERYTHING = Permissions()


class Authenticator:
    """Checks the tokens of requests. Making one is slow, so that using it is fast."""

    def __init__(self, admin_token: str | None) -> None:
        self._admin = None
        if admin_token is not None:
            self._admin = _digest(admin_token), tokens.verifier(admin_token)

    def permissions(self, authorization: str) -> Permissions:
        """Return what an Authorization header allows, or raise Unauthorized."""
        if self._admin is None:
            return _EVERYTHING
        admin_digest, is_genuine = self._admin
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("the control plane needs a token; pass one or set MESHRDMA_TOKEN")
        if hmac.compare_digest(_digest(token), admin_digest):
            return _EVERYTHING
        try:
            grant = tokens.grant_of(token)
        except ValueError as error:
            raise Unauthorized(str(error)) from None
        if grant is None:
            raise Unauthorized("the control plane refused the token; use the one it started with")
        if not is_genuine(grant):
            raise Unauthorized(
                "the control plane refused the scoped token; make another with `ctrlplane token`, "
                "from the token that the control plane started with"
            )
        return Permissions(grant.scope, grant.is_read_only)


def _digest(token: str) -> bytes:
    # Digests all have the same length, so comparing them does not reveal the token's length.
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()
