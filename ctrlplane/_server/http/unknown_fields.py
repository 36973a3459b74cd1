"""Finds the fields of a request's body that its model does not have, at any depth.

The models themselves accept unknown fields, because they also decode stored values and responses.
The check is derived from a model's types, so that no model has to ask for it. A user's own JSON has
the type `Any` or is a plain mapping, and is not looked into.
"""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec import Raw, inspect

_MOST_QUOTED = 64
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class FieldCheck:
    def __init__(self, model: type) -> None:
        self._info = inspect.type_info(model)
        self._outline = msgspec.json.Decoder(_outline_of(self._info))

    def mistake_in(self, body: bytes) -> str | None:
        """Describe the first unknown field. Any other fault is left to the model's decoder."""
        try:
            self._outline.decode(body)
        except msgspec.ValidationError:
            return next(_mistakes(Raw(body), self._info, "$"), None)
        except _UNREADABLE:
            pass
        return None


def unknown(what: str, name: str, known: Collection[str]) -> str:
    """Return a message about an unknown name, with the nearest known one."""
    name = name[:_MOST_QUOTED]
    if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.5):
        return f"unknown {what} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {what} {name!r}; " + (
        f"choose from {', '.join(known)}" if known else "this takes none"
    )


def _outline_of(info: inspect.Type) -> Any:
    """Return a type that refuses unknown fields, and skips over all values in C."""
    match info:
        case inspect.StructType(array_like=False, tag=None):
            fields = [(f"_{i}", _outline_of(it.type), None) for i, it in enumerate(info.fields)]
            names = {f"_{i}": it.encode_name for i, it in enumerate(info.fields)}
            return msgspec.defstruct(
                info.cls.__name__, fields, rename=names, forbid_unknown_fields=True, gc=False
            )
        case inspect.StructType(array_like=True):  # Its fields have no names in JSON.
            return _outline_of(inspect.TupleType(tuple(field.type for field in info.fields)))
        case inspect.Metadata():
            return _outline_of(info.type)
        case inspect.UnionType():
            if not (options := [it for it in map(_outline_of, info.types) if it is not Raw]):
                return Raw
            if len(info.types) == 2 and info.includes_none:
                return options[0] | None
        case inspect.DictType():
            inner = _outline_of(info.value_type)
            return Raw if inner is Raw else dict[str, inner]  # type: ignore[valid-type]
        case inspect.CollectionType():
            inner = _outline_of(info.item_type)
            return Raw if inner is Raw else list[inner]  # type: ignore[valid-type]
        case inspect.TupleType() if any(_outline_of(it) is not Raw for it in info.item_types):
            pass
        case _ if not hasattr(info, "fields"):
            return Raw
    raise TypeError(f"unknown fields cannot be found in a request that holds {info}")


def _mistakes(value: Raw, info: inspect.Type, place: str) -> Iterator[str]:
    match info:
        case inspect.StructType():
            known = {field.encode_name: field.type for field in info.fields}
            for name, item in _parts(value, dict[str, Raw], {}).items():
                if name in known:
                    yield from _mistakes(item, known[name], f"{place}.{name}")
                else:
                    yield f"at `{place}`, {unknown('field', name, known)}"
        case inspect.Metadata():
            yield from _mistakes(value, info.type, place)
        case inspect.UnionType():
            for option in info.types:
                yield from _mistakes(value, option, place)
        case inspect.DictType():
            for key, item in _parts(value, dict[str, Raw], {}).items():
                yield from _mistakes(item, info.value_type, f"{place}[{key[:_MOST_QUOTED]!r}]")
        case inspect.CollectionType():
            # The model refuses a longer list anyway, and looking through one would take long.
            for index, item in enumerate(_parts(value, list[Raw], [])[: info.max_length]):
                yield from _mistakes(item, info.item_type, f"{place}[{index}]")


def _parts(value: Raw, container: Any, otherwise: Any) -> Any:
    try:
        return msgspec.json.decode(value, type=container)
    except _UNREADABLE:
        return otherwise
