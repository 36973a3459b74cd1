"""Hands a call that is made in DLSlime's way to `meshrdma.integrations.dlslime`.

That module is loaded only then, and knows what the call means.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

_ABSENT: Any = object()


def dlslime() -> Any:
    return importlib.import_module("meshrdma.integrations.dlslime._calls")


def or_dlslime(method: Method) -> Method:
    """Try DLSlime's signature on the arguments that do not fit the method's own."""

    @functools.wraps(method)
    def call(*arguments: Any, **named: Any) -> Any:
        try:
            return method(*arguments, **named)
        except TypeError as error:
            has_run = error.__traceback__ is None or error.__traceback__.tb_next is not None
            if has_run or not dlslime().fits(method.__name__, arguments, named):
                raise
        return getattr(dlslime(), method.__name__)(*arguments, **named)

    return cast(Method, call)


def general_form(name: str, op: int) -> Callable[..., Any]:
    """Return a `read` or `write` that takes every argument, DLSlime's keywords included.

    It lists them all, because `or_dlslime` would slow the calls that have a stream or a timeout.
    """

    def call(
        self: Any,
        peer: Any = _ABSENT,
        assignments: Any = _ABSENT,
        stream: Any = None,
        timeout: Any = None,
        lease: Any = None,
        *,
        peer_alias: Any = None,
        assign: Any = None,
        local_nic: Any = None,
        remote_nic: Any = None,
    ) -> Any:
        if peer_alias is not None or assign is not None:
            peer = _either("peer", peer, "peer_alias", peer_alias)
            assignments = _either("assignments", assignments, "assign", assign)
        if peer is _ABSENT or assignments is _ABSENT:
            raise TypeError(f"{name}() needs both 'peer' and 'assignments'")
        if local_nic is not None or remote_nic is not None:
            dlslime().check_nics(self, peer, local_nic, remote_nic)
        return self._submitter.tuples(op, peer, assignments, None, stream, timeout, lease)

    call.__qualname__ = f"PeerAgent.{name}"  # Python's errors about arguments quote this.
    return call


def _either(name: str, value: Any, synonym: str, other: Any) -> Any:
    if value is not _ABSENT and other is not None:
        raise TypeError(f"{name} and {synonym} are synonyms; pass one of them")
    return value if other is None else other


class FromDlslime:
    """A method or property that only DLSlime's programs use, and that the reference leaves out.

    A `__getattr__` would do the same, but would slow every other attribute down.
    """

    def __init__(self, *, is_property: bool = False) -> None:
        self._is_property = is_property

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        bound = getattr(dlslime(), self._name).__get__(instance)
        return bound() if self._is_property else bound
