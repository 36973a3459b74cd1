"""What an agent leaves behind goes at once, and does not wait for Python's cycle collector."""

import gc
from pathlib import Path

import numpy as np

import meshrdma
from tests.support.waiting import DEADLINE, eventually


def test_a_link_that_made_a_lookup_is_freed_with_its_agent():
    def guards():
        return Path("/proc/self/maps").read_text().count("meshrdma-guard")

    def use_a_link():
        with meshrdma.start_direct_agent() as owner, meshrdma.start_direct_agent() as reader:
            owner.register_tensor("x", np.ones(8))
            alias = reader.connect_to(owner.contact).wait(DEADLINE).peer_alias
            reader.remote(alias, "x").read().wait(DEADLINE)
            assert guards() > before

    gc.collect()
    gc.disable()
    try:
        before = guards()
        use_a_link()
        eventually(lambda: guards() <= before, "the end of the link's mappings")
    finally:
        gc.enable()
