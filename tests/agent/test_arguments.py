"""A wrong argument is a TypeError or ValueError that says what is wrong."""

import numpy as np
import pytest

import meshrdma
from tests.support.waiting import DEADLINE


@pytest.fixture
def handles(owner, reader):
    owner.register_tensor("data", np.ones(8, np.uint8))
    return reader.register_tensor("data", np.zeros(8, np.uint8)), reader.get_handle("data", "owner")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"peer_alias": "reader"}, ValueError, "this agent itself"),
        ({"peer_alias": None}, TypeError, "peer must be a str"),
        ({"qp_num": 0}, ValueError, "qp_num"),
        ({"qp_num": 1.0}, TypeError, "qp_num"),
        ({"ib_port": 256}, ValueError, "ib_port"),
        ({"local_device": 0}, TypeError, "local_device"),
        ({"transport": "pigeon"}, ValueError, "'pigeon'.*local, rdma, tcp"),
    ],
)
def test_connect_to_declares_nothing_from_bad_arguments(reader, arguments, error, message):
    with pytest.raises(error, match=message):
        reader.connect_to(**{"peer_alias": "other"} | arguments)
    assert reader.query_connection("other") is None


@pytest.mark.parametrize(
    "assignments",
    [
        None,
        "data",
        ("data", 0, 8),
        [("data", 0, 8)],
        [("data", 0, 0, 8.0)],
        [("data", 0, 0, True)],
        [("data", "data", 0, 0, 0, 8)],
    ],
    ids=repr,
)
@pytest.mark.usefixtures("handles")
def test_malformed_assignments_are_type_errors(reader, assignments):
    with pytest.raises(TypeError, match="assignment"):
        reader.read("owner", assignments)


def test_swapped_handles_are_type_errors(reader, handles):
    local, remote = handles
    with pytest.raises(TypeError, match="local_handle, remote_handle"):
        reader.read("owner", [(remote, local, 0, 0, 8)])
    with pytest.raises(TypeError, match="a local handle and then a remote one"):
        reader.read_many(remote, local, local_offsets=[0], remote_offsets=[0], lengths=8)


def test_a_handle_serves_only_its_own_agent_and_peer(owner, reader, handles):
    local, remote = handles
    with pytest.raises(ValueError, match="another agent"):
        reader.read("owner", [(owner.get_handle("data"), remote, 0, 0, 8)])
    with pytest.raises(ValueError, match="peer 'owner', not 'third'"):
        reader.read("third", [(local, remote, 0, 0, 8)])


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"local_offsets": np.zeros(2)}, TypeError, "local_offsets.*float64"),
        ({"remote_offsets": np.zeros(3, np.int64)}, ValueError, "one size"),
        ({"lengths": np.ones(1, np.int64)}, ValueError, "one size"),
        ({"lengths": 1.0}, TypeError, "lengths"),
        ({"local_offsets": np.zeros((2, 1), np.int64)}, ValueError, "one dimension"),
    ],
)
def test_malformed_arrays_are_refused(reader, handles, columns, error, message):
    good = {"local_offsets": np.arange(2), "remote_offsets": np.arange(2), "lengths": 1}
    with pytest.raises(error, match=message):
        reader.read_many(*handles, **good | columns)


def test_waiting_and_callbacks_check_their_arguments(reader, handles):
    transfer = reader.read("owner", [(*handles, 0, 0, 8)])
    transfer.wait(DEADLINE)
    with pytest.raises(ValueError, match="NaN"):
        transfer.wait(float("nan"))
    with pytest.raises(TypeError, match="callable"):
        transfer.add_done_callback(None)
    with pytest.raises(TypeError, match="callable"):
        reader.on_peer(None)
    with pytest.raises(ValueError, match="return_when"):
        meshrdma.wait([transfer], return_when="any")
    with pytest.raises(TypeError, match="transfers"):
        meshrdma.wait([transfer, None])
    with pytest.raises(TypeError, match="stream"):
        reader.read("owner", [(*handles, 0, 0, 8)], stream="default")
