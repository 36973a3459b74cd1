"""Registering runs on the caller's thread, beside other threads, signal handlers and peers."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ctrlplane
from ctrlplane._client.membership import Membership
from meshrdma import RegionNotFound, StaleRegion
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE, eventually


def interrupted_at(step, call):
    """Raise KeyboardInterrupt at that call or return within the registry. Return whether it did."""
    steps = itertools.count()

    def profile(frame, event, argument):
        # A signal handler runs after a call into C, and never just before one.
        is_inside = frame.f_code.co_filename.endswith(("registry.py", "listing.py"))
        if is_inside and event != "c_call" and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@contextlib.contextmanager
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("action", ["add", "replace", "unregister"])
def test_an_interrupt_at_any_point_leaves_the_call_done_or_undone(owner, reader, action, is_shared):
    def seen():
        with contextlib.suppress(RegionNotFound, StaleRegion):
            return reader.remote("owner", "w").read().wait(DEADLINE).tolist()

    old, new = np.full(1, 1), np.full(2, 2)
    for step in itertools.count():
        if action != "add":
            owner.register_tensor("w", old)
        if is_shared:
            seen()
        reader.list_mem_keys("owner")
        was_interrupted = interrupted_at(
            step,
            lambda: (
                owner.unregister_memory_region("w")
                if action == "unregister"
                else owner.register_tensor("w", new)
            ),
        )
        regions = owner.get_resource()["regions"]
        assert reader.get_resource("owner")["regions"] == regions
        eventually(lambda it=regions: len(Hooks(owner).regions()) == len(it), "the release")
        assert seen() == {0: None, 8: [1], 16: [2, 2]}[owner.stats()["registered_bytes"]]
        if regions:
            owner.unregister_memory_region("w")
        if not was_interrupted:
            break
    assert step > 10


def test_threads_replace_one_name_while_a_peer_reads_it(owner, reader):
    is_over = threading.Event()

    def replace():
        while not is_over.is_set():
            array = np.ones(64, np.uint8)
            owner.register_tensor("contested", array)
            owner.register_tensor(mine := f"mine-{threading.get_ident()}", np.ones(1))
            owner.unregister_memory_region(mine)
            is_over.wait(0.0005)  # A lookup needs a registration that lasts for a moment.

    owner.register_tensor("contested", np.ones(64, np.uint8))
    with frequent_switches(), ThreadPoolExecutor(3) as pool:
        replacing = [pool.submit(replace) for _ in range(3)]
        try:
            for _ in range(300):
                with contextlib.suppress(StaleRegion):  # The name itself is never missing.
                    assert reader.remote("owner", "contested").read().wait(DEADLINE).all()
        finally:
            is_over.set()
    for each in replacing:
        each.result()
    assert [it.name for it in Hooks(owner).regions()] == reader.list_mem_keys("owner")
    assert owner.stats()["registered_bytes"] == 64


def test_registering_needs_neither_the_event_loop_nor_the_control_plane(owner):
    is_free = threading.Event()
    Hooks(owner).post_to_event_loop(lambda: is_free.wait(DEADLINE))
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(owner.register_tensor, "brief", np.ones(1)).result(DEADLINE / 2)
            thread.submit(owner.unregister_memory_region, "brief").result(DEADLINE / 2)
    finally:
        is_free.set()
    assert not Hooks(owner).regions()


def test_regions_reach_the_control_plane_unasked_except_for_brief_ones(mesh, monkeypatch):
    sent, update = set(), Membership.update

    def spy(self, changes):
        sent.update(changes.regions)
        update(self, changes)

    agent, is_free = mesh.agent("owner"), threading.Event()
    monkeypatch.setattr(Membership, "update", spy)
    Hooks(agent).post_to_event_loop(lambda: is_free.wait(DEADLINE))
    agent.register_tensors({"brief": np.ones(1), "lasting": np.ones(1)})
    agent.unregister_memory_region("brief")
    is_free.set()
    with ctrlplane.Client(mesh.url, mesh.scope) as client:
        eventually(lambda: client.get_resource("owner")["memory_keys"] == ["lasting"], "listing")
        assert sent & {"brief", "lasting"} == {"lasting"}
        agent.register_tensor("announced", np.ones(1))
        agent.announce("ready", True)
        assert client.get_resource("owner")["memory_keys"] == ["announced", "lasting"]


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_peer_lists_a_region_at_once_and_makes_no_link_for_that(mesh, is_linked):
    owner, lister = mesh.agent("owner"), mesh.agent("lister")
    if is_linked:
        lister.connect_to("owner").wait(DEADLINE)
    for name in "abcdefgh":
        owner.register_tensor(name, np.ones(1))
        assert lister.list_mem_keys("owner")[-1] == name
    assert bool(lister.get_connections()) == bool(owner.get_connections()) == is_linked
