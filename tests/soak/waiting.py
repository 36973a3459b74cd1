"""Lists the errors that faults may cause, and cancels a transfer through asyncio."""

import asyncio
import contextlib

import meshrdma
from tests.soak.payload import Violation

FAULT_ERRORS = (
    meshrdma.PeerUnavailable,
    meshrdma.StaleRegion,
    meshrdma.RegionNotFound,
    meshrdma.ControlPlaneError,
)


def cancel_a_task(transfer, seconds):
    """Await the transfer for that long, and leave its outcome for the caller to look at."""

    async def main():
        with contextlib.suppress(TimeoutError, meshrdma.MeshError):
            await asyncio.wait_for(transfer, seconds)
        if not transfer.done():
            raise Violation("a cancelled task ended before its transfer")

    asyncio.run(main())
