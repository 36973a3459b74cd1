"""verl's checkpoint engine "meshrdma", which moves weights from the trainer to rollout workers."""

import contextlib
import itertools
import math
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from meshrdma import AuthError, MeshError, PeerAgent, Transfer, start_direct_agent
from meshrdma.integrations.verl._chain import RING, SLOTS, Downstream, Upstream
from meshrdma.integrations.verl._packing import ALIGNMENT, Header, Packer, Unpacker, split

Weight = tuple[str, torch.Tensor]

_MIN_BUCKET_BYTES = 4096
_MAX_SLOT_BYTES = 64 * 2**20  # Larger slots only delay the end of the chain.
_SILENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Member:
    """What a worker's `prepare` tells the driver."""

    contact: str = field(repr=False)
    token: str | None = field(repr=False)  # None stands for MESHRDMA_TOKEN, which never travels.
    slot_bytes: int


@dataclass(frozen=True)
class Place:
    """A worker's place in the chain. The trainer is at position 0."""

    position: int
    upstream: Member | None
    is_last: bool
    slot_bytes: int


class MeshCheckpointEngine(CheckpointEngine):
    """Streams the weights of trainer rank 0 along a chain of the rollout workers.

    Each sync has its own agents, so a sync that fails cannot disturb the next.

    Args:
        bucket_size: The most bytes that it may use, besides the weights that pass through it.
        is_master: verl gives this to trainers. The sender is always the first of them.
        device: Where the buffer and the received tensors are. The default is the current GPU if
            there is one, and otherwise the CPU.
        timeout: The seconds for which it waits on a neighbour that is alive.
    """

    _listener: PeerAgent | None
    _upstream: Upstream | None
    _downstream: Downstream | None

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        device: str | torch.device | None = None,
        timeout: float = 600.0,
    ) -> None:
        if not isinstance(bucket_size, int) or bucket_size < _MIN_BUCKET_BYTES:
            raise ValueError(
                f"bucket_size must be at least {_MIN_BUCKET_BYTES} bytes, not {bucket_size!r}; set "
                "update_weights_bucket_megabytes to 1 or more"
            )
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.bucket_size, self.is_master = bucket_size, is_master
        self._device, self._timeout = _resolve(device), timeout
        self._token = None if os.environ.get("MESHRDMA_TOKEN") else secrets.token_hex(16)
        self._agents = contextlib.ExitStack()
        self.finalize()

    def prepare(self) -> Member:
        self.finalize()  # verl does not call it after a sync that has failed.
        self._listener = self._start_agent(self._token)
        # A ring takes a quarter of the bucket. That leaves room for the tensors that come out of a
        # slot, and for the mapping of a neighbour's ring.
        slot_bytes = min(self.bucket_size // (4 * SLOTS), _MAX_SLOT_BYTES)
        return Member(self._listener.contact, self._token, slot_bytes // ALIGNMENT * ALIGNMENT)

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[Member]
    ) -> tuple[dict[str, list[Place | None]], dict[str, list[Place | None]]]:
        if actor_wg_world_size < 1 or len(metadata) != actor_wg_world_size + rollout_world_size:
            raise ValueError(
                "metadata must hold the result of prepare() from every trainer rank, of which "
                "there is at least one, and then from every rollout worker"
            )
        chain = [metadata[0], *metadata[actor_wg_world_size:]]
        if len({member.token is None for member in chain}) > 1:
            raise AuthError(
                "only some workers have MESHRDMA_TOKEN; set it on every node, or on none"
            )
        slot_bytes = min(member.slot_bytes for member in chain)
        places: list[Place | None] = [
            Place(position, upstream, position == rollout_world_size, slot_bytes)
            for position, upstream in enumerate([None, *chain[:-1]])
        ]
        sender = places[0] if rollout_world_size else None
        return {"place": [sender] + [None] * (actor_wg_world_size - 1)}, {"place": places[1:]}

    def init_process_group(self, place: Place | None) -> None:
        if (listener := self._listener) is None:
            raise RuntimeError("call prepare() before init_process_group()")
        if place is None:
            self.finalize()
            self._is_ready = True
            return
        with self._ending_on_failure():
            shape = SLOTS, place.slot_bytes
            self._ring = listener.empty(RING, shape, torch.uint8, device=self._device)
            if not place.is_last:
                self._downstream = Downstream(listener, _name(place.position + 1), self._timeout)
            if (member := place.upstream) is not None:
                # An agent has one token, and the listener had to choose its own before it knew
                # its neighbour's.
                dialler = self._start_agent(member.token)
                dialler.register_tensor(RING, self._ring, access="none")
                name = _name(place.position - 1)
                self._upstream = Upstream(dialler, member.contact, name, self._timeout)
        self._is_ready = True

    def finalize(self) -> None:
        self._is_ready = False
        self._listener = self._upstream = self._downstream = None
        self._ring = torch.empty(0)
        self._agents.close()

    async def send_weights(
        self, weights: Iterable[Weight] | AsyncIterable[Weight], global_steps: int | None = None
    ) -> None:
        """Return once every rollout worker has the bytes of all the weights."""
        self._begin("send_weights", is_receiver=False)
        remaining = ensure_async_iterator(weights)
        try:
            with self._ending_on_failure():
                if self._downstream is not None:
                    await self._send(remaining, self._downstream)
        except MeshError:
            await _drain(remaining)
            raise
        await _drain(remaining)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncGenerator[Weight, None]:
        """Yield each weight as a tensor of its own, which the caller may keep."""
        self._begin("receive_weights", is_receiver=True)
        upstream, downstream, unpacker = self._upstream, self._downstream, Unpacker()
        assert upstream is not None
        with self._ending_on_failure():
            ahead = None
            for number in itertools.count():
                arrived, read = ahead or await self._fetch(number, upstream)
                await upstream.finish_read(read)
                if downstream is not None:
                    await downstream.offer(arrived)
                    if arrived.is_last:  # So the trainer's success speaks for the whole chain.
                        await downstream.wait_until_free(SLOTS)
                await upstream.release()
                # The next slot may arrive while the caller takes this one. Waiting for it would
                # deadlock, since the upstream's caller may be waiting for ours in a collective.
                can_read_ahead = not arrived.is_last and upstream.has_header()
                ahead = await self._fetch(number + 1, upstream) if can_read_ahead else None
                finished = unpacker.add(arrived, self._ring[number % SLOTS])[::-1]
                self._synchronize()
                while finished:
                    yield finished.pop()
                if arrived.is_last:
                    return

    async def _send(self, weights: AsyncIterator[Weight], downstream: Downstream) -> None:
        indices = itertools.cycle(range(SLOTS))
        packer = Packer(self._ring[next(indices)])
        async for name, tensor in weights:
            for part in split(tensor.detach(), self._ring.shape[1]):
                while not packer.add(name, tensor.shape, part):
                    self._synchronize()
                    await downstream.offer(packer.header)
                    await downstream.wait_until_free(1)
                    packer = Packer(self._ring[next(indices)])
            del tensor, part  # The trainer is about to gather the next one.
        packer.header.is_last = True
        self._synchronize()
        await downstream.offer(packer.header)
        await downstream.wait_until_free(SLOTS)

    async def _fetch(self, number: int, upstream: Upstream) -> tuple[Header, Transfer]:
        header, index = await upstream.next_header(), number % SLOTS
        if self._downstream is not None:
            await self._downstream.wait_until_free(1)
        return header, await upstream.start_read(index, self._ring[index, : header.nbytes])

    def _begin(self, call: str, *, is_receiver: bool) -> None:
        if not self._is_ready:
            raise RuntimeError(f"call prepare() and init_process_group() before each {call}()")
        if is_receiver != (self._upstream is not None):
            raise RuntimeError(
                f"only a {'rollout worker' if is_receiver else 'trainer'} can {call}()"
            )
        self._is_ready = False

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Shut this sync's agents down on an error, which is how the neighbours learn of it."""
        listener = self._listener
        try:
            yield
        except BaseException:
            if self._listener is listener:  # A call that was abandoned may end in a later sync.
                self.finalize()
            raise

    def _synchronize(self) -> None:
        """Finish the copies into and out of the ring, since a peer's read waits for no stream."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _start_agent(self, token: str | None) -> PeerAgent:
        # Ray's address for this node is the one that the other nodes are known to reach.
        host = None
        if ray.is_initialized() and not os.environ.get("MESHRDMA_HOST"):
            host = ray.util.get_node_ip_address().strip("[]")  # type: ignore[no-untyped-call]
        silence = min(self._timeout, _SILENCE_SECONDS)
        agent = start_direct_agent(host=host, token=token, timeout=silence)
        self._agents.callback(agent.shutdown, flush=False)  # Every message has been awaited.
        return agent


CheckpointEngineRegistry.register("meshrdma")(MeshCheckpointEngine)


async def _drain(weights: AsyncIterator[Any]) -> None:
    """Walk the rest of the weights, since every trainer rank must join in gathering each one."""
    async for weight in weights:
        del weight


def _resolve(device: str | torch.device | None) -> torch.device:
    """Give a GPU its index now, because the current one differs from thread to thread."""
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or a CUDA device, not {device!r}')
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def _name(position: int) -> str:
    return f"rollout worker {position - 1}" if position else "trainer rank 0"
