"""Reads a topology from a YAML or JSON file, or from a mapping, and explains any mistake in it.

It works on YAML's nodes and not on loaded values. A node knows its line, and keeps a label such as
`no`, `010` or `1.10` as it was typed, where loading would give False, 8 and 1.1.
"""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

import msgspec
import yaml

from ctrlplane._client.topology_syntax import (
    MAX_FILE_BYTES,
    NULL,
    Mistake,
    parse,
    parse_mapping,
    syntax_mistake,
)
from ctrlplane._schema.limits import MAX_RULES, MAX_VALUE_BYTES
from ctrlplane._schema.topology import Kind, Rule, Topology, TransportName

_MOST_QUOTED = 200
_CHOICES = {"kind": get_args(Kind), "transport": get_args(TransportName)}


def read_topology(source: object) -> Topology:
    """Return the topology in a file or a mapping, or raise a ValueError that names the mistake."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(f"a topology is a file's path or a mapping, not {type(source).__name__}")
    name = "the topology" if isinstance(source, Mapping) else str(source)
    try:
        if isinstance(source, Mapping):
            return _topology(parse_mapping(name, dict(source)))
        with open(source, "rb") as file:
            return _topology(parse(file.read(MAX_FILE_BYTES + 1)))
    except OSError as error:
        raise ValueError(f"cannot read {name[:200]!r}: {error.strerror}") from error
    except RecursionError:
        raise ValueError(f"{name}: it is nested too deeply") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{name}{syntax_mistake(error)}") from None
    except Mistake as mistake:
        raise ValueError(f"{name}{mistake}") from None


def _topology(root: yaml.Node) -> Topology:
    if (links := _fields(root, "", ["links"]).get("links")) is None:
        raise Mistake(root.start_mark, "", "`links` is missing; `links: []` declares none")
    if not isinstance(links, yaml.SequenceNode):
        hint = "each starting with `- kind:`; `links: []` declares none"
        raise Mistake(links.start_mark, "links", f"expected a list of rules, {hint}")
    if len(links.value) > MAX_RULES:
        raise Mistake(links.start_mark, "links", f"the limit is {MAX_RULES} rules")
    topology = Topology([_rule(node, f"links[{index}]") for index, node in enumerate(links.value)])
    if (size := len(msgspec.json.encode(topology))) > MAX_VALUE_BYTES:
        raise Mistake(None, "", f"it is {size} bytes of JSON, and the limit is {MAX_VALUE_BYTES}")
    return topology


def _rule(node: yaml.Node, place: str) -> Rule:
    values: dict[str, object] = {}
    for name, value in _fields(node, place, Rule.__struct_fields__).items():
        where = f"{place}.{name}"
        if name in ("select", "to"):
            values[name] = _labels(value, where)
        elif value.tag != NULL and name in _CHOICES:
            values[name] = _choice(value, where, name, _CHOICES[name])
        elif value.tag != NULL:
            text = _text(value, where)
            values[name] = int(text) if text.isdecimal() and len(text) < _MOST_QUOTED else text
    if "kind" not in values:
        hint = f"choose from {', '.join(_CHOICES['kind'])}"
        raise Mistake(node.start_mark, place, f"`kind` is missing; {hint}")
    try:
        return msgspec.convert(values, Rule, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Mistake(node.start_mark, place, str(error)) from None


def _labels(node: yaml.Node, place: str) -> dict[str, str]:
    labels = {}
    for name, (key, value) in _entries(node, place, "labels, like {role: decode}").items():
        if value.tag == NULL:
            hint = f"write `{name.replace(':', ': ', 1)}`" if ":" in name else "give it one"
            raise Mistake(key.start_mark, place, f"the label {name!r} has no value; {hint}")
        text = _text(value, f"{place}.{name}")
        is_bool = not value.style and text.lower() in ("true", "false")
        labels[name] = text.lower() if is_bool else text
    return labels


def _fields(node: yaml.Node, place: str, names: Collection[str]) -> dict[str, yaml.Node]:
    """Return a mapping's values by key. Each key must be some spelling of one of `names`."""
    fields = {}
    for key, value in _entries(node, place, f"the keys {', '.join(names)}").values():
        if (name := _choice(key, place, "key", names)) in fields:
            raise Mistake(key.start_mark, place, f"{name!r} is given twice")
        fields[name] = value
    return fields


def _entries(node: yaml.Node, place: str, expected: str) -> dict[str, tuple[Any, Any]]:
    """Return the key and value nodes of a mapping, by the key's text, with `<<` keys merged."""
    if not isinstance(node, yaml.MappingNode):
        raise Mistake(node.start_mark, place, f"expected {expected}")
    _Merger().flatten_mapping(node)
    return {key.value: (key, value) for key, value in node.value}


class _Merger(yaml.constructor.SafeConstructor):
    """Merges `<<` keys as PyYAML does, but refuses a repeated key where PyYAML keeps the last."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if (name := _text(key, "")) in seen and not key.tag.endswith(":merge"):
                raise Mistake(key.start_mark, "", f"{name!r} is given twice")
            seen.add(name)
        super().flatten_mapping(node)
        # A key may override a merged one. Keep only the winner, as the node may be used again.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def _choice(node: yaml.Node, place: str, what: str, options: Collection[str]) -> str:
    """Return the option that the node spells, ignoring case, `-`, `_` and spaces."""
    text = _text(node, place)
    typed, *folded = (re.sub(r"[-_\s]", "", each.casefold()) for each in (text, *options))
    known = dict(zip(folded, options, strict=True))
    if typed in known:
        return known[typed]
    close = difflib.get_close_matches(typed, known, 1, cutoff=0.5)
    hint = f"did you mean {known[close[0]]!r}?" if close else f"choose from {', '.join(options)}"
    raise Mistake(node.start_mark, place, f"unknown {what} {text[:_MOST_QUOTED]!r}; {hint}")


def _text(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise Mistake(node.start_mark, place, "expected one value, not a list or a mapping")
    return str(node.value)
