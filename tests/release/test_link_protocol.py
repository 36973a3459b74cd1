"""Agents that claim one protocol version must mean the same bytes by it."""

import inspect
import subprocess
from pathlib import Path

import msgspec

from meshrdma._transports import shm, tcp
from meshrdma._transports.rdma import rails, transport
from meshrdma._wireup import protocol
from tests.native.building import ROOT

_HERE = Path(__file__).parent


def describe_messages():
    for module in (protocol, shm, transport, rails, tcp):
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, msgspec.Struct) and kind.__module__ == module.__name__:
                yield f"{name}: {', '.join(kind.__struct_fields__)}\n"


def describe_layouts(folder):
    program, flags = folder / "layouts", ["-D_GNU_SOURCE", f"-I{ROOT / 'csrc'}"]
    subprocess.run(["cc", *flags, _HERE / "layouts.c", "-o", program], check=True)
    return subprocess.check_output([program], text=True)


def test_the_formats_are_those_of_their_version(tmp_path):
    frozen = _HERE / "frozen" / f"link-protocol-{protocol.PROTOCOL_VERSION}.txt"
    (found := tmp_path / frozen.name).write_text(
        "".join(describe_messages()) + describe_layouts(tmp_path)
    )
    assert frozen.exists(), f"for a new version, copy {found} to {frozen}"
    assert found.read_text() == frozen.read_text(), "a change needs a new PROTOCOL_VERSION"
