"""Gives the child processes of a command the stand-in driver, as if the host had GPUs."""

import os

from tests.cuda import building

_START = """
import ctypes, os
os.register_at_fork(after_in_child=lambda: ctypes.CDLL({path!r}, ctypes.RTLD_GLOBAL).cuInit(0))
"""


def variables(folder):
    (folder / "sitecustomize.py").write_text(_START.format(path=str(building.stand_in())))
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
