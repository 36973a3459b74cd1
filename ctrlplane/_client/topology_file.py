"""Reads a topology from a YAML or JSON file, or from a mapping, and explains any mistake in it.

It works on YAML's nodes and not on loaded values. A node knows its line, and keeps a label such as
`no`, `010` or `1.10` as it was typed, where loading would give False, 8 and 1.1.
"""

import difflib
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, get_args

import msgspec
import yaml

from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_JSON_DEPTH, MAX_RULES
from ctrlplane._schema.topology import Kind, Rule, Topology, TransportName

_MAX_FILE_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"
_CHOICES = {"kind": get_args(Kind), "transport": get_args(TransportName)}
# libyaml accepts JSON that is indented with tabs, and PyYAML's own scanner does not.
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Mistake(Exception):
    """A mistake at a place such as "links[0].kind". Nodes that `json` parsed have no mark."""

    def __init__(self, mark: Any, place: str, message: str) -> None:
        where = [f"line {mark.line + 1}" if mark else "", place]
        super().__init__("".join(f", {part}" for part in where if part) + f": {message}")


def read_topology(source: object) -> Topology:
    """Return the topology in a file or a mapping, or raise a ValueError that names the mistake."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(f"a topology is a file's path or a mapping, not {type(source).__name__}")
    name = "the topology" if isinstance(source, Mapping) else str(source)
    try:
        if isinstance(source, Mapping):
            plain = plain_json(name, dict(source), _MAX_FILE_BYTES)
            return _topology(_parse_json(json.dumps(plain)))
        with open(source, "rb") as file:
            return _topology(_parse(file.read(_MAX_FILE_BYTES + 1)))
    except OSError as error:
        raise ValueError(f"cannot read {name[:200]!r}: {error.strerror}") from error
    except RecursionError:
        raise ValueError(f"{name}: it is nested too deeply") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{name}{_syntax_mistake(error)}") from None
    except _Mistake as mistake:
        raise ValueError(f"{name}{mistake}") from None


def _parse(content: bytes) -> yaml.Node:
    """Parse a file. YAML covers nearly all of JSON, allows comments and gives line numbers."""
    if len(content) > _MAX_FILE_BYTES:
        raise _Mistake(None, "", f"it is over the limit of {_MAX_FILE_BYTES} bytes for a topology")
    try:
        _check_tokens(content)
        nodes: list[yaml.Node] = [n for n in yaml.compose_all(content, _LOADER) if n.tag != _NULL]
    except yaml.YAMLError as error:
        try:
            return _parse_json(content)  # YAML refuses the two escapes that JSON gives an emoji.
        except ValueError:
            raise error from None
    if not nodes:
        raise _Mistake(None, "", "it is empty; to declare no links, write `links: []`")
    if len(nodes) > 1:
        raise _Mistake(nodes[1].start_mark, "", "a second document; put all rules in one list")
    return nodes[0]


def _parse_json(content: str | bytes) -> yaml.Node:
    """Parse strict JSON into nodes, keeping numbers as they were typed and any repeated keys."""

    def node_of(value: object) -> yaml.Node:
        if isinstance(value, tuple):
            return yaml.MappingNode("map", [(node_of(key), node_of(item)) for key, item in value])
        if isinstance(value, list):
            return yaml.SequenceNode("seq", [node_of(item) for item in value])
        style = '"' if isinstance(value, str) else None
        return yaml.ScalarNode(_NULL if value is None else "str", str(value), style=style)

    as_typed: Any = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), str)
    return node_of(json.loads(content, object_pairs_hook=tuple, **as_typed))


def _check_tokens(content: bytes) -> None:
    """Refuse nesting that would overflow libyaml's stack, and `//` and `/*` comments in JSON.

    YAML would take such a comment for part of an unquoted key or value, often without an error.
    """
    depth, is_json, previous = 0, None, ""
    token: Any
    for token in yaml.scan(content, _LOADER):
        depth += token.id in ("{", "[", "<block mapping start>", "<block sequence start>")
        depth -= token.id in ("}", "]", "<block end>")
        if depth > MAX_JSON_DEPTH:
            raise _Mistake(token.start_mark, "", "it is nested too deeply")
        if token.id == "<scalar>":
            if is_json is None:  # JSON starts with `{"`, unless a comment comes first.
                is_json = (previous, token.style) == ("{", '"') or token.value[:2] in ("//", "/*")
            if is_json and token.plain and ("//" in token.value or "/*" in token.value):
                message = "JSON does not allow `//` or `/*` comments; start a comment with `#`"
                raise _Mistake(token.start_mark, "", message)
        elif token.id != "?":  # The scanner puts this token before every key.
            previous = token.id


def _syntax_mistake(error: yaml.YAMLError) -> _Mistake:
    if not isinstance(error, yaml.MarkedYAMLError):
        return _Mistake(None, "", f"{' '.join(str(error).split())}; save it as UTF-8 text")
    message = f"this is not YAML or JSON: {error.problem}"
    if "cannot start any token" in message:
        message += "; indent with spaces and not tabs, and put a ` or an @ in quotes"
    return _Mistake(error.problem_mark, "", message)


def _topology(root: yaml.Node) -> Topology:
    if (links := _fields(root, "", ["links"]).get("links")) is None:
        raise _Mistake(root.start_mark, "", "`links` is missing; `links: []` declares none")
    if not isinstance(links, yaml.SequenceNode):
        hint = "each starting with `- kind:`; `links: []` declares none"
        raise _Mistake(links.start_mark, "links", f"expected a list of rules, {hint}")
    if len(links.value) > MAX_RULES:
        raise _Mistake(links.start_mark, "links", f"the limit is {MAX_RULES} rules")
    return Topology([_rule(node, f"links[{index}]") for index, node in enumerate(links.value)])


def _rule(node: yaml.Node, place: str) -> Rule:
    values: dict[str, object] = {}
    for name, value in _fields(node, place, Rule.__struct_fields__).items():
        where = f"{place}.{name}"
        if name in ("select", "to"):
            values[name] = _labels(value, where)
        elif value.tag != _NULL and name in _CHOICES:
            values[name] = _choice(value, where, name, _CHOICES[name])
        elif value.tag != _NULL:
            values[name] = int(text) if (text := _text(value, where)).isdecimal() else text
    if "kind" not in values:
        hint = f"choose from {', '.join(_CHOICES['kind'])}"
        raise _Mistake(node.start_mark, place, f"`kind` is missing; {hint}")
    try:
        return msgspec.convert(values, Rule, strict=False)
    except msgspec.ValidationError as error:
        raise _Mistake(node.start_mark, place, str(error)) from None


def _labels(node: yaml.Node, place: str) -> dict[str, str]:
    labels = {}
    for name, (key, value) in _entries(node, place, "labels, like {role: decode}").items():
        if value.tag == _NULL:
            hint = f"write `{name.replace(':', ': ', 1)}`" if ":" in name else "give it one"
            raise _Mistake(key.start_mark, place, f"the label {name!r} has no value; {hint}")
        text = _text(value, f"{place}.{name}")
        is_bool = not value.style and text.lower() in ("true", "false")
        labels[name] = text.lower() if is_bool else text
    return labels


def _fields(node: yaml.Node, place: str, names: Collection[str]) -> dict[str, yaml.Node]:
    """Return a mapping's values by key. Each key must be some spelling of one of `names`."""
    fields = {}
    for key, value in _entries(node, place, f"the keys {', '.join(names)}").values():
        if (name := _choice(key, place, "key", names)) in fields:
            raise _Mistake(key.start_mark, place, f"{name!r} is given twice")
        fields[name] = value
    return fields


def _entries(node: yaml.Node, place: str, expected: str) -> dict[str, tuple[Any, Any]]:
    """Return the key and value nodes of a mapping, by the key's text, with `<<` keys merged."""
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node.start_mark, place, f"expected {expected}")
    _Merger().flatten_mapping(node)
    return {key.value: (key, value) for key, value in node.value}


class _Merger(yaml.constructor.SafeConstructor):
    """Merges `<<` keys as PyYAML does, but refuses a repeated key where PyYAML keeps the last."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        seen = set()
        for key, _ in node.value:
            if (name := _text(key, "")) in seen and not key.tag.endswith(":merge"):
                raise _Mistake(key.start_mark, "", f"{name!r} is given twice")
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
    raise _Mistake(node.start_mark, place, f"unknown {what} {text!r}; {hint}")


def _text(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(node.start_mark, place, "expected one value, not a list or a mapping")
    return str(node.value)
