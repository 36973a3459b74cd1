"""One validator for each kind of argument, for both packages.

Each returns the value in its plain form, or raises a TypeError or a ValueError that names it.
"""

import math
import numbers
import operator
import re
from collections.abc import Mapping

from ctrlplane._schema.limits import (
    MAX_LABEL_VALUE_BYTES,
    MAX_LABELS,
    MAX_NAME_BYTES,
    MAX_REGION_NAME_BYTES,
    MAX_TOKEN_BYTES,
)
from ctrlplane._schema.tokens import grant_of, wrong_scope

FOREVER = 1e8  # This is three years in seconds. Timers and sockets overflow on infinity.

# str.isprintable follows the interpreter's Unicode tables, so two hosts could disagree on it.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_SHORT = min(MAX_NAME_BYTES, MAX_REGION_NAME_BYTES)


def check_name(kind: str, value: object) -> str:
    """Return `value` if it can serve as `kind`: "alias", "scope", "region name" and so on."""
    if type(value) is str and 0 < len(value) <= _SHORT and value.isascii() and value.isprintable():
        return value  # Nearly every name is like this, and some calls take only microseconds.
    if not isinstance(value, str):
        raise TypeError(f"{kind} must be a str, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{kind} must not be empty")
    _check_text(
        kind, value, MAX_REGION_NAME_BYTES if kind in ("region name", "topic") else MAX_NAME_BYTES
    )
    return value


def check_labels(labels: object) -> dict[str, str]:
    """Return the labels as text: 3 becomes "3" and True becomes "true". None means no labels."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise TypeError(
            f"labels must be a mapping such as {{'role': 'decode'}}, not {type(labels).__name__}"
        )
    if len(labels) > MAX_LABELS:
        raise ValueError(f"{len(labels)} labels were given; the limit is {MAX_LABELS}")
    return {check_name("label name", key): _label_text(key, value) for key, value in labels.items()}


def check_token(token: object) -> str | None:
    """Return the token, or None for an absent or empty one. No message quotes it."""
    if token is None or token == "":
        return None
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    if _UNPRINTABLE.search(token) or token != token.strip():
        raise ValueError("token must be printable text with no space or newline at either end")
    if len(token.encode()) > MAX_TOKEN_BYTES:
        raise ValueError(f"token is too long; the limit is {MAX_TOKEN_BYTES} bytes")
    grant_of(token)  # It raises for a scoped token that is damaged.
    return token


def check_scope(scope: object, token: str | None) -> str | None:
    """Return the scope that is named, or else the token's. None means that neither has one."""
    named = None if scope is None else check_name("scope", scope)
    if (grant := grant_of(token)) is None:
        return named
    if named not in (None, grant.scope):
        raise ValueError(wrong_scope(grant.scope, str(named)))
    return grant.scope


def check_seconds(
    what: str, value: object, *, allow_zero: bool = True, if_none: float | None = None
) -> float:
    """Return a duration. None is accepted only if `if_none` says what it stands for."""
    if value is None and if_none is not None:
        return if_none
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    seconds = float(value)
    if math.isnan(seconds) or seconds < 0 or (seconds == 0 and not allow_zero):
        least = "zero or more" if allow_zero else "a positive number of"
        raise ValueError(f"{what} must be {least} seconds, but is {value}")
    return min(seconds, FOREVER)


def check_callable(what: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{what} must be callable, not {type(value).__name__}")


def as_integer(what: str, value: object) -> int:
    """Check only the type, for a number whose range the caller explains better."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def check_integer(what: str, value: object, least: int = 0, most: int = 2**63 - 1) -> int:
    number = as_integer(what, value)
    if not least <= number <= most:
        raise ValueError(f"{what} must be between {least} and {most}, but is {number}")
    return number


def _label_text(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, numbers.Real):
        value = str(value)
    if not isinstance(value, str):
        raise TypeError(f"label {key!r} must be a str, number or bool, not {type(value).__name__}")
    _check_text(f"the value of label {key!r}", value, MAX_LABEL_VALUE_BYTES)
    return value


def _check_text(kind: str, text: str, limit: int) -> None:
    if found := _UNPRINTABLE.search(text):
        raise ValueError(f"{kind} must be printable text, but holds {found.group()!r}")
    if (size := len(text.encode())) > limit:
        raise ValueError(f"{kind} ({text[:32]!r}...) is {size} bytes long; the limit is {limit}")
