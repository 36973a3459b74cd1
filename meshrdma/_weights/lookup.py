"""Asks the control plane for a version, and waits until one is published."""

from ctrlplane._client import long_poll
from ctrlplane._schema.protocol import FoundVersion, VersionRequest
from meshrdma._errors import VersionTimeout, VersionUnavailable
from meshrdma._runtime.runtime import Runtime

LAST_VERSION = 2**63 - 1


def find(runtime: Runtime, name: str, least: int, most: int, deadline: float) -> FoundVersion:
    """Return the newest version from `least` to `most`, with its holders.

    It waits out a control plane outage that is no longer than the agent's timeout.
    """
    with runtime.control_client() as client:

        def ask(wait: float) -> FoundVersion:
            runtime.check()  # An agent that has lost its alias stops waiting.
            request = VersionRequest(name, least, most, client.scope, wait, runtime.alias)
            timeout = wait + client._request_timeout
            return client._pool.call("/v1/version", request, FoundVersion, timeout)

        for found in long_poll.answers(ask, deadline, runtime.settings.timeout):
            if found.version is not None:
                return found
            if found.is_superseded:
                break
    listing = ", ".join(map(str, found.available[-8:]))
    hint = (
        f"the versions are {listing}"
        if listing
        else "check the name, and that every rank publishes"
    )
    if found.is_superseded:
        raise VersionUnavailable(f"version {most} of {name!r} is no longer kept; {hint}")
    if least == most:
        wanted = f"version {most}"
    else:
        wanted = f"a version above {least - 1}" if least else "any version"
    raise VersionTimeout(f"{wanted} of {name!r} has not been published; {hint}")
