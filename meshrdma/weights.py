"""Model weights over the mesh: versioned, resharded, and spread from peer to peer."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from ctrlplane._schema.arguments import FOREVER, check_integer, check_name, check_seconds
from ctrlplane._schema.models import ServedVersion
from meshrdma._api.agent import PeerAgent
from meshrdma._core import Transfer
from meshrdma._runtime.runtime import Runtime
from meshrdma._weights import publishing, pulling
from meshrdma._weights.lookup import LAST_VERSION, find
from meshrdma._weights.packing import check_dtype
from meshrdma._weights.pulling import Progress, Pulled
from meshrdma._weights.snapshot import ShardedTensor, Snapshot
from meshrdma._weights.source_set import SourceSet
from meshrdma._weights.state import as_mapping, local_shards_of, release_holds

__all__ = ["Pulled", "ShardedTensor", "Snapshot", "latest", "open", "publish", "pull", "unpublish"]

_MOST_RANKS = 2**20


def publish(
    agent: PeerAgent,
    name: str,
    state: Any,
    *,
    version: int,
    keep: int = 2,
    rank: int = 0,
    world_size: int = 1,
    dtype: Any = None,
    copy: bool = True,
) -> Transfer:
    """Serve a new version of some weights. The transfer is done once readers can find it.

    With several ranks, the version is visible once all `world_size` of them have published it.

    Args:
        agent: The agent that serves the version from its memory.
        name: The name by which readers ask for the weights.
        state: A module, a mapping of names to tensors or DTensors, or (name, tensor) pairs. It may
            change again once the transfer is done.
        version: A number above the last one that this agent has published under `name`.
        keep: How many versions this agent serves. An older one lives on while a reader retains it.
        rank: This agent's number among the publishers.
        world_size: The number of publishers.
        dtype: The dtype to which floating-point tensors are converted.
        copy: If False, the tensors are served in place, and must not change until `unpublish`
            returns.

    Example:
        >>> weights.publish(other, "policy", {"w": np.ones((2, 2))}, version=2).wait()
        >>> weights.latest(agent, "policy")
        2
    """
    runtime = _runtime_of(agent, name)
    world_size = check_integer("world_size", world_size, 1, _MOST_RANKS)
    rank = check_integer("rank", rank, 0, world_size - 1)
    if dtype is not None and not copy:
        raise ValueError("converting to a dtype takes a copy, so it cannot go with copy=False")
    version = check_integer("version", version, 0, LAST_VERSION)
    return publishing.publish(
        runtime,
        ServedVersion(name, version, 0, "", rank, world_size),
        as_mapping(state),
        keep=check_integer("keep", keep, 1, LAST_VERSION),
        dtype=None if dtype is None else check_dtype(dtype),
        copy=bool(copy),
    )


def latest(
    agent: PeerAgent, name: str, *, newer_than: int | None = None, timeout: float | None = None
) -> int:
    """Return the newest version's number, once there is one above `newer_than`.

    If `timeout` seconds run out, the error is both a `VersionUnavailable` and a `TimeoutError`.

    Example:
        >>> weights.latest(agent, "policy", newer_than=0)
        1
    """
    runtime = _runtime_of(agent, name)
    deadline = time.monotonic() + check_seconds("timeout", timeout, if_none=FOREVER)
    least = 0
    if newer_than is not None:
        least = check_integer("newer_than", newer_than, -1, LAST_VERSION - 1) + 1
    version = find(runtime, name, least, LAST_VERSION, deadline).version
    assert version is not None
    return version


def pull(
    agent: PeerAgent,
    name: str,
    *,
    into: Any = None,
    version: int | None = None,
    verify: bool = False,
    timeout: float | None = None,
    offer: bool = False,
    progress: Progress = False,
) -> Pulled:
    """Fetch one whole version of some weights, or raise.

    If it fails after bytes have begun to move, `into` holds a mix of old and new values until a
    pull succeeds.

    Args:
        agent: The agent that reads.
        name: The name under which the weights were published.
        into: A module, or a mapping of some of the names to tensors, views or DTensors. By default
            the weights arrive in new tensors.
        version: The version to fetch. The default is the newest.
        verify: Whether to check every tensor against the hash that its publisher took.
        timeout: The seconds to wait for the version to appear. The default is the agent's
            `timeout`.
        offer: Whether to serve the tensors to later readers, in place, until this agent's next
            `pull` or `unpublish` of `name`. They must not change meanwhile.
        progress: True for a bar on stderr, or a function that takes the bytes done and the total.

    Example:
        >>> model = {"w": np.zeros((2, 2))}
        >>> weights.pull(agent, "policy", into=model).version
        1
        >>> model["w"].tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    runtime, state = _runtime_of(agent, name), as_mapping(into)
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f"into must be a module or a mapping, not a {type(into).__name__}")
    local_shards = [] if state is None else list(local_shards_of(state.items()))
    try:
        with contextlib.closing(_source_set(runtime, name, version, timeout)) as source_set:
            return pulling.pull(
                runtime,
                source_set,
                state,
                local_shards,
                verify=verify,
                offer=offer,
                progress=progress,
            )
    finally:
        release_holds(local_shards)


def open(
    agent: PeerAgent, name: str, version: int | None = None, *, timeout: float | None = None
) -> Snapshot:
    """Open a version as a `Snapshot`, to read parts of its tensors.

    `version` and `timeout` are as for `pull`.

    Example:
        >>> with weights.open(agent, "policy") as snapshot:
        ...     snapshot["w"][0].read().wait().tolist()
        [1.0, 0.0]
    """
    runtime = _runtime_of(agent, name)
    return Snapshot(runtime, _source_set(runtime, name, version, timeout))


def unpublish(
    agent: PeerAgent, name: str, version: int | None = None, *, timeout: float | None = None
) -> None:
    """Stop serving one version that this agent has published or offered, or by default all of them.

    A copy lives on while a reader retains it. Tensors that were served in place are yours again
    when this returns: their readers get `timeout` seconds, by default the agent's, and then fail.

    Example:
        >>> weights.unpublish(other, "policy", version=1)
    """
    runtime = _runtime_of(agent, name)
    publishing.unpublish(runtime, name, _version(version), _seconds(runtime, timeout))


def _runtime_of(agent: PeerAgent, name: str) -> Runtime:
    if not isinstance(agent, PeerAgent):
        raise TypeError(f"the first argument must be a PeerAgent, not a {type(agent).__name__}")
    check_name("name", name)
    return agent._live()


def _source_set(
    runtime: Runtime, name: str, version: int | None, timeout: float | None
) -> SourceSet:
    return SourceSet(runtime, name, _version(version), _seconds(runtime, timeout))


def _version(version: int | None) -> int | None:
    return None if version is None else check_integer("version", version, 0, LAST_VERSION)


def _seconds(runtime: Runtime, timeout: float | None) -> float:
    return check_seconds("timeout", timeout, if_none=runtime.settings.timeout)
