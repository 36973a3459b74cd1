"""Builds active messages in the form that the engine takes.

An active message is a small payload that travels in order on a link's control socket. It is a
notification, an immediate, a `send` message, or a step of the rendezvous protocol. csrc/link/am.h
describes the header and the flow control.
"""

from typing import Any

from ctrlplane._schema.arguments import check_integer
from meshrdma import _core

ActiveMessage = tuple[int, int, int, bytes | memoryview]  # kind, number, size, payload


def notification(payload: Any) -> ActiveMessage:
    if not isinstance(payload, bytes | bytearray | memoryview):
        raise TypeError(f"a notification is bytes, not {type(payload).__name__}; encode it first")
    payload = bytes(payload)
    if len(payload) > _core.MAX_PAYLOAD:
        raise ValueError(
            f"the notification has {len(payload)} bytes, and the limit is {_core.MAX_PAYLOAD}; "
            "use send for more"
        )
    return _core.NOTIFICATION, 0, len(payload), payload


def immediate(value: int) -> ActiveMessage:
    return _core.IMMEDIATE, check_integer("imm_data", value, -(2**31), 2**32 - 1), 0, b""


def message(payload: memoryview) -> ActiveMessage:
    return _core.MESSAGE, 0, len(payload), payload


def rts(region: int, nbytes: int) -> ActiveMessage:
    """Ready to send: a message of `nbytes` waits in `region`, for the receiver to read."""
    return _core.MESSAGE, region, nbytes, b""


def fin(region: int, failure: str = "") -> ActiveMessage:
    """The receiver has read the message in `region`, or `failure` says why it could not."""
    payload = failure.encode()
    return _core.RNDV_FIN, region, len(payload), payload


def rendezvous_cancel(region: int) -> ActiveMessage:
    """The sender has withdrawn the message in `region`, so its RTS is void."""
    return _core.RNDV_CANCEL, region, 0, b""
