"""Long use leaves descriptors, threads and memory flat."""

import time

import numpy as np
import pytest

from tests.faults.pair import Pair, local_and_tcp
from tests.faults.usage import Usage
from tests.support.waiting import DEADLINE, IN_LAB

# A thread pool may still be filling. At these counts, 40 bytes for each transfer would show.
_SLACK = Usage(descriptors=2, threads=3, mappings=24, private_kib=3072)


def assert_flat(processes, work, count):
    """Do a tenth of the work to warm up, and compare after all of it."""
    work(max(count // 10, 2))
    before = [Usage.of(process.pid) for process in processes]
    work(count)
    deadline = time.monotonic() + DEADLINE / 2
    for process, baseline in zip(processes, before, strict=True):
        while growth := Usage.of(process.pid).growth_over(baseline, _SLACK):
            assert time.monotonic() < deadline, f"{process.alias}: {growth}"
            time.sleep(0.05)


def two_ends(mesh):
    owner, user = mesh.target("owner"), mesh.target("user")
    owner.register("data", 2**16)
    user.run(lambda it: setattr(it, "pair", Pair(it.agent, "owner")))
    return owner, user


@pytest.mark.thorough
def test_readers_that_die_abruptly_leave_nothing_behind(mesh):
    def read_and_keep_reading(it):
        pair = Pair(it.agent, "owner")
        seen = pair.fetch().copy()
        it.pending = pair.submit("read", times=4096)
        return seen

    def come_and_go(count):
        for _ in range(count):
            reader = mesh.target()
            assert np.array_equal(reader.run(read_and_keep_reading), expected)
            reader.kill()

    owner = mesh.target("owner")
    expected = owner.register("data", 2**16, shared=True)
    assert_flat([owner], come_and_go, 3 if IN_LAB else 100)


def test_a_hundred_thousand_transfers_leave_nothing_behind(mesh):
    def transfer(it, count):
        for turn in range(count // 50):
            op = "read" if turn % 2 else "write"
            transfers = [it.pair.submit(op, length=64) for _ in range(48)]
            transfers += [it.pair.scattered(op), it.pair.submit(op, times=8)]
            transfers[0].add_done_callback(lambda transfer: None)
            transfers[-1].cancel()
            transfers[-1].exception(DEADLINE)
            for each in transfers[1:-1]:  # The first is dropped without a wait.
                each.wait(DEADLINE)

    owner, user = two_ends(mesh)
    assert_flat(
        [owner, user],
        lambda count: user.run(transfer, count, timeout=5 * DEADLINE),
        1000 if IN_LAB else 100_000,
    )


def test_ten_thousand_registrations_leave_nothing_behind(mesh):
    """The regions are registered in batches, since each call waits for the control plane."""

    def register(it, names):
        it.agent.empty(names[0], 4096, np.uint8)
        it.agent.register_tensors({name: np.ones(4096, np.uint8) for name in names[1:]})

    def use(it, names):
        batch = [(it.pair.local.name, name, 64 * i, 0, 64) for i, name in enumerate(names)]
        it.agent.read("owner", batch).wait(DEADLINE)

    def cycle(count):
        names = [f"tensor-{index}" for index in range(min(count, 100))]
        for _ in range(count // len(names)):
            owner.run(register, names)  # This ends the registrations of the previous turn.
            user.run(use, names)
        owner.run(lambda it: [it.agent.unregister_memory_region(name) for name in names])

    owner, user = two_ends(mesh)
    assert_flat([owner, user], cycle, 20 if IN_LAB else 10_000)


@local_and_tcp
def test_reconnecting_leaves_nothing_behind(mesh):
    def reconnect(it, count):
        for _ in range(count):
            it.agent.disconnect("owner")
            it.agent.connect_to("owner").wait(DEADLINE)
            it.pair.scattered("read").wait(DEADLINE)

    owner, user = two_ends(mesh)
    assert_flat([owner, user], lambda count: user.run(reconnect, count), 100)
