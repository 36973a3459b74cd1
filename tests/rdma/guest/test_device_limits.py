"""Transfers keep within a device's limits.

Soft-RoCE's limits are high, so the shim advertises and enforces real hardware's, and lower ones.
"""

import numpy as np
import pytest

from tests.rdma import shim
from tests.rdma.guest.traffic import KIB, MIB
from tests.support.waiting import DEADLINE

SIZE = 2 * MIB + 4097

MLX4 = {"reads_served": 16, "reads_initiated": 128}
OLD_INTEL = {"inline_bytes": 48, "send_slots": 64}
TINY = {
    "reads_served": 2,
    "reads_initiated": 1,
    "inline_bytes": 1,
    "send_slots": 8,
    "message_bytes": 64 * KIB,
    "region_bytes": MIB,
}
UNEVEN = {"message_bytes": 48 * KIB, "region_bytes": 700 * KIB}

# Pieces are (local offset, remote offset, length), and those of a batch do not overlap.
BATCHES = {
    "everything": [(0, 0, SIZE)],
    "a seam on each side": [(MIB - 1000, MIB - 3000, 200 * KIB)],
    "the bytes around a seam": [(2 * MIB - 1, MIB - 1, 2), (MIB - 1, 2 * MIB, 1)],
    "the last byte": [(SIZE - 1, 0, 1), (0, SIZE - 1, 1)],
    "neighbours that merge": [(at + 7, at, 32 * KIB) for at in range(0, 256 * KIB, 32 * KIB)],
    "every inline size": [(300 * size, 301 * size, size) for size in range(1, 200)],
}


def exchange(it, peer, operation, pieces):
    """Returns the local memory afterwards."""
    getattr(it.agent, operation)(peer, [("data", *piece) for piece in pieces]).wait(DEADLINE)
    return it.tensors["data"]


@pytest.mark.parametrize(
    ("here", "there"),
    [(MLX4 | OLD_INTEL, MLX4 | OLD_INTEL), ({}, TINY), (TINY, UNEVEN)],
    ids=["hardware", "tiny_target", "tiny_initiator"],
)
def test_transfers_keep_within_the_limits_of_both_devices(mesh, here, there):
    initiator = mesh.target(device="rxe0", prepare=shim.install(**here))
    target = mesh.target(prepare=shim.install(**there))
    local, remote = initiator.register("data", SIZE), target.register("data", SIZE)
    rng = np.random.default_rng(5)

    for name, pieces in BATCHES.items():
        # This scrambles the bytes, so that no batch finds them already in place.
        fresh = rng.integers(1, 256, dtype=np.uint8)

        def scramble(it, fresh=fresh):
            it.tensors["data"] ^= fresh

        initiator.run(scramble)
        local ^= fresh
        initiator.run(lambda it, *args: exchange(it, *args).size, target.alias, "write", pieces)
        for local_offset, remote_offset, length in pieces:
            remote[remote_offset:][:length] = local[local_offset:][:length]
        assert np.array_equal(target.contents("data"), remote), f"after writing {name}"

        initiator.run(scramble)
        local ^= fresh
        landed = initiator.run(exchange, target.alias, "read", pieces)
        for local_offset, remote_offset, length in pieces:
            local[local_offset:][:length] = remote[remote_offset:][:length]
        assert np.array_equal(landed, local), f"after reading {name}"

    seen = initiator.run(lambda it: it.shim.seen())
    assert (seen.excesses, target.run(lambda it: it.shim.seen().excesses)) == (0, 0)
    assert 0 < seen.longest_message <= there.get("message_bytes", SIZE)
    assert seen.reads_outstanding == min(
        here.get("reads_initiated", 128), there.get("reads_served", 128)
    )
