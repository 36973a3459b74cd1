"""A tcp target checks every request itself, whatever the initiator believes."""

import struct
import time
import types

import pytest

from meshrdma import AccessDenied, OutOfBounds, StaleRegion
from meshrdma._core import READ, WRITE
from meshrdma._testing import Hooks
from tests.agent.plain_client import PlainClient, is_hung_up, read_exactly
from tests.agent.support import check_reads
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE

SIZE, GUARD = 100, 50
LONG, PADDED_HEAD = 64 * 1024, 64
OK, NO_REGION, OUT_OF_BOUNDS, DENIED, EXPIRED = range(5)


@pytest.fixture
def target(mesh):
    """Register a region for each access mode. No test may change them or the bytes around them."""
    agent, memory = mesh.agent(transports=["tcp"]), random_bytes(SIZE + 2 * GUARD, 0)
    agent.register_tensor("columns", memory[GUARD:-GUARD].reshape(10, 10)[:, :4])
    ids = {"absent": 2**40, "columns": Hooks(agent).region("columns").id}
    for access in ("rw", "r", "none"):
        agent.register_tensor(access, memory[GUARD:-GUARD], access)
        ids[access] = Hooks(agent).region(access).id
    yield types.SimpleNamespace(agent=agent, ids=ids, contents=memory[GUARD:-GUARD].tobytes())
    check_reads(mesh.agent(), agent)
    assert memory.tobytes() == random_bytes(SIZE + 2 * GUARD, 0).tobytes()


@pytest.fixture
def lane(mesh, target):
    with PlainClient(target.agent, mesh.scope) as client:
        yield client.open_lane()


def request(op, stride_runs, expires=2**64 - 1):
    """Return the header of a request, as csrc/bytestream/wire.h defines it."""

    def pack(region, offset, length, count=1, stride=0):
        return struct.pack("<QQiIH", region, offset, stride, length, count)

    def size(region, offset, length, count=1, stride=0):
        return length * count

    head = struct.pack("<IIQ", op, len(stride_runs), expires) + b"".join(
        pack(*stride_run) for stride_run in stride_runs
    )
    is_padded = op == WRITE and sum(size(*stride_run) for stride_run in stride_runs) >= LONG
    return head + bytes(-len(head) % PADDED_HEAD if is_padded else 0)


def reply(lane):
    return struct.unpack("<II", read_exactly(lane, 8))


@pytest.mark.parametrize(
    ("op", "name", "offset", "error"),
    [
        ("read", "rw", 1, OutOfBounds),
        ("write", "rw", 1, OutOfBounds),
        ("write", "r", 0, AccessDenied),
        ("read", "none", 0, AccessDenied),
        ("write", "absent", 0, StaleRegion),
    ],
)
def test_a_handle_that_lies_is_refused_and_the_link_lives(mesh, target, op, name, offset, error):
    agent, peer, here = mesh.agent(), target.agent.alias, random_bytes(SIZE, 1)
    agent.connect_to(peer).wait(DEADLINE)
    link = Hooks(agent).peers()[peer].link
    local, forged = (
        agent.register_tensor("here", here),
        Hooks(agent).forge_handle(peer, target.ids[name]),
    )
    with pytest.raises(error, match=f"peer '{peer}' refused"):
        getattr(agent, op)(peer, [(local, forged, offset, 0, SIZE)]).wait(DEADLINE)
    assert here.tobytes() == random_bytes(SIZE, 1).tobytes()
    check_reads(agent, target.agent)
    assert Hooks(agent).peers()[peer].link == link


@pytest.mark.parametrize("op", [READ, WRITE], ids=["read", "write"])
def test_one_bad_piece_refuses_a_whole_request_and_the_stream_stays_in_step(target, lane, op):
    for name, offset, length, count, stride, status in [
        ("rw", SIZE, 1, 1, 0, OUT_OF_BOUNDS),
        ("rw", 2**64 - 1, 2, 1, 0, OUT_OF_BOUNDS),
        ("rw", 0, 100_000, 1, 0, OUT_OF_BOUNDS),
        ("rw", 0, 1, 11, 10, OUT_OF_BOUNDS),
        ("rw", 19, 1, 3, -10, OUT_OF_BOUNDS),
        ("columns", 2, 3, 1, 0, OUT_OF_BOUNDS),
        ("columns", 0, 1, 3, 5, OUT_OF_BOUNDS),
        ("none", 0, 1, 1, 0, DENIED),
        ("absent", 0, 1, 1, 0, NO_REGION),
    ]:
        stride_run = target.ids[name], offset, length, count, stride
        head = request(op, [(target.ids["rw"], 0, 8), stride_run])
        lane.sendall(head + bytes(8 + length * count if op == WRITE else 0))
        assert reply(lane) == (status, 1)
    lane.sendall(request(READ, [(target.ids["r"], 0, SIZE)]))
    assert reply(lane) == (OK, 0)
    assert read_exactly(lane, SIZE) == target.contents


def test_a_write_that_has_expired_is_dropped_and_the_stream_stays_in_step(target, lane):
    stride_run = target.ids["rw"], 0, SIZE
    lane.sendall(
        request(WRITE, [stride_run], time.monotonic_ns())
        + bytes(SIZE)
        + request(READ, [stride_run])
    )
    assert (reply(lane), reply(lane)) == ((EXPIRED, 0), (OK, 0))
    assert read_exactly(lane, SIZE) == target.contents


@pytest.mark.parametrize("size", [LONG - 1, LONG])
# The header of 24 stride runs fills ten cache lines, and needs no padding.
@pytest.mark.parametrize("count", [1, 3, 24])
def test_the_bytes_of_a_long_frame_start_on_a_cache_line(target, lane, size, count):
    memory, sent = random_bytes(size, 3), random_bytes(size, 4).tobytes()
    target.agent.register_tensor("long", memory)
    region, last = Hooks(target.agent).region("long").id, count - 1
    stride_runs = [*((region, i, 1) for i in range(last)), (region, last, size - last)]
    lane.sendall(request(WRITE, stride_runs) + sent)
    assert reply(lane) == (OK, 0)
    assert memory.tobytes() == sent

    # This leaves bytes in the target's send buffer.
    lane.sendall(request(READ, [(target.ids["r"], 0, SIZE)]))
    assert read_exactly(lane, 8 + SIZE)[8:] == target.contents
    lane.sendall(request(READ, stride_runs))
    assert reply(lane) == (OK, 0)
    padding = bytes(PADDED_HEAD - 8 if size >= LONG else 0)
    assert read_exactly(lane, len(padding) + size) == padding + sent


@pytest.mark.parametrize(
    "malformed",
    [
        pytest.param(lambda region: request(99, [(region, 0, 1)]), id="unknown-op"),
        pytest.param(lambda region: struct.pack("<IIQ", READ, 2**32 - 1, 0), id="too-many-pieces"),
        pytest.param(lambda region: request(WRITE, [(region, 0, 0)]), id="empty-piece"),
        pytest.param(lambda region: request(WRITE, [(region, 0, 2**32 - 1)]), id="too-long"),
        pytest.param(lambda region: request(READ, [(region, 0, 1, 0)]), id="empty-stride-run"),
        pytest.param(
            lambda region: request(READ, [(region, 0, 1, 1025)]), id="too-long-a-stride-run"
        ),
        pytest.param(lambda region: random_bytes(4096, 2).tobytes(), id="garbage"),
    ],
)
def test_a_malformed_request_ends_only_that_link(target, lane, malformed):
    lane.sendall(malformed(target.ids["rw"]))
    assert is_hung_up(lane)
