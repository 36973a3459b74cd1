"""Reads a topology as people write it, or says where it is wrong.

It works on YAML's nodes and not on loaded values: those know their line, and keep a label such as
`no`, `010` or `1.10` as it was typed.
"""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml

from ctrlplane._schema.arguments import check_labels
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_QP_NUM, MAX_RULES
from ctrlplane._schema.topology import Kind, Rule, Topology, TransportName

_MAX_FILE_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
# In YAML a bare value may start with a slash, so comments are sought only in what starts as JSON.
_JSON_START = re.compile(r'\s*(\{\s*)?(//|/\*)|\s*\{\s*"')
_COMMENT_OR_TEXT = re.compile(r"""(?P<comment>/[/*])|"(\\.|[^"\\\n])*"?|'[^'\n]*'?|#.*""")

_Fields = dict[str, tuple[yaml.Node, yaml.Node]]  # the key's node and the value's


def read_topology(source: object) -> Topology:
    if isinstance(source, Mapping):
        plain = plain_json("the topology", dict(source), _MAX_FILE_BYTES)
        return _Reader(None).topology(json.dumps(plain))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a topology is a file's path or a mapping, not {type(source).__name__}")
    path = Path(source)
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {str(path)[:200]!r}: {error.strerror}") from error
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_FILE_BYTES} bytes for a topology")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8; save it as that") from None
    return _Reader(path).topology(text)


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self._path = path

    def topology(self, text: str) -> Topology:
        try:
            root = self._document(text)
            fields = self._known(root, "", ["links"])
            if "links" not in fields:
                raise self._mistake(root, "", "`links` is missing; `links: []` declares none")
            _, links = fields["links"]
            if not isinstance(links, yaml.SequenceNode):
                hint = "each starting with `- kind:`; `links: []` declares none"
                raise self._mistake(links, "links", f"expected a list of rules, {hint}")
            if len(links.value) > MAX_RULES:
                raise self._mistake(links, "links", f"the limit is {MAX_RULES} rules")
            return Topology([self._rule(node, f"links[{i}]") for i, node in enumerate(links.value)])
        except RecursionError:
            raise self._mistake(None, "", "it is nested too deeply, or within itself") from None

    def _document(self, text: str) -> yaml.Node:
        self._refuse_json_comments(text)
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
        try:
            documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
            raise ValueError(
                f"{self._path}, line {line}: this is not YAML or JSON: {error.problem}{hint}"
            ) from None
        except yaml.YAMLError as error:
            raise self._mistake(None, "", str(error).splitlines()[0]) from None
        documents = [node for node in documents if node.tag != _NULL]
        if not documents:
            raise self._mistake(None, "", "it is empty; to declare no links, write `links: []`")
        if len(documents) > 1:
            raise self._mistake(documents[1], "", "a second document; put all rules in one list")
        root: yaml.Node = documents[0]
        return root

    def _refuse_json_comments(self, text: str) -> None:
        """YAML would take one for part of a key or a value, and not always fail."""
        for found in _COMMENT_OR_TEXT.finditer(text) if _JSON_START.match(text) else ():
            if found["comment"]:
                line = text.count("\n", 0, found.start()) + 1
                raise ValueError(
                    f"{self._path}, line {line}: `{found['comment']}` starts a comment, which JSON "
                    "does not allow; remove it, or write it after a `#`"
                )

    def _rule(self, node: yaml.Node, place: str) -> Rule:
        fields = self._known(node, place, Rule.__struct_fields__)
        if "kind" not in fields:
            raise self._mistake(node, place, f"`kind` is missing; {_options(get_args(Kind))}")
        values: dict[str, Any] = {}
        for name, (_, value) in fields.items():
            where = f"{place}.{name}"
            if name == "kind":
                values[name] = self._choice(value, where, "kind", get_args(Kind))
            elif name in ("select", "to"):
                values[name] = self._labels(value, where)
            elif value.tag == _NULL:
                continue
            elif name == "transport":
                values[name] = self._choice(value, where, "transport", get_args(TransportName))
            else:
                values[name] = self._qp_num(value, where)
        rule = Rule(**values)
        if flaw := rule.flaw():
            raise self._mistake(node, place, flaw)
        return rule

    def _labels(self, node: yaml.Node, place: str) -> dict[str, str]:
        labels = {}
        for name, (key, value) in self._fields(node, place, "labels, like {role: decode}").items():
            if value.tag == _NULL:
                hint = f"write `{name.replace(':', ': ', 1)}`" if ":" in name else "give it one"
                raise self._mistake(key, place, f"the label {name!r} has no value; {hint}")
            text = self._text(value, f"{place}.{name}")
            is_bare = isinstance(value, yaml.ScalarNode) and not value.style
            labels[name] = text.lower() if is_bare and text.lower() in ("true", "false") else text
        try:
            return check_labels(labels)
        except ValueError as error:
            raise self._mistake(node, place, str(error)) from None

    def _qp_num(self, node: yaml.Node, place: str) -> int:
        text = self._text(node, place).strip()
        if not (whole := re.fullmatch(r"([0-9]{1,9})(\.0*)?", text)) or not (
            1 <= int(whole[1]) <= MAX_QP_NUM
        ):
            raise self._mistake(node, place, f"expected 1 to {MAX_QP_NUM}, not {text!r}")
        return int(whole[1])

    def _known(self, node: yaml.Node, place: str, names: Iterable[str]) -> _Fields:
        known: _Fields = {}
        for key, value in self._fields(node, place, f"the keys {', '.join(names)}").values():
            if (name := self._choice(key, place, "key", names)) in known:
                raise self._mistake(key, place, f"{name!r} is given twice")
            known[name] = (key, value)
        return known

    def _fields(self, node: yaml.Node, place: str, expected: str) -> _Fields:
        if not isinstance(node, yaml.MappingNode):
            raise self._mistake(node, place, f"expected {expected}")
        merged: _Fields = {}
        own: _Fields = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._fields(source, place, expected) | merged
            elif (name := self._text(key, place)) in own:
                raise self._mistake(key, place, f"{name!r} is given twice")
            else:
                own[name] = (key, value)
        return merged | own

    def _choice(self, node: yaml.Node, place: str, what: str, options: Iterable[str]) -> str:
        text = self._text(node, place)
        by_ams = {_ams(option): option for option in options}
        if (found := by_ams.get(_ams(text))) is not None:
            return found
        close = difflib.get_close_matches(_ams(text), by_ams, 1, cutoff=0.5)
        hint = f"did you mean {by_ams[close[0]]!r}?" if close else _options(options)
        raise self._mistake(node, place, f"unknown {what} {text!r}; {hint}")

    def _text(self, node: yaml.Node, place: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._mistake(node, place, "expected one value, not a list or a mapping")
        # JSON writes a rare character as two escapes, which YAML leaves apart.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _mistake(self, node: yaml.Node | None, place: str, message: str) -> ValueError:
        where = [str(self._path or "the topology")]
        if self._path and node:
            where.append(f"line {node.start_mark.line + 1}")
        return ValueError(f"{', '.join([*where, place] if place else where)}: {message}")


def _ams(text: str) -> str:
    return re.sub(r"[-_\s]", "", text.casefold())


def _options(options: Iterable[str]) -> str:
    return f"choose from {', '.join(options)}"
