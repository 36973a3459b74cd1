"""Describes the run, so that a reader can judge the figures: its date, machine and versions."""

import datetime
import os
import platform
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

import psutil

import meshrdma

from .environment import NIXL, OTHER_PEERS, TORCH


def describe(families: Collection[str], rounds: int) -> dict[str, str]:
    versions = [f"meshrdma {meshrdma.__version__}", f"Python {platform.python_version()}"]
    versions += [requirement.replace("==", " ") for requirement in (NIXL, *OTHER_PEERS, TORCH)]
    if "perftest" in families:
        query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}", "perftest"]
        versions.append(subprocess.check_output(query, text=True, timeout=30))
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return {
        "Date": datetime.date.today().isoformat(),
        "Machine": f"{_processor()}, {cores} cores, {memory:.0f} GiB",
        "Kernel": f"Linux {platform.release()}, transparent huge pages: {_huge_page_mode()}",
        "Versions": ", ".join(versions),
        "Figures": f"medians over interleaved rounds ({rounds}), other engines at their best",
    }


def _processor() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def _huge_page_mode() -> str:
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return modes[modes.index("[") + 1 : modes.index("]")]
