"""Converts a user's values, such as a command's arguments, to the JSON that is sent."""

import json
from typing import Any

from ctrlplane._schema.limits import MAX_JSON_DEPTH


def plain_json(what: str, value: object, limit: int, *, nan_as_null: bool = False) -> Any:
    """Return `value` as its receiver will see it. Arrays and tensors become lists or numbers."""
    try:
        text = json.dumps(
            value,
            allow_nan=nan_as_null,
            ensure_ascii=False,
            separators=(",", ":"),
            default=_array_to_list,
        ).encode()
        plain = json.loads(text, parse_constant=lambda _: None)
    except TypeError as error:
        raise TypeError(f"{what} must be JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be JSON: {error}") from None
    if len(text) > limit:
        raise ValueError(
            f"{what} is {len(text)} bytes of JSON, and the limit is {limit}; "
            "move bulk data as a tensor"
        )
    if _is_too_deep(plain):
        raise ValueError(f"{what} is nested more than {MAX_JSON_DEPTH} deep")
    return plain


def _array_to_list(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [
            item for each in containers for item in (each.values() if type(each) is dict else each)
        ]
    return True
