import pytest

from tests.cuda import disguise, driver
from tests.cuda.suite.support import Ends
from tests.support.mesh import Mesh, has_rdma_devices
from tests.support.waiting import IN_LAB

collect_ignore = [
    *(["test_stand_in.py", "test_gpudirect.py", "test_remapping.py"] if driver.IS_REAL else []),
    *(["test_ipc_mappings.py", "test_peer_access.py", "test_staging.py"] if driver.IS_REAL else []),
    *(["test_torch.py", "test_weights.py"] if IN_LAB else []),
    *([] if has_rdma_devices() else ["test_gpudirect.py"]),
]


@pytest.fixture(autouse=True)
def _plain_driver():
    disguise.put_on(False)


@pytest.fixture(params=["tcp", "local", *(["rdma"] if has_rdma_devices() else [])])
def transport(request):
    return request.param


@pytest.fixture
def mesh(ctrl_url, transport):
    with Mesh(ctrl_url, transport) as mesh:
        yield mesh


@pytest.fixture
def ends(mesh):
    return Ends(mesh)
