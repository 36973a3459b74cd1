"""Writes docs/api.md from the docstrings, so that the page and `help()` say the same."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ctrlplane
import meshrdma
from meshrdma._api.dlslime_forms import FromDlslime

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

SCENE = """\
import asyncio
import os
import queue

import numpy as np

import ctrlplane
import meshrdma
from meshrdma import weights

ctrl = ctrlplane.embedded()
client = ctrlplane.Client(ctrl.url)
agent = meshrdma.start_peer_agent(ctrl.url, "decode")
other = meshrdma.start_peer_agent(ctrl.url, "prefill", labels={"role": "prefill"})

cache = np.arange(12, dtype=np.int32).reshape(3, 4)
other.register_tensor("kv", cache)
weights.publish(other, "policy", {"w": np.eye(2)}, version=1).wait()
"""

_INTRODUCTION = f"""\
# API reference

This page lists every public name of `meshrdma`, `meshrdma.weights` and `ctrlplane`. `make docs`
writes it from the docstrings, so `help()` says the same. Its terms are defined in the
[glossary](architecture.md#glossary). `meshrdma.__version__` is the installed version, as a string.

Each example starts afresh from these two agents, which would usually be in different processes:

```python
{SCENE}```
"""

# These are listed first, in this order. Errors come last, and the rest keep their module's order.
_FIRST = ["start_peer_agent", "start_direct_agent", "start_rank_agent", "PeerAgent"]
_FIRST += ["RemoteTensor", "RemoteTensors"]
_FIRST += ["Transfer", "wait", "publish", "latest", "pull", "open", "unpublish", "embedded"]
_FOR_ASYNCIO = {"Transfer.send", "Transfer.throw", "Transfer.close"}
_WIDTH = 100


def public_names() -> Iterator[tuple[int, str, Any]]:
    """Yield each name with the level of its heading, and the object that it stands for."""
    modules = {"": meshrdma, "weights.": meshrdma.weights, "ctrlplane.": ctrlplane}
    for prefix, module in modules.items():
        members = {name: getattr(module, name) for name in module.__all__}
        for name in sorted(members, key=lambda it: _position(it, members[it])):
            if callable(value := members[name]):
                yield 2, prefix + name, value
            if inspect.isclass(value):
                yield from ((3, f"{prefix}{name}.{key}", it) for key, it in _members(value))


def _position(name: str, value: object) -> int:
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    return _FIRST.index(name) if name in _FIRST else len(_FIRST) + is_error


def attributes_of(kind: type) -> dict[str, Any]:
    """Return what a class defines, and what it inherits from its private bases."""
    bases = [it for it in kind.__bases__ if _is_private(it)]
    own = dict(vars(kind))
    found = {name: it for base in bases for name, it in vars(base).items() if name not in own} | own
    return {name: value for name, value in found.items() if not isinstance(value, FromDlslime)}


def _is_private(kind: type) -> bool:
    packages = (meshrdma, meshrdma.weights, ctrlplane)
    is_ours = kind.__module__.startswith(("meshrdma.", "ctrlplane."))
    return is_ours and not any(kind.__name__ in package.__all__ for package in packages)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, value in attributes_of(kind).items():
        is_public = not name.startswith("_") and f"{kind.__name__}.{name}" not in _FOR_ASYNCIO
        if is_public and (inspect.isroutine(value) or inspect.isdatadescriptor(value)):
            yield name, value


def _signature(name: str, value: Any) -> str:
    if inspect.isdatadescriptor(value):
        returned = getattr(getattr(value, "fget", None), "__annotations__", {}).get("return")
        return name if returned is None else f"{name}: {_type(returned)}"
    if inspect.isclass(value) and value is not ctrlplane.Client:  # Users construct no other.
        bases = [base.__name__ for base in value.__bases__ if issubclass(base, Exception)]
        return f"class {name}({', '.join(bases)})" if bases else f"class {name}"
    signature = inspect.signature(value)
    parts: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.name != "self":
            parts.append(_unqualified(str(parameter)))
    is_silent = signature.return_annotation is signature.empty or inspect.isclass(value)
    result = "" if is_silent else f" -> {_type(signature.return_annotation)}"
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"


def _type(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return _unqualified(text)


def _unqualified(text: str) -> str:
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", text)


def _markdown(docstring: str) -> str:
    """Convert a docstring in Google's style, which ends with an `Example:` section."""
    prose, _, example = docstring.partition("\n\nExample:\n")
    prose = re.sub(r"^(?:Args|Attributes):\n", "", prose, flags=re.MULTILINE)
    prose = re.sub(r"^    (\w+): ", r"- `\1`: ", prose, flags=re.MULTILINE)
    prose = re.sub(r"^ {8}", "  ", prose, flags=re.MULTILINE)
    return f"{prose}\n\n```pycon\n{textwrap.dedent(example)}\n```\n"


def render() -> str:
    names = list(public_names())
    links = (
        f"[`{name}`](#{name.lower().replace('.', '')})" for level, name, _ in names if level == 2
    )
    sections = (
        f"{'#' * level} `{name}`\n\n```text\n{_signature(name, value)}\n```\n\n"
        + _markdown(inspect.cleandoc(value.__doc__))
        for level, name, value in names
    )
    return "\n".join([_INTRODUCTION, ",\n".join(links) + "\n", *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
