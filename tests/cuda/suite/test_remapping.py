"""GPU memory that is remapped under its registration, as by vLLM's sleep mode."""

import contextlib
import threading

import numpy as np
import pytest

import meshrdma
from meshrdma._testing import Hooks
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE, eventually

OLD, NEW = numbers(50_000, 1), numbers(50_000, 2)


@contextlib.contextmanager
def unnoticed_by(agent):
    """Keep an agent's event loop from finding out about a remap."""
    has_stopped, may_go_on = threading.Event(), threading.Event()
    Hooks(agent).post_to_event_loop(lambda: (has_stopped.set(), may_go_on.wait(DEADLINE)))
    assert has_stopped.wait(DEADLINE)
    try:
        yield
    finally:
        may_go_on.set()


def test_remapped_memory_never_gives_or_takes_old_bytes(mesh, transport):
    driver.configure(is_remappable=True, has_dma_buf=True)
    owner, reader, cache = mesh.agent(), mesh.agent(), driver.Array(OLD)
    handle = owner.register_tensor("kv", cache)
    reader.register_tensor("new", NEW.copy())
    remote, source = reader.remote(owner.alias, "kv"), owner.remote(reader.alias, "new")
    source_handle = owner.get_handle("new", reader.alias)
    reading = remote.read()
    assert np.array_equal(reading.wait(DEADLINE), OLD)
    assert reading.path == ("dma-buf" if transport == "rdma" else "staged")

    with unnoticed_by(owner):
        cache.remap(NEW)
        if transport == "rdma":
            with pytest.raises(meshrdma.StaleRegion, match="do not use the bytes"):
                remote.read().wait(DEADLINE)
            with pytest.raises(meshrdma.StaleRegion, match="are lost"):
                remote.write(OLD).wait(DEADLINE)
        else:
            assert np.array_equal(remote.read().wait(DEADLINE), NEW)
        with pytest.raises(meshrdma.StaleRegion, match="other memory"):
            owner.read(reader.alias, [(handle, source_handle, 0, 0, 8)])
        cache.remap(OLD * 0)
        source.read(cache).wait(DEADLINE)
        assert np.array_equal(driver.download(cache), NEW)

    eventually(lambda: not Hooks(owner).regions(), "the end of the registration")
    with pytest.raises(meshrdma.RegionNotFound, match="other memory"):
        reader.remote(owner.alias, "kv")
    owner.register_tensor("kv", cache)
    assert np.array_equal(reader.remote(owner.alias, "kv").read().wait(DEADLINE), NEW)


def test_unmapping_ends_the_registration_so_that_the_memory_is_freed(mesh):
    driver.configure(is_remappable=True, has_dma_buf=True)
    owner, cache, awake = mesh.agent(), driver.Array(OLD), driver.Array(OLD)
    owner.register_tensors({"kv": cache, "awake": awake})
    cache.unmap()
    eventually(lambda: len(Hooks(owner).regions()) == 1, "the end of the registration")
    assert Hooks(owner).region("awake")
