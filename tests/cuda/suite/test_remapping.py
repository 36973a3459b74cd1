"""GPU memory that is remapped under its registration, as by sleep mode or an elastic cache."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import meshrdma
from meshrdma._testing import Hooks
from tests.cuda import driver
from tests.cuda.suite.support import numbers
from tests.support.waiting import DEADLINE, eventually

OLD, NEW = numbers(50_000, 1), numbers(50_000, 2)
PAGE = driver.MAPPING_BYTES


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


def page_of(value):
    return np.full(PAGE, value, np.uint8)


def paged_cache(pages=3):
    """Return ones in GPU memory, with a row for each mapping."""
    driver.configure(is_remappable=True, has_dma_buf=True)
    return driver.Array(np.ones((pages, PAGE), np.uint8))


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("change", ["remap", "unmap"])
def test_a_change_in_the_middle_ends_the_registration(mesh, change):
    owner, cache = mesh.agent(), paged_cache()
    owner.register_tensor("kv", cache)
    cache.remap(page_of(2), PAGE) if change == "remap" else cache.unmap(PAGE, PAGE)
    eventually(lambda: not Hooks(owner).regions(), "the end of the registration")


def test_a_remapped_middle_never_gives_or_takes_old_bytes(mesh, transport):
    owner, peer, cache = mesh.agent(), mesh.agent(), paged_cache()
    handle = owner.register_tensor("kv", cache)
    peer.register_tensor("host", host := np.zeros((3, 12_000), np.uint8))  # too large to be staged
    remote, hosts = peer.remote(owner.alias, "kv"), owner.remote(peer.alias, "host")
    host_handle = owner.get_handle("host", peer.alias)
    assert remote[:, :8].read().wait(DEADLINE).all()

    with unnoticed_by(owner):
        cache.remap(page_of(2), PAGE)
        assert (remote[::2, :8].read().wait(DEADLINE) == 1).all()
        if transport == "rdma":
            for touching in remote[1, :8], remote[:, -8:], remote[::-1, :8]:
                with pytest.raises(meshrdma.StaleRegion, match="do not use the bytes"):
                    touching.read().wait(DEADLINE)
            with pytest.raises(meshrdma.StaleRegion, match="are lost"):
                peer.write(
                    owner.alias, [("host", "kv", 0, 0, 8), ("host", "kv", 8, PAGE - 7, 8)]
                ).wait(DEADLINE)

        owner.write(peer.alias, [(handle, host_handle, 0, 2 * PAGE, 8)]).wait(DEADLINE)
        assert host[:, 0].tolist() == [1, 0, 0]
        with pytest.raises(meshrdma.StaleRegion, match="other memory"):
            owner.write(peer.alias, [(handle, host_handle, 0, 2 * PAGE - 1, 8)])
        hosts.write(view_of(cache, 0, host.shape, (PAGE, 1))).wait(DEADLINE)
        assert host[1:, 0].tolist() == [2, 1]


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_transfer_fails_if_its_own_memory_is_remapped_while_it_waits(mesh):
    owner, peer, cache = mesh.agent(), mesh.agent(), paged_cache()
    owner.register_tensor("kv", cache)
    peer.register_tensor("host", OLD)
    owner.get_handle("host", peer.alias)
    with unnoticed_by(owner):
        with driver.Stream().held() as stream:
            reading = owner.read(peer.alias, [("kv", "host", PAGE, 0, 8)], stream=stream)
            cache.remap(page_of(2), PAGE)
        with pytest.raises(meshrdma.StaleRegion, match="during the transfer"):
            reading.wait(DEADLINE)


def view_of(cache, offset, shape, strides):
    view = {"data": (cache.address + offset, False), "shape": shape, "strides": strides}
    return SimpleNamespace(__cuda_array_interface__=cache.__cuda_array_interface__ | view)


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_view_is_checked_in_just_the_pages_that_it_touches(mesh):
    owner, peer, cache = mesh.agent(), mesh.agent(), paged_cache(4)
    owner.register_tensor("kv", cache)
    peer.register_tensor("host", np.zeros((2, 200), np.uint8))
    remote = owner.remote(peer.alias, "host")
    touches_the_second_page = {
        (0, (2, 8), (2 * PAGE, 1)): False,
        (PAGE - 8, (2, 8), (PAGE + 8, 1)): False,
        (PAGE - 7, (2, 8), (PAGE + 8, 1)): True,
        (3 * PAGE, (2, 8), (-PAGE, 1)): False,
        (3 * PAGE, (2, 8), (-PAGE - 1, 1)): True,
        (2 * PAGE + 398, (2, 200), (400, -2)): False,  # These two have many pieces in few pages.
        (2 * PAGE + 397, (2, 200), (400, -2)): True,
    }
    with unnoticed_by(owner):
        with driver.Stream().held() as stream:
            writes = {
                view: remote[:, : view[1][1]].write(view_of(cache, *view), stream=stream)
                for view in touches_the_second_page
            }
            cache.remap(page_of(2), PAGE)
        for view, write in writes.items():
            fails = touches_the_second_page[view]
            with pytest.raises(meshrdma.StaleRegion) if fails else contextlib.nullcontext():
                write.wait(DEADLINE)


def test_a_hole_may_be_mapped_after_registering(mesh):
    owner, peer, cache = mesh.agent(), mesh.agent(), paged_cache()
    cache.unmap(PAGE, PAGE)
    owner.register_tensor("kv", cache)
    for value in 2, 3:
        cache.remap(page_of(value), PAGE)
        reading = peer.remote(owner.alias, "kv")[:, 0].read()
        assert (reading.wait(DEADLINE).tolist(), reading.path) == ([1, value, 1], "staged")
    cache.unmap(2 * PAGE, PAGE)
    eventually(lambda: not Hooks(owner).regions(), "the end of the registration")


def test_a_transfer_asks_only_about_the_mappings_that_it_touches(mesh):
    owner, peer, cache = mesh.agent(), mesh.agent(), paged_cache(12)
    owner.register_tensor("kv", cache)
    peer.register_tensor("host", np.zeros(800, np.uint8))
    pieces = [(8 * index, index % 2 * 11 * PAGE + 8 * index, 8) for index in range(100)]
    pull = [("host", "kv", *piece) for piece in pieces]
    push = [("kv", "host", there, here, length) for here, there, length in pieces]
    transfers = lambda: peer.read(owner.alias, pull), lambda: owner.write(peer.alias, push)
    for transfer in transfers:
        transfer().wait(DEADLINE)
    with unnoticed_by(owner):
        for transfer in transfers:
            before = driver.count("pointer_queries")
            transfer().wait(DEADLINE)
            assert driver.count("pointer_queries") - before <= 8  # at most four for each of two
