"""Asks the control plane for a version, and waits until one is published."""

import time

from ctrlplane._schema.errors import Unreachable
from ctrlplane._schema.limits import MAX_WAIT_SECONDS
from ctrlplane._schema.protocol import FoundVersion, VersionRequest
from meshrdma._errors import VersionTimeout, VersionUnavailable
from meshrdma._runtime.runtime import Runtime

LAST_VERSION = 2**63 - 1

_RETRY_SECONDS = 0.1


def find(runtime: Runtime, name: str, least: int, most: int, deadline: float) -> FoundVersion:
    """Return the newest version from `least` to `most`, with its holders.

    It waits out a control plane outage that is no longer than the agent's timeout.
    """
    outage_ends = None
    while True:
        wait = min(max(deadline - time.monotonic(), 0.0), MAX_WAIT_SECONDS)
        with runtime.control_client() as client:
            request = VersionRequest(name, least, most, client.scope, wait, runtime.alias)
            try:
                found = client._pool.call(
                    "/v1/version", request, FoundVersion, wait + client._request_timeout
                )
            except Unreachable:
                outage_ends = outage_ends or time.monotonic() + runtime.settings.timeout
                if time.monotonic() >= min(deadline, outage_ends):
                    raise
                time.sleep(_RETRY_SECONDS)
                continue
        if found.version is not None:
            return found
        outage_ends = None
        listing = ", ".join(map(str, found.available[-8:]))
        hint = (
            f"the versions are {listing}"
            if listing
            else "check the name, and that every rank publishes"
        )
        if found.is_superseded:
            raise VersionUnavailable(f"version {most} of {name!r} is no longer kept; {hint}")
        if time.monotonic() >= deadline:
            if least == most:
                wanted = f"version {most}"
            else:
                wanted = f"a version above {least - 1}" if least else "any version"
            raise VersionTimeout(f"{wanted} of {name!r} has not been published; {hint}")
