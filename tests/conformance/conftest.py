import pytest

from tests.conformance import seccomp
from tests.conformance.pair import ModeMesh
from tests.cuda import driver
from tests.cuda import modes as cuda_modes
from tests.support.mesh import has_rdma_devices
from tests.support.needs import require
from tests.support.waiting import IN_LAB

# No other part of a test's id may hold these names, because markers and `-k` select by them.
_ON_HOST = ["tcp", "tcp-encrypted", "local", "local-mapped", "local-ring", "rdma"]
_Mesh = ModeMesh if driver.KIND is None else cuda_modes.CudaMesh
_MODES = [
    mode
    for mode in (_ON_HOST if driver.KIND is None else cuda_modes.available())
    # Merely collecting the other transports' cases is slow under emulation.
    if (has_rdma_devices() if mode.startswith("rdma") else not IN_LAB)
]


@pytest.fixture(scope="package", params=_MODES)
def mode(request):
    if request.param == "local-ring":
        require(seccomp.IS_SUPPORTED, "this CPU's system call numbers", "add them to seccomp.py")
    return request.param


@pytest.fixture
def mesh(ctrl_url, mode):
    with _Mesh(ctrl_url, mode) as mesh:
        yield mesh


@pytest.fixture(scope="package")
def lasting_pair(ctrl_url, mode):
    with _Mesh(ctrl_url, mode) as mesh:
        yield mesh.pair()


@pytest.fixture
def pair(lasting_pair):
    """Tests share it, since agents start slowly in the guest. Harmful ones use `mesh.pair()`."""
    yield lasting_pair
    lasting_pair.unregister_everything()


@pytest.fixture(params=["read", "write"])
def op(request):
    return request.param
