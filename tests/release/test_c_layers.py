"""scripts/check_c_layers.py, which `make lint` runs on csrc/, catches each kind of violation."""

import subprocess
import sys

import pytest

from tests.native.building import ROOT

# Each file with what it includes. It uses every exception that the rules make.
_VALID = {
    "base/list.h": ["<stddef.h>"],
    "base/map.h": ['"base/list.h"'],
    "link/lane.h": ['"base/map.h"'],
    "link/lane.c": ['"link/lane.h"', '"link/peer.h"'],
    "link/peer.h": ['"link/lane.h"'],
    "engine/engine.h": ['"link/peer.h"'],
    "python/api.h": ["<Python.h>"],
    "python/types.h": ['"engine/engine.h"'],
    "transports/rdma/device.h": ["<infiniband/verbs.h>", '"link/lane.h"'],
    "transports/rdma/module.c": ['"python/api.h"', '"transports/rdma/device.h"'],
}


def check(csrc, files):
    for name, headers in files.items():
        (csrc / name).parent.mkdir(parents=True, exist_ok=True)
        (csrc / name).write_text("".join(f"#include {header}\n" for header in headers))
    command = [sys.executable, ROOT / "scripts" / "check_c_layers.py", csrc]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_a_valid_tree_passes(tmp_path):
    assert check(tmp_path, _VALID) == (0, "")


def test_an_empty_tree_fails(tmp_path):
    assert check(tmp_path, {}) == (1, f"{tmp_path} holds no C files\n")


@pytest.mark.parametrize(
    ("file", "header", "complaint"),
    [
        ("plan/plan.c", '"link/peer.h"', "may not include link/peer.h"),
        ("transports/tcp/tcp.c", '"engine/engine.h"', "may not include engine/engine.h"),
        ("transports/tcp/tcp.c", '"transports/rdma/device.h"', "may not include transports/rdma"),
        ("transports/tcp/module.c", '"python/types.h"', "may not include python/types.h"),
        ("transports/tcp/tcp.c", '"python/api.h"', "module*.[ch] may include python/api.h"),
        ("engine/engine.c", "<Python.h>", "module*.[ch] may include Python.h"),
        ("link/peer.c", "<infiniband/verbs.h>", "only transports/rdma/ may include"),
        ("plan/plan.c", '"../link/peer.h"', "by its path from csrc/"),
        ("base/list.c", '"base/map.h"', "circle: base/list -> base/map -> base/list"),
        ("extras/extra.c", "<stddef.h>", "not in the table"),
    ],
)
def test_each_violation_is_reported_once(tmp_path, file, header, complaint):
    status, report = check(tmp_path, _VALID | {file: [header]})
    assert status == 1
    assert complaint in report
    assert len(report.splitlines()) == 1
