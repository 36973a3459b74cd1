"""The owner's side of a lease. tests/conformance/test_leases.py has the transfers."""

import math
import os

import numpy as np
import pytest

from meshrdma import LeaseExpired, MeshError
from meshrdma._testing import Hooks
from tests.support.waiting import DEADLINE, eventually


def test_a_lease_that_has_ended_never_comes_back(mesh):
    agent = mesh.agent()
    revoked, brief, renewed = agent.lend(DEADLINE), agent.lend(0.01), agent.lend(DEADLINE)
    renewed.renew(0.01)
    revoked.revoke()
    for lease in (revoked, brief, renewed):
        eventually(lambda lease=lease: not lease.live)
        with pytest.raises(LeaseExpired):
            lease.renew(DEADLINE)
        lease.revoke()
        assert (lease.live, repr(lease)) == (False, "<Lease ended>")


def test_renewing_counts_from_now_and_defaults_to_the_original_length(mesh):
    agent = mesh.agent()
    longer, restored, shortened = agent.lend(0.5), agent.lend(DEADLINE), agent.lend(0.5)
    longer.renew(DEADLINE)
    restored.renew(0.5)
    restored.renew()
    shortened.renew(DEADLINE)
    shortened.renew()
    eventually(lambda: not shortened.live)
    assert (longer.live, restored.live) == (True, True)


def test_a_dropped_lease_stays_live_and_is_forgotten_once_it_has_ended(mesh):
    owner, reader = mesh.agent(), mesh.agent()
    owner.register_tensor("lent", np.arange(3))
    lasting = owner.lend(10 * DEADLINE).id
    for _ in range(100):
        owner.lend(math.inf).revoke()
    assert Hooks(owner).leases() == 1
    assert len({owner.lend(0.01).id for _ in range(5000)}) == 5000
    eventually(lambda: Hooks(owner).leases() == 1)
    lent = reader.remote(owner.alias, "lent")
    assert lent.read(lease=lasting).wait(DEADLINE).tolist() == [0, 1, 2]


def test_a_lease_ends_with_its_run(mesh):
    owner, reader = mesh.agent("owner"), mesh.agent()
    lease = owner.lend(DEADLINE)
    owner.shutdown()
    assert not lease.live
    lease.revoke()
    with pytest.raises(LeaseExpired):
        lease.renew()
    with pytest.raises(MeshError, match="shut down"):
        owner.lend(1)
    mesh.agent("owner").register_tensor("lent", np.arange(3))
    with pytest.raises(LeaseExpired):
        reader.remote("owner", "lent").read(lease=lease.id).wait(DEADLINE)


def test_an_empty_leased_transfer_connects_to_ask(mesh):
    owner, agent = mesh.agent(), mesh.agent()
    agent.write_with_imm(owner.alias, [], 3, lease=owner.lend(DEADLINE).id).wait(DEADLINE)
    assert owner.imm_recv(agent.alias).wait(DEADLINE) == 3
    with pytest.raises(TimeoutError, match="no link to peer 'absent'"):
        agent.read("absent", [], timeout=0.01, lease="0" * 32)


def test_a_length_must_be_a_positive_number(mesh):
    agent = mesh.agent()
    lease = agent.lend(DEADLINE)
    for call in (agent.lend, lease.renew):
        for seconds, error in {
            0: ValueError,
            -1: ValueError,
            math.nan: ValueError,
            "1": TypeError,
        }.items():
            with pytest.raises(error, match="seconds"):
                call(seconds)
    assert lease.live


def test_a_forked_child_cannot_use_its_parents_lease(mesh):
    def fork(it):
        lease = it.agent.lend(DEADLINE)
        if not (pid := os.fork()):
            refused = 0
            for call in (lease.revoke, lease.renew, lambda: lease.live):
                try:
                    call()
                except MeshError as error:
                    refused += "forked" in str(error)
            os._exit(refused)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), lease.live

    assert mesh.target().run(fork) == (3, True)
