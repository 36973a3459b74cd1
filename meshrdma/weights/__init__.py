"""Model weights over the mesh: versioned, resharded, and spread from peer to peer.

This package is a layer on `PeerAgent`'s public methods. docs/architecture.md maps its modules.
"""

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from ctrlplane._schema.arguments import FOREVER, check_integer, check_name, check_seconds
from meshrdma._api.agent import PeerAgent
from meshrdma._core import Transfer
from meshrdma.weights import _bands, _destination, _in_place, _staging, _tree
from meshrdma.weights._background import Worker
from meshrdma.weights._channel import Channel, channel_of
from meshrdma.weights._directory import Part
from meshrdma.weights._fetched import Fetched, Pulled
from meshrdma.weights._packing import check_dtype
from meshrdma.weights._progress import Progress
from meshrdma.weights._snapshot import Snapshot
from meshrdma.weights._sources import Sources
from meshrdma.weights._tensors import ShardedTensor, share_in

__all__ = [
    "Fetched",
    "Pulled",
    "ShardedTensor",
    "Snapshot",
    "fetch",
    "latest",
    "open",
    "publish",
    "pull",
    "unpublish",
]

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
    metadata: Mapping[str, Any] | None = None,
    bands: Mapping[str, int] | None = None,
) -> Transfer:
    """Serve a new version of some weights. The state may change as soon as this returns.

    The transfer is done once the copy has been hashed and announced. With several ranks, readers
    see the version once all `world_size` of them have published it.

    Args:
        agent: The agent that serves the version from its memory.
        name: The name by which readers ask for the weights.
        state: A module or an optimizer, a mapping, (name, tensor) pairs, or the path of a
            safetensors file or of a folder of them. A mapping may hold DTensors, plain values,
            and further mappings, lists and tuples.
        version: A number above that of any version which this agent serves under `name`.
        keep: How many versions this agent serves. An older one lives on while a reader retains it.
        rank: This agent's number among the publishers.
        world_size: The number of publishers.
        dtype: The dtype to which floating-point tensors are converted.
        copy: If False, the tensors are served in place, and readers refuse any that have changed.
        metadata: Plain values, which readers get as `.metadata`.
        bands: For each pattern of keys, such as "*.o_proj.weight", the number of bands into which
            the tensors' last dimension is cut. A reader of some columns fetches only their bands.
            By default a copy has 8 bands for the matrices that engines divide by columns.

    Example:
        >>> weights.publish(other, "policy", {"w": np.ones((2, 2))}, version=2).wait()
        >>> weights.latest(agent, "policy")
        2
    """
    channel = _channel_of(agent, name)
    world_size = check_integer("world_size", world_size, 1, _MOST_RANKS)
    rank = check_integer("rank", rank, 0, world_size - 1)
    if dtype is not None and not copy:
        raise ValueError("converting to a dtype takes a copy, so it cannot go with copy=False")
    if bands and not copy:
        raise ValueError("cutting into bands takes a copy, so it cannot go with copy=False")
    return channel.publications.publish(
        Part(check_integer("version", version), rank, world_size, ""),
        state,
        _check_metadata(metadata),
        check_integer("keep", keep, 1),
        None if dtype is None else check_dtype(dtype),
        bool(copy),
        _bands.check(bands) if copy else {},
    )


def latest(
    agent: PeerAgent, name: str, *, newer_than: int | None = None, timeout: float | None = None
) -> int:
    """Return the number of the newest version, which is the one that was published last.

    With `newer_than`, wait for a version that was published after that one. Its number may be
    lower, or the same, if the trainer has restarted or rolled back. If `timeout` seconds run out,
    the error is both a `VersionUnavailable` and a `TimeoutError`.

    Example:
        >>> weights.latest(agent, "policy", newer_than=0)
        1
    """
    channel = _channel_of(agent, name)
    deadline = time.monotonic() + check_seconds("timeout", timeout, if_none=FOREVER)
    older = None if newer_than is None else check_integer("newer_than", newer_than, -1)
    return channel.latest(older, deadline)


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
    strict: bool = True,
    cast: bool = False,
    in_place: bool = False,
) -> Pulled:
    """Fetch one whole version into host memory, check it, and then apply it to `into`.

    If the fetch fails, or the version does not fit, `into` is unchanged.

    Args:
        agent: The agent that reads.
        name: The name under which the weights were published.
        into: A module or an optimizer, which gets its `load_state_dict` called, or a mapping of
            some of the names to tensors, views or DTensors. By default the tensors are new.
        version: The version to fetch. The default is the newest.
        verify: Whether to check even the bytes that come straight from a publisher's copy.
        timeout: The seconds to wait for the version to appear. The default is the agent's
            `timeout`.
        offer: Whether to serve the copy to other readers, from its first bytes until this agent's
            next pull or `unpublish` of `name`.
        progress: True for a bar on stderr, or a function that takes the bytes done and the total.
        strict: If False, keys that only the version has, or only `into`, are left out.
        cast: Whether to convert each tensor to the dtype of its destination.
        in_place: Whether to read straight into `into`, which needs no memory for a copy. A failure
            then leaves a mix of old and new values.

    Example:
        >>> model = {"w": np.zeros((2, 2))}
        >>> weights.pull(agent, "policy", into=model).version
        1
        >>> model["w"].tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    _destination.check_type(into)
    options = {"verify": bool(verify), "offer": bool(offer)}
    with contextlib.ExitStack() as stack:
        sources = Sources(
            _channel_of(agent, name), _number(version), _seconds(agent, timeout), None
        )
        stack.callback(sources.close)
        found = sources.version
        destination = _destination.destination_of(into, found, strict=bool(strict), cast=bool(cast))
        stack.callback(destination.release)
        # New tensors are nobody's model yet, so only an offer needs a copy beside them.
        if in_place or (into is None and not offer):
            options["verify"] |= not in_place
            state = _in_place.pull(sources, destination, progress, **options)
            return Pulled(found.number, state, dict(sources.bytes_by_peer), found.metadata)
        staged = _staging.stage(
            sources, destination.wants(), destination.probes, progress, **options
        )
        sources.close()
        return Fetched(sources.channel, staged, dict(sources.bytes_by_peer))._apply(destination)


def fetch(
    agent: PeerAgent,
    name: str,
    *,
    like: Any = None,
    version: int | None = None,
    verify: bool = False,
    timeout: float | None = None,
    offer: bool = False,
    progress: Progress = False,
    rank: int = 0,
    world_size: int | None = None,
) -> Transfer:
    """Do the first half of `pull` in the background. The transfer's result is a `Fetched`.

    It touches no tensor of the caller's, so a model can go on serving meanwhile. `like` is the
    module or mapping that the version will be applied to, and limits the fetch to the share that
    it needs. It may also be a list of `ShardedTensor` objects, from a snapshot of any version with
    the same shapes.

    The ranks of one reader give their `rank` and the `world_size`. Their offers together then keep
    the version available, as an offer of every tensor does. The other arguments are as for `pull`.

    Example:
        >>> model = {"w": np.zeros((2, 2))}
        >>> fetching = weights.fetch(agent, "policy", like=model)
        >>> fetching.wait().apply(model).version
        1
    """
    if not isinstance(like, list):
        _destination.check_type(like)
    if world_size is not None:
        world_size = check_integer("world_size", world_size, 1, _MOST_RANKS)
    rank = check_integer("rank", rank, 0, (world_size or 1) - 1)
    channel, number, seconds = _channel_of(agent, name), _number(version), _seconds(agent, timeout)
    wants_of = share_in(like) if isinstance(like, list) else _destination.share_of(like)

    def work(stop: threading.Event) -> Fetched:
        with contextlib.closing(Sources(channel, number, seconds, stop)) as sources:
            sources.rank_in_world = rank, world_size
            wants = wants_of(sources.version)
            staged = _staging.stage(
                sources, wants, list, progress, verify=bool(verify), offer=bool(offer)
            )
            return Fetched(channel, staged, dict(sources.bytes_by_peer))

    return Worker(agent).submit(work)


def open(
    agent: PeerAgent,
    name: str,
    version: int | None = None,
    *,
    timeout: float | None = None,
    verify: bool = False,
    offer: bool = False,
) -> Snapshot:
    """Open a version as a `Snapshot`, which reads parts of its tensors when they are asked for.

    With `offer`, it keeps a copy of what it reads, and serves that to other readers. The other
    arguments are as for `pull`.

    Example:
        >>> with weights.open(agent, "policy") as snapshot:
        ...     snapshot["w"][0].read().wait().tolist()
        [1.0, 0.0]
    """
    sources = Sources(_channel_of(agent, name), _number(version), _seconds(agent, timeout), None)
    try:
        return Snapshot(sources, verify=bool(verify), offer=bool(offer))
    except BaseException:
        sources.close()
        raise


def unpublish(
    agent: PeerAgent, name: str, version: int | None = None, *, timeout: float | None = None
) -> None:
    """Stop serving one version that this agent has published or offered, or by default all of them.

    To roll back, every rank calls this and then publishes again. A copy lives on while a reader
    retains it. Tensors that were served in place are yours again when this returns: their readers
    get `timeout` seconds, by default the agent's, and then fail.

    Example:
        >>> weights.unpublish(other, "policy", version=1)
    """
    channel, number, seconds = _channel_of(agent, name), _number(version), _seconds(agent, timeout)
    channel.unpublish(number, seconds)


def _channel_of(agent: PeerAgent, name: str) -> Channel:
    if not isinstance(agent, PeerAgent):
        raise TypeError(f"the first argument must be a PeerAgent, not a {type(agent).__name__}")
    return channel_of(agent, check_name("name", name))


def _number(version: int | None) -> int | None:
    return None if version is None else check_integer("version", version)


def _seconds(agent: PeerAgent, timeout: float | None) -> float:
    return check_seconds("timeout", timeout, if_none=agent.timeout)


def _check_metadata(metadata: object) -> dict[str, Any]:
    """Return a copy, as a reader will see it."""
    if metadata is None:
        return {}
    try:
        if not isinstance(metadata, Mapping):
            raise TypeError(f"it is a {type(metadata).__name__}")
        tensors, tree = _tree.flatten({"": metadata})
        if tensors:
            raise TypeError(f"it holds a {type(next(iter(tensors.values()))).__name__}")
        plain = _tree.build(tree, tensors.__getitem__)[""]
        return msgspec.msgpack.decode(msgspec.msgpack.encode(plain), type=dict[str, Any])
    except (TypeError, msgspec.ValidationError) as error:
        raise TypeError(f"metadata must map strings to plain values, but {error}") from None
