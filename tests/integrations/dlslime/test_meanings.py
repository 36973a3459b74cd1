"""What DLSlime does only with an RDMA device, and what meshrdma refuses."""

import array
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlplane
import meshrdma
from meshrdma.integrations import dlslime
from meshrdma.integrations.dlslime import _bandwidth
from tests.support.waiting import eventually


@pytest.fixture(params=[meshrdma, dlslime], ids=["meshrdma", "integration"])
def slime(request):
    return request.param


@pytest.fixture
def ends(slime):
    with (
        ctrlplane.embedded() as ctrl,
        slime.PeerAgent(nanoctrl_url=ctrl.url, alias="a") as a,
        slime.PeerAgent(ctrl_url=ctrl.url.removeprefix("http://"), alias="b") as b,
    ):
        ours, theirs = np.zeros(8, np.uint8), np.arange(8, dtype=np.uint8)
        a.register_memory_region("x", ours.ctypes.data, 0, 8)
        b.register_memory_region("x", theirs.ctypes.data, 0, 8)
        yield SimpleNamespace(a=a, b=b, ours=ours, theirs=theirs)


only_integration = pytest.mark.parametrize("slime", [dlslime], ids=["integration"])


@pytest.mark.parametrize("assign", [("x", 1, 4, 2), [("x", 1, 4, 2)], [["x", "x", 1, 4, 2]]])
def test_assignments_by_name(ends, assign):
    ends.a.read(peer_alias="b", assign=assign).wait()
    assert ends.ours.tolist() == [0, 4, 5, 0, 0, 0, 0, 0]


def test_an_immediate_follows_its_write(ends):
    conn = ends.a.connect_to("b", transport="tcp").wait()
    ends.a.write_with_imm("b", assign=("x", 0, 6, 2), imm_data=7, local_nic=conn.local_nic).wait()
    arrival = ends.b.imm_recv(peer_alias="a", remote_nic=conn.local_nic)
    arrival.wait()
    assert (arrival.imm_data(), ends.theirs[5:].tolist()) == (7, [5, 0, 0])


def test_a_buffer_of_three_items_is_not_taken_for_a_pointer(ends):
    into = array.array("B", bytes(3))
    ends.a.send("b", memoryview(b"abc")).wait()
    ends.b.recv("a", into).wait()
    assert into.tobytes() == b"abc"


def test_mr_info_follows_the_registration(ends):
    assert ends.a.get_mr_info("b", "x") == {
        **{"agent_name": "b", "mr_name": "x", "length": 8, "addr": 0, "rkey": 0, "lkey": 0},
        **{"device": "lo", "ib_port": 1, "link_type": "Loopback"},
    }
    assert ends.a.list_mem_keys(peer_alias="b") == ["x"]
    ends.b.unregister_memory_region("x")
    assert ends.a.get_mr_info("b", "x", validate_cache=True) is None


def test_a_connection_says_who_chose_it(ends):
    conn = ends.a.connect_to("b", transport="auto")
    assert conn.sync_memory_regions(timeout=20).is_connected()
    assert conn.selection_reason == "best_available"
    assert eventually(lambda: ends.b.query_connection("a")).selection_reason == "peer_selected"


OTHER_NIC = SimpleNamespace(device="mlx5_9", ib_port=1)


@pytest.mark.parametrize(
    ("call", "kind", "remedy"),
    [
        (lambda a: a.connect_to("b").endpoint, AttributeError, r"call read\(\)"),
        (lambda a: a.connect_to("b").peer_endpoint_info, AttributeError, "get_handle"),
        (lambda a: a.get_handle("x", "b", endpoint=object()), RuntimeError, "no raw endpoints"),
        (lambda a: a.get_handle("x", "b", OTHER_NIC), RuntimeError, "leave resource_key out"),
        (lambda a: a.get_mr_info("b", "x", OTHER_NIC), RuntimeError, "leave resource_key out"),
        (lambda a: a.register_dmabuf_memory_region("y", 3, 0, 8, 0), RuntimeError, "register_mem"),
        (lambda a: a.allocate_memory_region("y", 8, memory_kind="host"), ValueError, "empty"),
        (lambda a: a.allocate_memory_region("x", 8), ValueError, "registered already"),
        (lambda a: a.connect_to("b", transport="nvlink"), RuntimeError, "leave transport out"),
        (lambda a: a.connect_to("b", min_bw="fast"), ValueError, "100Gbps"),
        (lambda a: a.connect_to("b", local_port=5000), ValueError, "port=5000"),
        (lambda a: a.connect_to("b", local_host="127.0.0.9"), ValueError, "MESHRDMA_HOST"),
        (lambda a: a.read("b", [("x", 0, 0, 8)], local_nic="mlx5_9"), RuntimeError, "connect_to"),
        (lambda a: a.imm_recv("b", remote_nic="mlx5_9"), RuntimeError, "connect_to"),
        (lambda a: a.send("b", b"", timout=1), TypeError, "PeerAgent.send.*timout"),
        (lambda a: a.write("b"), TypeError, "assign"),
    ],
)
def test_a_refusal_names_the_remedy(ends, call, kind, remedy):
    with pytest.raises(kind, match=remedy):
        call(ends.a)


@only_integration
def test_an_old_integer_handle_reaches_nothing(ends):
    local, remote = ends.a.get_handle("x"), ends.a.get_handle("x", "b")
    assert (local, remote) == (ends.a.get_handle("x"), ends.a.get_handle("x", "b"))
    fresh = ends.a.register_memory_region("x", ends.ours.ctypes.data, 4, 4)
    with pytest.raises(meshrdma.StaleRegion):
        ends.a.read("b", [(local, remote, 0, 0, 8)])
    assert ends.a.read("b", [(np.int64(fresh), remote, 0, 0, 8)]).wait() == 0
    assert ends.ours.tolist() == ends.theirs.tolist()


@only_integration
def test_the_default_port_is_dlslimes(slime):
    with ctrlplane.embedded(port=4479), slime.start_peer_agent() as agent:
        assert agent.ctrl_url == "http://127.0.0.1:4479"


def test_min_bw_is_held_against_the_nics_speed(tmp_path, monkeypatch):
    monkeypatch.setattr(_bandwidth, "DEVICES", tmp_path)
    files = {"net/eth0/speed": "25000\n"}
    for nic in ("mlx5_0", "mlx5_1"):
        files[f"infiniband/{nic}/ports/1/state"] = "4: ACTIVE\n"
        files[f"infiniband/{nic}/ports/1/rate"] = "100 Gb/sec (4X EDR)\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def wait(min_bw, transport, *nics):
        rails = [(nic, nic) for nic in nics]
        link = SimpleNamespace(peer_alias="b", transport=transport, rails=rails, wait=lambda _: 0)
        dlslime.PeerConnection(link, min_bw).wait()

    wait("25Gbps", "tcp", "eth0")
    wait("25GB/s", "rdma", "mlx5_0", "mlx5_1")
    with pytest.raises(meshrdma.TransportUnavailable, match="at 25 Gbps"):
        wait("100Gbps", "tcp", "eth0")
    with pytest.raises(meshrdma.TransportUnavailable, match="at 100 Gbps"):
        wait("25GB/s", "rdma", "mlx5_0")
    with pytest.warns(UserWarning, match="eth1 reports no speed"):
        wait("1Gbps", "tcp", "eth1")


def test_connect_to_checks_min_bw(ends, monkeypatch):
    checked = []
    monkeypatch.setattr(_bandwidth, "check", lambda *arguments: checked.append(arguments[1:]))
    conn = ends.a.connect_to("b", min_bw="100Gbps").wait()
    assert checked == [("100Gbps", 1)]
    assert conn == ends.a.query_connection("b")


def test_a_native_program_loads_none_of_this():
    program = """if True:
        import sys, meshrdma
        with meshrdma.start_direct_agent("a") as a, meshrdma.start_direct_agent("b") as b:
            for agent in a, b:
                agent.register_tensor("x", bytearray(8))
            a.read(a.connect_to(b.contact).peer_alias, [("x", 0, 0, 8)]).wait()
        assert "meshrdma.integrations" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
