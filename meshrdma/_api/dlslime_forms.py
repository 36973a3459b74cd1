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


def engine_first(op: int) -> Callable[[Method], Method]:
    """Offer a plain `read` or `write` to the engine before any check in Python.

    This does the job of `or_dlslime` too. It lists every parameter, and none as keyword-only,
    because CPython calls any other kind of function more slowly.
    """

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(
            self: Any,
            peer: Any = _ABSENT,
            assignments: Any = _ABSENT,
            stream: Any = None,
            timeout: Any = None,
            lease: Any = None,
            peer_alias: Any = None,
            assign: Any = None,
            local_nic: Any = None,
            remote_nic: Any = None,
        ) -> Any:
            if peer_alias is None and assign is None and local_nic is None and remote_nic is None:
                if stream is None and timeout is None and lease is None:
                    transfer = self._engine.submit(op, peer, assignments)
                    if transfer is not None:
                        return transfer
            else:
                peer = _either("peer", peer, "peer_alias", peer_alias)
                assignments = _either("assignments", assignments, "assign", assign)
                if peer is not _ABSENT:
                    dlslime().check_nics(self, peer, local_nic, remote_nic)
            if peer is _ABSENT or assignments is _ABSENT:
                raise TypeError(f"{method.__name__}() needs both 'peer' and 'assignments'")
            return method(self, peer, assignments, stream, timeout, lease)

        return cast(Method, call)

    return decorate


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
