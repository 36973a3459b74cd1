"""A soft-RoCE lab: real ibverbs for machines that have no RDMA.

Each run boots Debian's kernel under QEMU's software emulation, with no network card. The guest sees
the host's files through an overlay that is thrown away, and has two cables:

    rxe0 (net0, 192.0.2.1)    <-> rxe1 (net1, 192.0.2.2)
    rxe2 (net2, 198.51.100.1) <-> rxe3 (net3, 198.51.100.2)

`ip link` and `tc ... netem` on netN act on rxeN's traffic. Inside, MESHRDMA_LAB is 1, locked memory
is unlimited, and $LAB_OUT is the one folder whose files reach the host.

MESHRDMA_LAB_KERNEL names another Debian suite to take the kernel from. With trixie-backports,
soft-RoCE has on-demand paging.
"""

from ._guest import run, stream
from ._host import PACKAGES, LabError, missing
from ._image import cache_folder, prepare

__all__ = ["PACKAGES", "LabError", "cache_folder", "missing", "prepare", "run", "stream"]
