"""An agent's settings, and the functions that read and check them."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ctrlplane._schema.arguments import check_integer, check_seconds
from meshrdma import _core

_MOST_DEFAULT_THREADS = 4
_CORES_PER_THREAD = 4
_DEFAULT_UNREAD_MIB = 256


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked arguments with which an agent starts, with defaults from the environment."""

    scope: str
    labels: dict[str, str]
    devices: list[str] | None
    transports: list[str]
    host: str | None
    port: int
    advertise: str | None
    token: str | None = field(repr=False)
    insecure: bool  # Contacts may lead beyond loopback even though there is no token.
    encrypt: bool | None  # None means all links but those over loopback.
    timeout: float
    progress_threads: int
    polls_busily: bool
    unread_bytes: int


def deadline_of(timeout: object) -> float | None:
    """Convert a call's `timeout` to a deadline on the clock of `time.monotonic`."""
    if timeout is None:
        return None
    return time.monotonic() + check_seconds("timeout", timeout)


def check_names(what: str, value: object) -> list[str]:
    """Return the distinct names in a list, or in a string that separates them by commas."""
    if isinstance(value, str):
        value = value.split(",")
    names: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name or a list of names, not {value!r}")
    distinct = list(dict.fromkeys(name.strip() for name in names if name.strip()))
    if not distinct:
        raise ValueError(f"{what} names nothing; leave it out to get the default")
    return distinct


def check_integer_array(what: str, value: object) -> Any:
    """Return a copy of a sequence of integers, as a flat int64 array."""
    import numpy

    array = numpy.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must hold 64-bit or smaller integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{what} must have one dimension, but has shape {array.shape}")
    return numpy.array(array, numpy.int64)


def environment_integer(variable: str, least: int, most: int) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number, but is {text!r}")
    return check_integer(variable, int(text), least, most)


def environment_choice(variable: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    text = os.environ.get(variable, "").strip() or choices[0]
    if text not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}, but is {text!r}")
    return text


def progress_threads() -> int:
    chosen = environment_integer("MESHRDMA_PROGRESS_THREADS", 1, _core.MAX_THREADS)
    return chosen or min(max(_core.usable_cores() // _CORES_PER_THREAD, 1), _MOST_DEFAULT_THREADS)


def uses_gpudirect() -> bool:
    return environment_integer("MESHRDMA_GPUDIRECT", 0, 1) != 0


def polls_busily() -> bool:
    return bool(environment_integer("MESHRDMA_BUSY_POLL", 0, 1))


def check_encrypt(encrypt: object) -> bool | None:
    if encrypt is None:
        chosen = environment_integer("MESHRDMA_ENCRYPT", 0, 1)
        return None if chosen is None else bool(chosen)
    if not isinstance(encrypt, bool):
        raise TypeError(f"encrypt must be a bool or None, not {type(encrypt).__name__}")
    return encrypt


def unread_bytes() -> int:
    return (environment_integer("MESHRDMA_UNREAD_MIB", 2, 2**30) or _DEFAULT_UNREAD_MIB) * 2**20
