"""Same-host peers that are not root, not the same user, or not in the same pid namespace."""

import os

import numpy as np
import pytest

import meshrdma
from tests.faults import isolation
from tests.faults.pair import PROMPTLY, SIZE, Pair, all_unavailable, errors_of, within
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE


@pytest.fixture
def mesh(ctrl_url):
    with Mesh(ctrl_url) as mesh:
        yield mesh


def unprivileged(mesh, alias, **how):
    """Start a target as nobody. It first runs an agent as root, which can read all of Python."""
    isolation.require_root()
    url, scope = mesh.url, f"{mesh.scope}-warm-up"

    def prepare(it):
        with meshrdma.start_peer_agent(url, scope=scope):
            np.random.default_rng(0).bytes(1)
        isolation.become(isolation.NOBODY, **how)

    return mesh.target(alias, prepare=prepare)


def exchange(user, owner):
    """Move both kinds of memory both ways. Returns the transport, `passed_over` and `note`."""

    def use(it, name):
        it.pair = Pair(it.agent, "owner", name)
        whole = it.pair.fetch().copy()
        it.pair.buffer[:] = 0
        it.pair.scattered("read").wait(DEADLINE)
        assert np.array_equal(it.pair.buffer, whole)
        it.pair.store(9)
        return whole

    def describe(it):
        connection = it.agent.query_connection("owner")
        return connection.transport, connection.passed_over, connection.note

    for name in ("mapped", "plain"):
        expected = owner.register(name, SIZE, shared=name == "mapped")
        assert np.array_equal(user.run(use, name), expected)
        assert (owner.contents(name) == 9).all()
    return user.run(describe)


def test_two_processes_of_an_ordinary_user_use_local(mesh):
    transport, _, _ = exchange(unprivileged(mesh, "user"), unprivileged(mesh, "owner"))
    assert transport == "local"


def test_local_works_and_says_so_where_cross_process_copies_are_forbidden(mesh):
    user, owner = (unprivileged(mesh, alias, traceable=False) for alias in ("user", "owner"))
    transport, _, note = exchange(user, owner)
    assert transport == "local"
    assert "process_vm_readv" in note


def test_different_users_pass_over_local_and_say_why(mesh):
    transport, passed_over, _ = exchange(unprivileged(mesh, "user"), mesh.target("owner"))
    assert transport != "local"
    assert "different users" in passed_over["local"]


@pytest.mark.parametrize("apart", [["user"], ["owner"], ["user", "owner"]], ids="+".join)
def test_local_works_across_pid_namespaces_and_still_notices_a_death(mesh, apart):
    isolation.require_namespaces()
    user, owner = (
        mesh.target(alias, prepare=_as_pid_one if alias in apart else None)
        for alias in ("user", "owner")
    )
    assert exchange(user, owner)[0] == "local"
    user.run(lambda it: setattr(it, "pending", it.pair.endless("read")))
    with within(PROMPTLY):
        owner.kill()
        assert all_unavailable(user.run(lambda it: errors_of([it.pending])))


def _as_pid_one(it):
    isolation.enter_new_pid_namespace()
    assert os.getpid() == 1
