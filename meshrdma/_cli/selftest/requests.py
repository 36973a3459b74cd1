"""Requests and replies between two agents, as notifications.

Those travel on the control socket, so they do not depend on the lanes that are being tested.
"""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from typing import Any

import msgspec

import meshrdma
from meshrdma._cli.errors import CommandFailed

_log = logging.getLogger("meshrdma")

_Reply = tuple[int, str | None, Any]  # the request's number, an error, and the result


def ask(
    agent: meshrdma.PeerAgent,
    peer: str,
    request: msgspec.Struct,
    timeout: float,
    send: Callable[[bytes], meshrdma.Transfer] | None = None,
) -> Any:
    """Return the peer's answer. `send` may attach the request to a transfer."""
    number = secrets.randbits(63)
    payload = msgspec.msgpack.encode((number, request))
    (send(payload) if send else agent.notify(peer, payload, timeout=timeout)).wait()
    while True:  # A late reply to an earlier request may come first.
        try:
            reply = agent.next_notification(timeout=timeout).wait()
        except meshrdma.TransferTimeout:
            raise CommandFailed(f"the other end did not answer within {timeout:g} s") from None
        answered, error, result = msgspec.msgpack.decode(reply.payload, type=_Reply)
        if answered == number and error is not None:
            raise CommandFailed(f"at the other end, {error}")
        if answered == number:
            return result


def start_answering(
    agent: meshrdma.PeerAgent, requests: Any, handle: Callable[[str, Any], object]
) -> None:
    """Answer requests of the type `requests` with `handle(peer, request)`, on another thread.

    That goes on until the agent shuts down.
    """

    def answer(notification: meshrdma.Notification) -> None:
        number, error, result = 0, None, None
        try:
            number, fields = msgspec.msgpack.decode(notification.payload, type=tuple[int, Any])
            result = handle(notification.peer, msgspec.convert(fields, requests))
        except Exception as failure:  # noqa: BLE001 - the other end reports it
            error = summary(failure)
        reply = agent.notify(notification.peer, msgspec.msgpack.encode((number, error, result)))
        # A run that was interrupted is no failure of this end's, which its shutdown would report.
        if (loss := reply.exception()) is not None:
            _log.info("a reply to %r was lost: %s", notification.peer, loss)

    def serve() -> None:
        # The agent's shutdown ends the wait with an error.
        with contextlib.suppress(meshrdma.MeshError):
            while True:
                answer(agent.next_notification().wait())

    threading.Thread(target=serve, name="selftest", daemon=True).start()


def summary(error: Exception) -> str:
    return str(error) if isinstance(error, CommandFailed) else f"{type(error).__name__}: {error}"
