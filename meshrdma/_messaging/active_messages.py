"""Letters, as the engine takes them. csrc/link/am.h says how they travel."""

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


def ticket(region: int, nbytes: int) -> ActiveMessage:
    return _core.MESSAGE, region, nbytes, b""


def receipt(region: int, complaint: str = "") -> ActiveMessage:
    payload = complaint.encode()
    return _core.RNDV_FIN, region, len(payload), payload


def recall(region: int) -> ActiveMessage:
    return _core.RNDV_CANCEL, region, 0, b""
