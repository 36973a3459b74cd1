"""Agents that claim one protocol version must mean the same bytes by it.

The link protocol is internal and may change freely, but each change needs a new version number, so
that agents of two releases refuse each other and do not misread each other.
"""

import hashlib
import importlib
import inspect
import pkgutil
import re
import subprocess
from pathlib import Path

import msgspec

from meshrdma import _transports, _wireup
from meshrdma._wireup.protocol import PROTOCOL_VERSION
from tests.native.building import ROOT

_KNOWN = (4, "a26e7d3e4249f147")


def message_schemas():
    modules = [
        importlib.import_module(found.name)
        for package in (_wireup, _transports)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if not found.name.rpartition(".")[2].startswith("_")
    ]
    kinds = {
        kind
        for module in modules
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, msgspec.Struct) and kind.__module__ == module.__name__
    }
    assert len(kinds) > 10
    return sorted(_describe(msgspec.inspect.type_info(kind)) for kind in kinds)


def _describe(kind):
    """Return what decides a value's bytes: tags, field names and types, but no class's name."""
    if isinstance(kind, msgspec.inspect.StructType):
        fields = ", ".join(f"{it.encode_name}: {_describe(it.type)}" for it in kind.fields)
        return f"{kind.tag}({fields})"
    parts = [getattr(kind, name, None) for name in ("key_type", "value_type", "item_type")]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    return f"{type(kind).__name__}[{', '.join(_describe(it) for it in parts if it is not None)}]"


def layout_numbers(folder):
    program, flags = folder / "layouts", ["-D_GNU_SOURCE", f"-I{ROOT / 'csrc'}"]
    source = Path(__file__).with_name("layouts.c")
    subprocess.run(["cc", *flags, source, "-o", program], check=True)
    return re.findall(r" (\d+)\b", subprocess.check_output([program], text=True))


def test_a_change_to_the_formats_comes_with_a_new_version(tmp_path):
    formats = repr([message_schemas(), layout_numbers(tmp_path)])
    found = PROTOCOL_VERSION, hashlib.sha256(formats.encode()).hexdigest()[:16]
    assert found == _KNOWN, "raise PROTOCOL_VERSION once in a release, and update _KNOWN"
