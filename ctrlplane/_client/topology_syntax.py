"""Parses a topology into YAML's nodes, and refuses one that is too large to look through."""

import json
from typing import Any

import yaml

from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_JSON_DEPTH

MAX_FILE_BYTES = 2**20
NULL = "tag:yaml.org,2002:null"

# These count an alias as all that it stands for. The largest valid topology has 70,000 nodes.
_MAX_NODES = 100_000
_MAX_CHARACTERS = 2 * 2**20
_MAX_TOKENS = 4 * _MAX_NODES
_MAX_DIRECTIVES = 100  # The parser compares each `%TAG` line with all earlier ones.
_TOO_MANY = f"the limit of {_MAX_NODES:,} keys and values"
# libyaml accepts JSON that is indented with tabs, and PyYAML's own scanner does not.
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Mistake(Exception):
    """A mistake at a place such as "links[0].kind". Nodes that `json` parsed have no mark."""

    def __init__(self, mark: Any, place: str, message: str) -> None:
        where = [f"line {mark.line + 1}" if mark else "", place]
        super().__init__("".join(f", {part}" for part in where if part) + f": {message}")


def parse(content: bytes) -> yaml.Node:
    """Parse a file. YAML covers nearly all of JSON, allows comments and gives line numbers."""
    if len(content) > MAX_FILE_BYTES:
        raise Mistake(None, "", f"it is over the limit of {MAX_FILE_BYTES} bytes for a topology")
    try:
        _check_tokens(content)
        _check_expansion(content)
        nodes: list[yaml.Node] = [n for n in yaml.compose_all(content, _LOADER) if n.tag != NULL]
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for a bad escape.
        raise Mistake(
            None, "", f"this is not YAML or JSON: a bad escape or number ({error})"
        ) from None
    except yaml.YAMLError as error:
        try:
            return _parse_json(content)  # YAML refuses the two escapes that JSON gives an emoji.
        except ValueError:
            raise error from None
    if not nodes:
        raise Mistake(None, "", "it is empty; to declare no links, write `links: []`")
    if len(nodes) > 1:
        raise Mistake(nodes[1].start_mark, "", "a second document; put all rules in one list")
    return nodes[0]


def parse_mapping(name: str, mapping: dict[Any, Any]) -> yaml.Node:
    """Parse a mapping that a program has built. It may hold one list or mapping many times over."""
    found: list[object] = [mapping]
    for value in found:
        if isinstance(value, dict):
            found += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            found += value
        if len(found) > _MAX_NODES:
            raise Mistake(None, "", f"it contains itself, or is over {_TOO_MANY}")
    return _parse_json(json.dumps(plain_json(name, mapping, MAX_FILE_BYTES)))


def _parse_json(content: str | bytes) -> yaml.Node:
    """Parse strict JSON into nodes, keeping numbers as they were typed and any repeated keys."""

    def node_of(value: object) -> yaml.Node:
        if isinstance(value, tuple):
            return yaml.MappingNode("map", [(node_of(key), node_of(item)) for key, item in value])
        if isinstance(value, list):
            return yaml.SequenceNode("seq", [node_of(item) for item in value])
        style = '"' if isinstance(value, str) else None
        return yaml.ScalarNode(NULL if value is None else "str", str(value), style=style)

    as_typed: Any = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), str)
    return node_of(json.loads(content, object_pairs_hook=tuple, **as_typed))


def _check_tokens(content: bytes) -> None:
    """Refuse what would overflow or stall the parser, and `//` and `/*` comments in JSON.

    YAML would take such a comment for part of an unquoted key or value, often without an error.
    """
    depth, directives, is_json, previous = 0, 0, None, ""
    token: Any
    for count, token in enumerate(yaml.scan(content, _LOADER)):
        if count > _MAX_TOKENS:
            raise Mistake(token.start_mark, "", f"it is over {_TOO_MANY}")
        if (directives := directives + (token.id == "<directive>")) > _MAX_DIRECTIVES:
            raise Mistake(token.start_mark, "", f"the limit is {_MAX_DIRECTIVES} `%` directives")
        depth += token.id in ("{", "[", "<block mapping start>", "<block sequence start>")
        depth -= token.id in ("}", "]", "<block end>")
        if depth > MAX_JSON_DEPTH:
            raise Mistake(token.start_mark, "", "it is nested too deeply")
        if token.id == "<scalar>":
            if is_json is None:  # JSON starts with `{"`, unless a comment comes first.
                is_json = (previous, token.style) == ("{", '"') or token.value[:2] in ("//", "/*")
            if is_json and token.plain and ("//" in token.value or "/*" in token.value):
                message = "JSON does not allow `//` or `/*` comments; start a comment with `#`"
                raise Mistake(token.start_mark, "", message)
        elif token.id != "?":  # The scanner puts this token before every key.
            previous = token.id


def _check_expansion(content: bytes) -> None:
    """Add up what the aliases stand for, without expanding any. Each can double the total."""
    nodes = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor
    unclosed: list[tuple[str | None, int, int]] = []  # each anchor, and the totals before its node
    event: Any
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in unclosed):
                message = f"the alias *{event.anchor} is inside the value that it stands for"
                raise Mistake(event.start_mark, "", message)
            more_nodes, more_characters = sizes.get(event.anchor, (1, 0))
            nodes, characters = nodes + more_nodes, characters + more_characters
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = (1, len(event.value))
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = unclosed.pop()
            sizes[anchor] = (nodes - nodes_before, characters - characters_before)
        if nodes > _MAX_NODES or characters > _MAX_CHARACTERS:
            limit = (
                _TOO_MANY if nodes > _MAX_NODES else f"the limit of {_MAX_CHARACTERS:,} characters"
            )
            is_alias = isinstance(event, yaml.AliasEvent)
            cause = f"the alias *{event.anchor} expands it" if is_alias else "it goes"
            raise Mistake(event.start_mark, "", f"{cause} past {limit}")


def syntax_mistake(error: yaml.YAMLError) -> Mistake:
    if not isinstance(error, yaml.MarkedYAMLError):
        return Mistake(None, "", f"{' '.join(str(error).split())}; save it as UTF-8 text")
    message = f"this is not YAML or JSON: {error.problem}"
    if "cannot start any token" in message:
        message += "; indent with spaces and not tabs, and put a ` or an @ in quotes"
    return Mistake(error.problem_mark, "", message)
