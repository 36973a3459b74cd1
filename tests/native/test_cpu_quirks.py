"""The workarounds of csrc/base/cpu_quirks.h apply to their processors, unless the switch is set."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

_PRINT_QUIRKS = """
import ctypes
from meshrdma import _core
_core.Engine(1, False, 1.0, 1, {}, {}, None)
print(list((ctypes.c_bool * 2).in_dll(ctypes.CDLL(_core.__file__), "mesh_cpu_quirks")))
"""


def start_engine(setting):
    environment = os.environ | {"MESHRDMA_CPU_QUIRKS": setting}
    command = [sys.executable, "-c", _PRINT_QUIRKS]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_by_default_each_workaround_follows_the_processor():
    cpuinfo = Path("/proc/cpuinfo").read_text()
    amd = re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", cpuinfo)
    family = int(amd[1]) if amd else 0
    assert start_engine("").stdout == f"{[family == 0x19, family >= 0x17]}\n"


@pytest.mark.parametrize(("setting", "is_on"), [("0", False), ("1", True)])
def test_the_switch_overrides_the_processor(setting, is_on):
    assert start_engine(setting).stdout == f"{[is_on, is_on]}\n"


def test_an_invalid_setting_is_refused():
    assert "ValueError: MESHRDMA_CPU_QUIRKS must be 0 or 1, not 'off'" in start_engine("off").stderr
