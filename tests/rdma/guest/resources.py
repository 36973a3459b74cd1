"""Counts the verbs objects that exist, according to the kernel."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.waiting import eventually


def count(device):
    """Return the counts of "ctx", "pd", "cq", "qp" and "mr". Some objects are the kernel's own."""
    listing = subprocess.check_output(["rdma", "--json", "resource"])
    (summary,) = [each for each in json.loads(listing) if each["ifname"] == device]
    return {kind: summary[kind] for kind in ("ctx", "pd", "cq", "qp", "mr")}


def await_count(device, expected):
    eventually(lambda: count(device) == expected, f"{device} being back at {expected}")


def verbs_descriptors(pid):
    """Return a process's open devices, event queues and completion channels."""
    files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return [file for file in files if "infiniband" in file]
