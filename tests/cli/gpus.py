"""Gives the child processes of a command the stand-in driver, as if the host had GPUs."""

import os

from tests.cuda import building
from tests.native.building import ROOT

_START = """
import os

def start_driver():
    from tests.cuda import driver
    driver.configure(has_dma_buf=True)

os.register_at_fork(after_in_child=start_driver)
"""


def variables(folder):
    building.stand_in()  # Otherwise the first child would have to build it within its deadline.
    (folder / "sitecustomize.py").write_text(_START)
    paths = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "MESHRDMA_TEST_CUDA": "stand-in"}
