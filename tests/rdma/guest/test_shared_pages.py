"""A NIC never keeps pages that anybody with their file can replace."""

import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import meshrdma
from meshrdma import _core
from tests.rdma import shim
from tests.rdma.guest.traffic import KIB, MIB
from tests.support.mesh import random_bytes
from tests.support.pages import map_anew
from tests.support.waiting import DEADLINE

_SIZE = 40 * KIB  # This is too large for the bounce buffer.
_MAP_HUGETLB = 0x40000
_MELLANOX = 0x02C9


def _pinned_kib():
    return int(Path("/proc/self/status").read_text().split("VmPin:")[1].split()[0])


def _truncated(file):
    def replace():
        os.ftruncate(file.fileno(), 0)
        os.ftruncate(file.fileno(), _SIZE)

    return mmap.mmap(file.fileno(), _SIZE), replace


def _truncated_under_a_private_mapping(file):
    return mmap.mmap(file.fileno(), _SIZE, mmap.MAP_PRIVATE), _truncated(file)[1]


def _punched(file):
    return mmap.mmap(file.fileno(), _SIZE), lambda: _core.punch_hole(
        file.fileno(), 8 * KIB, 8 * KIB
    )


def _mapped_over(_):
    memory = mmap.mmap(-1, _SIZE)
    return memory, lambda: map_anew(_core.buffer_address(memory) + 8 * KIB, 8 * KIB)


def _discarded_from_hugetlbfs(_):
    Path("/proc/sys/vm/nr_hugepages").write_text("2")
    memory = mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE | _MAP_HUGETLB)
    return memory, lambda: memory.madvise(mmap.MADV_DONTNEED)


_REPLACEMENTS = (
    _truncated,
    _truncated_under_a_private_mapping,
    _punched,
    _mapped_over,
    _discarded_from_hugetlbfs,
)


def _missed_directions(owner, peer, replacement, offset=100):
    """Replace pages between transfers, and return the directions that then gave other bytes."""
    size = _SIZE - offset
    with open(os.memfd_create("cache"), "r+b") as file:
        file.truncate(_SIZE)
        memory, replace = replacement(file)
        cache, far = np.frombuffer(memory, np.uint8, size, offset), np.zeros(size, np.uint8)
        owner.register_tensor("cache", cache)
        peer.register_tensor("far", far)
        directions = {
            "is read": (peer.read, owner, "far", "cache", cache, far),
            "is written": (peer.write, owner, "far", "cache", far, cache),
            "reads": (owner.read, peer, "cache", "far", far, cache),
            "writes": (owner.write, peer, "cache", "far", cache, far),
        }
        missed = set()
        peer.read(owner.alias, [("far", "cache", 0, 0, size)]).wait(DEADLINE)
        for seed, (name, direction) in enumerate(directions.items()):
            move, other, local, remote, source, destination = direction
            replace()
            source[:] = random_bytes(size, seed)
            move(other.alias, [(local, remote, 0, 0, size)]).wait(DEADLINE)
            if not np.array_equal(destination, random_bytes(size, seed)):
                missed.add(name)
        return missed


def _note_after_every_replacement(owner, peer, **options):
    missed = {it.__name__: _missed_directions(owner, peer, it, **options) for it in _REPLACEMENTS}
    assert not any(missed.values()), missed
    return owner.connect_to(peer.alias).wait(DEADLINE).note


def test_transfers_use_the_new_pages_at_once(mesh):
    note = _note_after_every_replacement(mesh.agent(), mesh.agent(device="rxe1"))
    assert "no usable on-demand paging; use agent.empty" in note


@pytest.mark.slow_in_guest
def test_a_connectx_follows_the_pages_if_the_kernel_lets_it(mesh):
    """Soft-RoCE poses as one. Its on-demand paging is right only at the start of a page."""

    def replace(it, url, scope):
        with meshrdma.start_peer_agent(
            url, device="rxe0", scope=scope, transports=["rdma"]
        ) as peer:
            return _note_after_every_replacement(it.agent, peer, offset=0)

    owner = mesh.target(prepare=shim.install(vendor_id=_MELLANOX))
    has_odp = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
    assert (owner.run(replace, mesh.url, mesh.scope) is None) == has_odp


def test_private_memory_and_the_arena_are_pinned(mesh):
    owner, peer = mesh.agent(), mesh.agent(device="rxe1")
    owner.connect_to(peer.alias).wait(DEADLINE)
    owner.register_tensor("private", np.zeros(MIB, np.uint8))
    owner.empty("arena", MIB, np.uint8)
    for name in ("private", "arena"):
        before = _pinned_kib()
        peer.get_handle(name, owner.alias)
        assert _pinned_kib() - before >= MIB // KIB


@pytest.mark.slow_in_guest
def test_a_program_may_have_its_mappings_pinned(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_PIN", "all")
    owner, peer = mesh.agent(), mesh.agent(device="rxe1")
    assert len(_missed_directions(owner, peer, _punched)) == 4
    assert owner.connect_to(peer.alias).wait(DEADLINE).note is None


@pytest.mark.slow_in_guest
def test_a_program_may_have_nothing_pinned(mesh, monkeypatch):
    def private(_):
        memory = mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE)
        return memory, lambda: memory.madvise(mmap.MADV_DONTNEED)

    monkeypatch.setenv("MESHRDMA_PIN", "none")
    owner, peer = mesh.agent(), mesh.agent(device="rxe1")
    assert not _missed_directions(owner, peer, private)
    assert "MESHRDMA_PIN is none" in owner.connect_to(peer.alias).wait(DEADLINE).note


def test_a_misspelt_choice_is_refused(mesh, monkeypatch):
    monkeypatch.setenv("MESHRDMA_PIN", "1")
    with pytest.raises(ValueError, match="MESHRDMA_PIN must be one of private, all, none"):
        mesh.agent()
