from tests.support.mesh import has_rdma_devices
from tests.support.waiting import IN_LAB

# These tests are left out, and not skipped, because the rdma tier runs them in the guest.
collect_ignore = [] if IN_LAB else ["guest"]
if not has_rdma_devices():
    collect_ignore.append("test_discovery.py")
