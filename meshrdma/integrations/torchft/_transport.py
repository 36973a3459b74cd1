"""Serves a checkpoint from where it lies, and reads it.

Each `send_checkpoint` registers its buffers under names that are never used again, and a manifest
under the step's name. A receiver retains the manifest, which makes `disallow_checkpoint` wait for
it. It reads under a lease that `disallow_checkpoint` ends, so it cannot get a state that has
changed even if that wait runs out.
"""

import logging
import secrets
import threading
import time
from datetime import timedelta
from typing import NamedTuple, TypeVar, cast

import msgspec
from torchft.checkpointing.transport import CheckpointTransport

import meshrdma
from meshrdma.integrations.torchft import _memory, _state

T = TypeVar("T")

_log = logging.getLogger(__name__)

_LEASE_SECONDS = timedelta(days=365).total_seconds()  # The lease lasts until it is revoked.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # between a receiver's looks for its step
_UNREGISTER_SECONDS = 1.0
_NOT_SERVED = (meshrdma.RegionNotFound, meshrdma.StaleRegion, meshrdma.LeaseExpired)


class _Manifest(msgspec.Struct):
    lease: str
    buffers: list[str]
    tree: _state.Node


class _Served(NamedTuple):
    names: list[str]
    lease: meshrdma.Lease
    timeout: float


class MeshTransport(CheckpointTransport[T]):
    """Pass one to torchft's `Manager` as its `checkpoint_transport`.

    Args:
        agent: The agent to use, which the caller shuts down. By default the transport starts a
            direct agent of its own, which needs MESHRDMA_TOKEN to reach other hosts.
    """

    def __init__(self, agent: meshrdma.PeerAgent | None = None) -> None:
        if not isinstance(agent, meshrdma.PeerAgent | None):
            raise TypeError(f"agent must be a PeerAgent or None, not {type(agent).__name__}")
        self._owns_agent = agent is None
        self._agent = meshrdma.start_direct_agent() if agent is None else agent
        self._prefix = f"torchft-{secrets.token_hex(8)}"  # Transports may share an agent.
        self._metadata = f"{self._prefix} {self._agent.contact}"
        self._lock = threading.Lock()  # torchft sends on one thread, and disallows on another.
        self._served: _Served | None = None

    def metadata(self) -> str:
        """Return the string by which receivers find this transport. It holds no token."""
        return self._metadata

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta
    ) -> None:
        """Serve the state in place of any earlier one. This does not wait for `dst_ranks`."""
        with self._lock:
            self._stop_serving()
            tree, buffers = _state.take_apart(state_dict)
            lease = self._agent.lend(_LEASE_SECONDS)
            unique = f"{self._prefix}.{secrets.token_hex(8)}"
            regions: dict[str, object] = {
                f"{unique}.{index}": it for index, it in enumerate(buffers)
            }
            manifest = msgspec.msgpack.encode(_Manifest(lease.id, list(regions), tree))
            regions[_manifest_name(self._prefix, step)] = manifest
            try:
                self._agent.register_tensors(regions, access="r", listed=False)
            except BaseException:
                lease.revoke()
                raise
            self._served = _Served(list(regions), lease, max(timeout.total_seconds(), 0))

    def disallow_checkpoint(self) -> None:
        """Stop serving. Receivers that have begun get the send's `timeout` to finish."""
        with self._lock:
            self._stop_serving()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        """Return the whole state that the source serves for `step`, in new host memory."""
        prefix, _, contact = metadata.partition(" ")
        if not (prefix.startswith("torchft-") and contact):
            raise ValueError(
                f"replica {src_rank} does not use MeshTransport; pass one as the "
                "checkpoint_transport of every replica's Manager"
            )
        seconds = timeout.total_seconds()
        deadline = time.monotonic() + seconds
        pause = _FIRST_PAUSE
        cause: Exception | None = None
        while time.monotonic() < deadline:
            try:
                peer = self._agent.connect_to(contact).peer_alias
                return self._read(peer, _manifest_name(prefix, step), deadline)
            except _NOT_SERVED as error:
                # The source has yet to send this step, or it may send it again.
                cause = error.with_traceback(None)  # The traceback holds what has been read.
                time.sleep(min(pause, _until(deadline)))
                pause = min(2 * pause, _LONGEST_PAUSE)
            except meshrdma.TransferTimeout as error:
                cause = error.with_traceback(None)
                break
            except (meshrdma.AuthError, meshrdma.PeerUnavailable) as error:
                raise type(error)(
                    f"cannot heal from replica {src_rank}: {error}. If that replica is alive, give "
                    "all replicas the same MESHRDMA_TOKEN, which they need on different hosts"
                ) from error
        raise TimeoutError(
            f"timed out after {seconds:g} s while receiving step {step} from replica {src_rank}"
        ) from cause

    def shutdown(self, wait: bool = True) -> None:
        """Stop serving. With `wait`, receivers that have begun may finish first."""
        with self._lock:
            self._stop_serving(wait)
            if self._owns_agent:
                self._agent.shutdown()

    def _read(self, peer: str, name: str, deadline: float) -> T:
        agent = self._agent
        with agent.retain(peer, name, timeout=_until(deadline)).wait() as retention:
            encoded = retention.tensor.read(timeout=_until(deadline)).wait()
            manifest = msgspec.msgpack.decode(encoded, type=_Manifest)
            buffers = []
            if manifest.buffers:
                remote = agent.remote_async(peer, manifest.buffers, timeout=_until(deadline)).wait()
                buffers = _memory.allocate([it.nbytes for it in remote])
                remote.read(buffers, lease=manifest.lease, timeout=_until(deadline)).wait()
        return cast(T, _state.put_together(manifest.tree, buffers))

    def _stop_serving(self, wait: bool = True) -> None:
        if self._served is None:
            return
        served, self._served = self._served, None
        patience = served.timeout if wait else 0
        try:
            ending = self._agent.unregister_when_released(served.names, timeout=patience)
            ending.wait(patience + _UNREGISTER_SECONDS)
        except (TimeoutError, meshrdma.PeerUnavailable) as error:
            # A frozen receiver must not stop the training, and the lease makes its read fail.
            _log.warning("a receiver of the checkpoint does not answer: %s", error)
        finally:
            served.lease.revoke()


def _manifest_name(prefix: str, step: int) -> str:
    return f"{prefix}.step-{step}"


def _until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
