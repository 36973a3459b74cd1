"""`PeerAgent`, which checks its arguments and hands the work to the runtime."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, overload

import msgspec

from ctrlplane._schema.arguments import check_integer, check_name, check_seconds
from ctrlplane._schema.limits import MAX_CONCURRENCY, MAX_QP_NUM
from ctrlplane._schema.models import Access, AgentSummary, ConnectionSpec, Resource
from meshrdma import _core
from meshrdma._api.assignments import Assignment
from meshrdma._api.connection import Connection
from meshrdma._api.submitter import Submitter
from meshrdma._base.settings import deadline_of
from meshrdma._core import READ, WRITE, LocalRegion, Notification, RemoteRegion, Transfer
from meshrdma._cuda import devices
from meshrdma._cuda.streams import check_stream
from meshrdma._errors import TransportUnavailable
from meshrdma._fleet.commands import Command
from meshrdma._futures import coroutines
from meshrdma._futures.callbacks import check_callback
from meshrdma._memory.registry import ACCESS_BITS
from meshrdma._memory.span import Span, span_of, span_of_pointer
from meshrdma._messaging import active_messages
from meshrdma._runtime.runtime import Runtime
from meshrdma._tensors.remote import RemoteTensor, RemoteTensors, remote_view
from meshrdma._transports.selection import check_transports


class PeerAgent:
    """One member of the mesh, from `start_peer_agent`. Any thread may call any method."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._submitter = Submitter(runtime)

    @property
    def alias(self) -> str:
        return self._runtime.alias

    def shutdown(self, *, flush: bool = True) -> None:
        """Leave the mesh and release all memory. Twice is harmless.

        It first finishes the writes, sends and notifications under way, for as long as they make
        progress, and raises DeliveryError for any that fail unseen. With `flush=False` it cancels
        them at once, and only logs that. Reads and receives that are left fail.
        """
        self._runtime.shutdown(flush=bool(flush))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.shutdown(flush=error is None or (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        return f"<PeerAgent {self.alias!r}>"

    # Discovery

    def list_agents(
        self,
        select: Mapping[str, object] | None = None,
        *,
        at_least: int = 0,
        timeout: float | None = None,
    ) -> list[str]:
        """The aliases in this scope, this agent's included, that carry all the labels in `select`.

        Waits until there are `at_least`; after `timeout` seconds it raises TimeoutError.
        """
        with self._runtime.control_client() as client:
            return client.list_agents(select, at_least=at_least, timeout=timeout)

    def list_mem_keys(self, peer: str | None = None) -> list[str]:
        """The sorted names of a peer's regions, or of this agent's. Empty for an unknown peer."""
        if peer is None or peer == self.alias:
            return sorted(self._live().registry.names())
        return resource["memory_keys"] if (resource := self.get_resource(peer)) else []

    def get_resource(self, peer: str | None = None) -> dict[str, Any] | None:
        """A peer's host, labels, NICs, regions, status and load as plain JSON. None if unknown."""
        runtime = self._live()
        if peer is not None and peer != self.alias:
            with runtime.control_client() as client:
                return client.get_resource(peer)
        report = runtime.read_locked(runtime.reporter.report)
        summary = AgentSummary.of(runtime.presence.record, report, report.state)
        resource = Resource.with_regions(summary, runtime.registry.descriptions())
        plain: dict[str, Any] = msgspec.to_builtins(resource)
        return plain

    def on_peer(self, callback: Callable[[str, str], object]) -> None:
        """Call `callback(alias, "joined" | "lost")` on the callback thread, for the agents that
        are in the scope now and for every later change."""
        runtime = self._live()
        check_callback(callback)
        runtime.callbacks.start()
        runtime.event_loop.post(runtime.link_manager.peer_events.subscribe, callback)
        runtime.event_loop.run_soon(runtime.presence.follow_everyone)

    # Fleet

    def on_command(
        self, name: str, handler: Callable[[Command], object], concurrency: int = 1
    ) -> None:
        """Take commands of that name, up to `concurrency` at once, each on a thread of its own.

        What `handler(command)` returns is the job's result, and must be JSON. If it raises, the
        job fails. A later call replaces the handler.
        """
        if not callable(handler):
            raise TypeError(f"handler must be callable, not {type(handler).__name__}")
        concurrency = check_integer("concurrency", concurrency, 1, MAX_CONCURRENCY)
        runtime, name = self._live(), check_name("command", name)
        runtime.event_loop.run_soon(lambda: runtime.commands.register(name, handler, concurrency))

    def set_status(self, status: Mapping[str, object]) -> None:
        """Replace the JSON object that this agent's heartbeats carry. Never blocks."""
        self._live().reporter.set_status(status)

    def wait_stopped(self, timeout: float | None = None) -> bool:
        """Block until a `stop`, a finished `drain` or a shutdown. False if `timeout` runs out.

        The agent goes on serving until you shut it down.
        """
        seconds = None if timeout is None else check_seconds("timeout", timeout)
        self._runtime.check_not_inherited()
        return self._runtime.lifecycle.await_end(seconds)

    def stats(self) -> dict[str, Any]:
        """Counts of the transfers that this agent has submitted: in all, by transport, by peer."""
        runtime = self._runtime
        runtime.check_not_inherited()
        return runtime.reporter.stats(runtime.read_locked(runtime.transfer_stats.snapshot))

    # Connections

    def connect_to(
        self,
        peer_alias: str,
        local_device: str | None = None,
        peer_device: str | None = None,
        ib_port: int | None = 1,
        qp_num: int | None = 1,
        *,
        transport: str | None = None,
    ) -> Connection:
        """Declare a connection and return at once. The agent makes it and keeps it up.

        One side asking is enough, and the peer may start later. Naming an RDMA device asks for
        rdma. `qp_num` is the number of queue pairs on each rail, or of tcp streams.
        """
        runtime, alias = self._live(), self._other(peer_alias)
        if transport is not None:
            (transport,) = check_transports("transport", [transport])
            if reason := runtime.transports.why_not(transport):
                raise TransportUnavailable(f"this agent cannot use {transport}: {reason}")
        spec = ConnectionSpec(
            transport,
            None if local_device is None else check_name("local_device", local_device),
            None if peer_device is None else check_name("peer_device", peer_device),
            1 if ib_port is None else check_integer("ib_port", ib_port, 1, 255),
            1 if qp_num is None else check_integer("qp_num", qp_num, 1, MAX_QP_NUM),
        )
        runtime.event_loop.run_soon(lambda: runtime.link_manager.declare(alias, spec))
        return Connection(runtime, alias)

    def query_connection(self, peer: str) -> Connection | None:
        """The connection to `peer`, if either side has declared one."""
        connection = Connection(self._live(), check_name("peer", peer))
        return None if connection.state == "disconnected" else connection

    def get_connections(self) -> dict[str, dict[str, Connection]]:
        """Each peer's connections by id, as in DLSlime. There is one, and its id is the alias."""
        found = map(self.query_connection, self._live().link_manager.reconcilers.copy())
        return {each.peer_alias: {each.peer_alias: each} for each in found if each}

    def disconnect(self, peer: str) -> None:
        """End all access between the two. That run of `peer` is refused until `connect_to`."""
        runtime, alias = self._live(), self._other(peer)
        runtime.call_or_postpone(
            lambda: runtime.event_loop.call(runtime.link_manager.disconnect(alias))
        )

    # Memory

    def register_tensor(self, name: str, tensor: Any, access: Access = "rw") -> LocalRegion:
        """Offer a torch tensor, a numpy array, or a DLPack or buffer object to peers.

        Peers reach its elements and nothing between them. They stay alive and in place
        until it is unregistered. `access` is what peers may do: "rw", "r" or "none". An earlier
        registration of that name ends.
        """
        return self.register_tensors({check_name("region name", name): tensor}, access)[name]

    def register_tensors(
        self, tensors: Mapping[str, Any], access: Access = "rw"
    ) -> dict[str, LocalRegion]:
        """Register all of them in one step, or none."""
        registry = self._live().registry
        if not isinstance(access, str) or access not in ACCESS_BITS:
            raise ValueError(f'access must be "rw", "r" or "none", not {access!r}')
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
        spans: dict[str, Span] = {}
        try:
            for name, tensor in tensors.items():
                check_name("region name", name)
                spans[name] = span_of(tensor)
        except BaseException as error:
            error.add_note(f"while registering {name!r}")
            for span in spans.values():
                span.release()
            raise
        return registry.register(spans, access)

    def empty(
        self, name: str, shape: int | Iterable[int], dtype: Any, *, device: Any = "cpu"
    ) -> Any:
        """Allocate and register a tensor that same-host peers map directly, which is fastest.

        A torch dtype gives a torch tensor, and any other a numpy array; or on "cuda", an
        object with `__cuda_array_interface__`.
        """
        runtime = self._live()
        check_name("region name", name)
        sizes = tuple(
            check_integer("each size in shape", size, 0, sys.maxsize)
            for size in (shape if isinstance(shape, Iterable) else [shape])
        )
        if gpu := devices.parse(device):
            tensor, arena_offset = devices.empty(sizes, dtype, gpu), -1
        else:
            tensor, arena_offset = runtime.arena.empty(sizes, dtype)
        span = span_of(tensor)
        span.arena_offset = arena_offset
        runtime.registry.register({name: span}, "rw")
        return tensor

    def register_memory_region(self, name: str, ptr: int, offset: int, length: int) -> LocalRegion:
        """Offer the bytes `[ptr, ptr + length)`, which you must keep alive until unregistered.

        `offset` never moves the region: a tensor's `data_ptr()` includes its storage offset.
        """
        registry = self._live().registry
        check_name("region name", name)
        span = span_of_pointer(ptr, offset, length, stacklevel=3)
        return registry.register({name: span}, "rw" if span.writable else "r")[name]

    def unregister_memory_region(self, name: str) -> bool:
        """End a registration of any kind. On return no peer touches another byte of it.

        Returns True, as in DLSlime. If it raises PeerUnavailable the memory is still in use.
        """
        runtime, name = self._live(), check_name("region name", name)
        current = runtime.registry.find(name)
        runtime.call_or_postpone(lambda: runtime.registry.unregister(name, current))
        return True

    @overload
    def get_handle(self, name: str, peer: None = None) -> LocalRegion: ...
    @overload
    def get_handle(self, name: str, peer: str) -> RemoteRegion: ...
    def get_handle(self, name: str, peer: str | None = None) -> LocalRegion | RemoteRegion:
        """A handle on this agent's region, or on a peer's, connecting to it if need be."""
        check_name("region name", name)
        if peer is None or peer == self.alias:
            return self._live().registry.handle(name)
        return self._submitter.resolve(self._other(peer), [name])[name]

    # Tensors

    @overload
    def remote(self, peer: str, name: str) -> RemoteTensor: ...
    @overload
    def remote(self, peer: str, name: list[str] | tuple[str, ...]) -> RemoteTensors: ...
    def remote(self, peer: str, name: str | Iterable[str]) -> RemoteTensor | RemoteTensors:
        """A peer's tensor, to index, read and write; or for a list of names, all of them at once.

        The first use of a name asks the peer, connecting to it if need be.
        """
        names = _names(name)
        found = self._submitter.resolve(self._other(peer), names)
        return remote_view(self._engine, found, name if isinstance(name, str) else names)

    def remote_async(
        self, peer: str, name: str | Iterable[str], *, timeout: float | None = None
    ) -> Transfer:
        """As `remote`, but it never blocks: that is the transfer's result."""
        runtime, alias, names = self._live(), self._other(peer), _names(name)

        async def look_up() -> RemoteTensor | RemoteTensors:
            found, missing = self._submitter.known(alias, names)
            found |= await runtime.link_manager.resolve(alias, missing) if missing else {}
            return remote_view(self._engine, found, name if isinstance(name, str) else names)

        return coroutines.run_as_transfer(
            self._engine,
            runtime.event_loop,
            look_up,
            f"the lookup at peer {alias!r}",
            deadline=deadline_of(timeout),
        )

    # Notifications and messages

    def notify(self, peer: str, payload: bytes, *, timeout: float | None = None) -> Transfer:
        """Send up to 1 MiB, after the notifications submitted before it. Done once it is there."""
        messenger, am = self._live().messenger, active_messages.notification(payload)
        return messenger.post(self._other(peer), am, deadline_of(timeout))

    def next_notification(self, *, timeout: float | None = None) -> Transfer:
        """The next `Notification` from any peer. Dropping or cancelling the transfer loses none."""
        return self._live().engine.receive(_core.NOTIFICATION, "", deadline_of(timeout))

    def poll_notifications(self) -> list[Notification]:
        """Those that have arrived, oldest first. Never blocks."""
        return self._live().engine.poll_notifications()

    def write_with_imm(
        self,
        peer: str,
        assignments: Sequence[Assignment],
        imm_data: int = 0,
        stream: Any = None,
        *,
        timeout: float | None = None,
    ) -> Transfer:
        """As `write`; once the bytes have landed, the peer's `imm_recv` gets a 32-bit number."""
        am = active_messages.immediate(imm_data)
        return self._submitter.tuples(WRITE, peer, assignments, am, stream, timeout)

    def imm_recv(self, peer: str, stream: Any = None, *, timeout: float | None = None) -> Transfer:
        """The number of that peer's next `write_with_imm`, as the result and as `imm_data()`."""
        check_stream(stream)  # No local memory is involved, so there is nothing to wait for.
        return self._live().messenger.receive_immediate(self._other(peer), deadline_of(timeout))

    def send(
        self, peer: str, data: Any, stream: Any = None, *, timeout: float | None = None
    ) -> Transfer:
        """Send the bytes of a tensor, or of `(ptr, offset, length)`, to the peer's `recv`.

        Up to 1 MiB it is done once it is there. A larger one is done once it has been received.
        """
        return self._live().messenger.send(self._other(peer), data, stream, deadline_of(timeout))

    def recv(
        self, peer: str, data: Any, stream: Any = None, *, timeout: float | None = None
    ) -> Transfer:
        """Receive that peer's next message into a tensor, or into `(ptr, offset, length)`.

        The result is its size in bytes. If it does not fit, that is OutOfBounds and it is kept.
        """
        return self._live().messenger.receive(self._other(peer), data, stream, deadline_of(timeout))

    # Byte ranges. These are hot paths, so they try the engine before any check in Python. `read`
    # and `write` have no keyword-only argument, since CPython calls such functions more slowly.

    def read(
        self,
        peer: str,
        assignments: Sequence[Assignment],
        stream: Any = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Copy ranges of a peer's regions into this agent's. Each assignment is one of

        - `(local_handle, remote_handle, remote_offset, local_offset, length)`
        - `(name, local_offset, remote_offset, length)`
        - `(local_name, remote_name, local_offset, remote_offset, length)`

        The whole batch is checked before any byte moves. After `timeout` seconds the transfer is
        cancelled, and fails with TransferTimeout; so it is for every call that takes one.
        """
        if stream is None and timeout is None:
            transfer = self._engine.submit(READ, peer, assignments)
            if transfer is not None:
                return transfer
        return self._submitter.tuples(READ, peer, assignments, None, stream, timeout)

    def write(
        self,
        peer: str,
        assignments: Sequence[Assignment],
        stream: Any = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Copy ranges of this agent's regions into a peer's. Assignments are as for `read`."""
        if stream is None and timeout is None:
            transfer = self._engine.submit(WRITE, peer, assignments)
            if transfer is not None:
                return transfer
        return self._submitter.tuples(WRITE, peer, assignments, None, stream, timeout)

    def read_many(
        self,
        local: LocalRegion,
        remote: RemoteRegion,
        *,
        local_offsets: Any,
        remote_offsets: Any,
        lengths: Any,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Read many pieces of one region, given as integer arrays; `lengths` may be one number.

        The arrays may be reused as soon as this returns. int64 ones need no conversion.
        """
        return self._submitter.arrays(
            READ, local, remote, (local_offsets, remote_offsets, lengths), notify, stream, timeout
        )

    def write_many(
        self,
        local: LocalRegion,
        remote: RemoteRegion,
        *,
        local_offsets: Any,
        remote_offsets: Any,
        lengths: Any,
        notify: bytes | None = None,
        stream: Any = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Write many pieces of one region. The arguments are as for `read_many`."""
        return self._submitter.arrays(
            WRITE, local, remote, (local_offsets, remote_offsets, lengths), notify, stream, timeout
        )

    def _live(self) -> Runtime:
        self._runtime.check()
        return self._runtime

    def _other(self, peer: object) -> str:
        return self._submitter.other(peer)


def _names(name: object) -> list[str]:
    is_one = isinstance(name, str | bytes) or not isinstance(name, Iterable)
    given: Any = [name] if is_one else name
    if not (names := [check_name("region name", each) for each in given]):
        raise ValueError("the list of names is empty")
    return names
