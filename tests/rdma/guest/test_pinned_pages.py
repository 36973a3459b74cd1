"""Pinned pages stay the process's own, and pinning them may take long."""

import mmap
import os

import numpy as np
import pytest

import meshrdma
from meshrdma._testing import Hooks
from tests.rdma.guest.traffic import KIB
from tests.support.pages import map_anew
from tests.support.waiting import DEADLINE, eventually


def test_pages_cannot_be_given_back_or_lost_to_a_fork_while_a_nic_has_them(mesh):
    owner, reader = mesh.agent(), mesh.agent(device="rxe1")
    memory = mmap.mmap(-1, 64 * KIB, mmap.MAP_PRIVATE)
    owner.register_tensor("cache", cache := np.frombuffer(memory, np.uint8))
    remote = reader.remote(owner.alias, "cache")

    with pytest.raises(OSError, match="Invalid argument"):
        memory.madvise(mmap.MADV_DONTNEED)
    held, holder = os.pipe()
    if not (child := os.fork()):
        os.close(holder)
        os._exit(len(os.read(held, 1)))
    cache[:] = 2
    os.close(holder)
    os.close(held)
    os.waitpid(child, 0)
    assert (remote.read().wait(DEADLINE) == 2).all()

    owner.unregister_memory_region("cache")
    memory.madvise(mmap.MADV_DONTNEED)
    assert not cache.any()


def test_mapping_other_pages_in_their_place_ends_the_registration(mesh):
    owner, reader = mesh.agent(), mesh.agent(device="rxe1")
    cache = np.frombuffer(mmap.mmap(-1, 64 * KIB, mmap.MAP_PRIVATE), np.uint8)
    owner.register_tensor("cache", cache)
    old = reader.get_handle("cache", owner.alias)
    landing = reader.register_tensor("landing", np.zeros(8, np.uint8))

    map_anew(cache.ctypes.data + 8 * KIB, 8 * KIB)
    cache[:] = 2

    def is_refused():
        try:
            reader.read(owner.alias, [(landing, old, 0, 0, 8)]).wait(DEADLINE)
        except meshrdma.StaleRegion:
            return True
        return False

    eventually(is_refused, "the end of the registration")
    owner.register_tensor("cache", cache)
    assert (reader.remote(owner.alias, "cache").read().wait(DEADLINE) == 2).all()


def test_a_lookup_waits_for_an_owner_that_pins_for_longer_than_the_timeout(mesh):
    reader, owner = mesh.agent(timeout=3), mesh.agent(device="rxe1")
    owner.connect_to(reader.alias).wait(DEADLINE)
    owner.register_tensor("pool", expected := np.arange(8))
    Hooks(owner).slow_down_pinning(reader.alias, 4)

    assert np.array_equal(reader.remote(owner.alias, "pool").read().wait(DEADLINE), expected)
