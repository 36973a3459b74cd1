"""An agent that ends, or never starts, leaves no thread, descriptor or shared mapping behind."""

import gc
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

import ctrlplane
from meshrdma import AliasInUse, AuthError, ControlPlaneError, MeshError, TransportUnavailable
from tests.agent.support import check_reads, closed_port, fetch
from tests.support.mesh import Mesh
from tests.support.process import Process
from tests.support.waiting import eventually


def usage():
    process = psutil.Process()
    mappings = Path("/proc/self/maps").read_text().count("memfd:meshrdma")
    return process.num_threads(), process.num_fds(), mappings


def assert_leaks_nothing(action):
    """Count in a separate process, where the garbage collector cannot hide a leak."""

    def measure(it):
        gc.disable()
        before = usage()
        for _ in range(3):
            action()
        eventually(lambda: usage() == before, f"a return from {usage()} to {before}", timeout=5)

    process = Process()
    try:
        process.run(measure)
    finally:
        process.kill()


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_starting_linking_and_shutting_down_leaks_nothing(ctrl_url, transport):
    def live():
        with Mesh(ctrl_url, transport) as mesh:
            one, other = mesh.agent(), mesh.agent()
            one.on_peer(lambda *_: None)
            one.empty("shared", 4096, np.uint8)
            fetch(other, one, "shared")
            check_reads(one, other)

    assert_leaks_nothing(live)


def assert_failed_start_leaks_nothing(url, error, **options):
    def fail():
        with Mesh(url) as mesh, pytest.raises(error):
            mesh.agent(**options)

    assert_leaks_nothing(fail)


def test_an_unreachable_control_plane_leaks_nothing():
    with closed_port() as port:
        url = f"http://127.0.0.1:{port}"
        assert_failed_start_leaks_nothing(url, ControlPlaneError, timeout=0.05)


def test_a_wrong_token_leaks_nothing():
    with ctrlplane.embedded(token="right") as ctrl:
        assert_failed_start_leaks_nothing(ctrl.url, AuthError, token="wrong")


def test_an_alias_in_use_leaks_nothing(mesh):
    mesh.agent("taken")
    assert_failed_start_leaks_nothing(mesh.url, AliasInUse, alias="taken", scope=mesh.scope)


def test_a_port_in_use_leaks_nothing(ctrl_url):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        assert_failed_start_leaks_nothing(ctrl_url, MeshError, port=occupant.getsockname()[1])


def test_having_no_transport_leaks_nothing(ctrl_url):
    assert_failed_start_leaks_nothing(
        ctrl_url, TransportUnavailable, transports=["rdma"], device="lo"
    )
