"""`PeerAgent`, which checks its arguments and hands the work to the runtime."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, overload

import msgspec

from ctrlplane._schema.arguments import (
    FOREVER,
    check_callable,
    check_integer,
    check_name,
    check_seconds,
)
from ctrlplane._schema.json_values import plain_json
from ctrlplane._schema.limits import MAX_CONCURRENCY, MAX_QP_NUM, MAX_VALUE_BYTES
from ctrlplane._schema.models import Access, AgentSummary, ConnectionSpec, Resource
from meshrdma._api import retention
from meshrdma._api.announcements import Announcements
from meshrdma._api.assignments import Assignment
from meshrdma._api.connection import Connection, connect
from meshrdma._api.dlslime_forms import FromDlslime, dlslime, general_form, or_dlslime
from meshrdma._api.lease import Lease
from meshrdma._api.submitter import Submitter
from meshrdma._base.settings import deadline_of
from meshrdma._core import READ, WRITE, AgentBase, LocalRegion, Notification, RemoteRegion, Transfer
from meshrdma._cuda import devices
from meshrdma._cuda.streams import check_stream
from meshrdma._errors import TransportUnavailable
from meshrdma._fleet.commands import Command
from meshrdma._futures import coroutines
from meshrdma._memory.registry import ACCESS_BITS
from meshrdma._memory.span import Span, span_of, span_of_pointer
from meshrdma._messaging import active_messages
from meshrdma._runtime.runtime import Runtime
from meshrdma._tensors.remote import RemoteTensor, RemoteTensors, remote_view
from meshrdma._transports.selection import KNOWN, check_transports


class PeerAgent(AgentBase):
    """One member of a mesh. It registers tensors, and reads and writes those of its peers.

    `start_peer_agent` or `start_direct_agent` makes one, and calling the class is the same as
    calling `start_peer_agent`. Any thread may call any method. Leaving a `with` block shuts the
    agent down. A `peer` argument is another agent's alias.

    A call that returns a `Transfer` does not wait for it. If the call takes `timeout`, the transfer
    is cancelled after that many seconds and fails with `TransferTimeout`. If it takes `stream`, the
    transfer starts after the work that is queued on that CUDA stream. If it takes `lease`, which
    is the `id` of the peer's `Lease`, the transfer fails with `LeaseExpired` unless that lease was
    live from its first byte to its last.

    Example:
        >>> agent.remote("prefill", "kv")[1].read().wait().tolist()
        [4, 5, 6, 7]
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._attach(dlslime().start_native(*arguments, **options)._runtime)

    @classmethod
    def _of(cls, runtime: Runtime) -> Self:
        agent = cls.__new__(cls)
        agent._attach(runtime)
        return agent

    def _attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime.engine
        self._submitter = Submitter(runtime)
        self._other = self._submitter.other

    @property
    def alias(self) -> str:
        """The name by which peers know this agent.

        Example:
            >>> agent.alias
            'decode'
        """
        return self._runtime.alias

    @property
    def ctrl_url(self) -> str | None:
        """The URL of this agent's control plane, or None if it has none.

        Example:
            >>> agent.ctrl_url == ctrl.url
            True
        """
        presence = self._runtime.presence
        return presence.client.url if presence.has_control_plane else None

    @property
    def contact(self) -> str:
        """A short string with which a peer's `connect_to` reaches this run of this agent.

        It needs no control plane, and no escaping in JSON or a URL. If the agent has a token, the
        contact is of use only to those who have that token too.

        Example:
            >>> agent.connect_to(other.contact).wait().state
            'connected'
        """
        return self._runtime.contacts.own

    @property
    def timeout(self) -> float:
        """The seconds after which a silent peer has failed, as given to `start_peer_agent`.

        Example:
            >>> agent.timeout
            30.0
        """
        return self._runtime.settings.timeout

    def on_shutdown(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once the agent has shut down, on the thread that shuts it down.

        Example:
            >>> agent.on_shutdown(lambda: print("gone"))
            >>> agent.shutdown()
            gone
        """
        check_callable("callback", callback)
        self._live().on_shutdown.append(callback)

    def transfer_from(
        self,
        future: Future[Any],
        *,
        on_cancel: Callable[[], object] | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Return a transfer that ends as a `concurrent.futures.Future` does, for work of your own.

        Without `on_cancel` the transfer cannot be cancelled. With it, a cancel, the `timeout` or a
        shutdown calls `on_cancel()`, which must not block and should make the future end soon. The
        transfer never ends before the future has, and a shutdown waits for that.

        Example:
            >>> from concurrent.futures import ThreadPoolExecutor
            >>> with ThreadPoolExecutor() as pool:
            ...     agent.transfer_from(pool.submit(sum, [1, 2])).wait()
            3
        """
        if not isinstance(future, Future):
            raise TypeError(f"expected a concurrent.futures.Future, not {type(future).__name__}")
        if on_cancel is not None:
            check_callable("on_cancel", on_cancel)
        event_loop, deadline = self._live().event_loop, deadline_of(timeout)
        return coroutines.follow(self._engine, event_loop, future, on_cancel, deadline)

    def retry_on_shortage(self, start: Callable[[], object]) -> None:
        """Call `start` now, and again every 0.1 s for as long as it raises `OutOfResources`.

        This is for work of your own that has no caller to fail, such as starting a thread. The
        retries need no new thread, and end at shutdown. They run on the agent's event loop, so
        `start` must not block. A finalizer may call this.

        Example:
            >>> agent.retry_on_shortage(lambda: print("started"))
            started
        """
        check_callable("start", start)
        self._runtime.event_loop.insist(start)

    def join(
        self,
        transfers: Iterable[Transfer],
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Return one transfer that ends once all of these have. Its result lists their results.

        If a part fails, the others are cancelled and the join fails with that part's error. A
        cancel or the `timeout` cancels every part. The parts may be with different peers, done
        already, or joins, but not receives. Dropping them or the join stops nothing.

        `notify` is sent once to each peer of the parts, after all of them have succeeded. As with
        any `notify`, the join is done only once those peers' agents have it, and it is too late to
        cancel once it has been sent. If a part's peer has never been linked, this call connects.

        Example:
            >>> kv = agent.remote("prefill", "kv")
            >>> joined = agent.join([kv[0].read(), kv[2].read()], notify=b"done")
            >>> [row.tolist() for row in joined.wait()]
            [[0, 1, 2, 3], [8, 9, 10, 11]]
        """
        return self._submitter.join(transfers, notify, timeout)

    def shutdown(self, *, flush: bool = True) -> None:
        """Leave the mesh and release all registered memory. Calling it again does nothing.

        It first finishes the writes, sends and notifications that are under way, for as long as
        they make progress. It raises `DeliveryError` for those that fail, unless the program has
        already seen their errors. With `flush=False` it cancels them at once and only logs that.
        Reads and receives that are unfinished fail.

        Example:
            >>> _ = agent.notify("prefill", b"bye")
            >>> agent.shutdown()
            >>> other.next_notification().wait().payload
            b'bye'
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
        """Return the sorted aliases of this scope's agents that have all the labels in `select`.

        This agent counts too. The call waits until there are `at_least` of them, and raises
        `TimeoutError` after `timeout` seconds.

        Example:
            >>> agent.list_agents({"role": "prefill"}, at_least=1, timeout=10)
            ['prefill']
        """
        with self._runtime.control_client() as client:
            return client.list_agents(select, at_least=at_least, timeout=timeout)

    @or_dlslime
    def list_mem_keys(self, peer: str | None = None) -> list[str]:
        """Return the sorted names of a peer's regions, or of this agent's own.

        The list is empty for an unknown peer.

        Example:
            >>> agent.list_mem_keys("prefill")
            ['kv']
        """
        if peer is None or peer == self.alias:
            return sorted(self._live().registry.names())
        return resource["memory_keys"] if (resource := self.get_resource(peer)) else []

    @or_dlslime
    def get_resource(self, peer: str | None = None) -> dict[str, Any] | None:
        """Describe a peer, or this agent, as plain JSON. Return None for an unknown peer.

        The keys are those of `ctrlplane.Client.get_resource`.

        Example:
            >>> agent.get_resource("prefill")["regions"]["kv"]["shape"]
            [3, 4]
        """
        runtime = self._live()
        if peer is not None and peer != self.alias:
            with runtime.control_client() as client:
                if (record := runtime.presence.fetch_record(check_name("alias", peer))) is None:
                    return None
                runtime.event_loop.call(runtime.link_manager.ask_to_publish(record))
                return client.get_resource(peer)
        report = runtime.read_locked(runtime.reporter.report)
        summary = AgentSummary.of(runtime.presence.record, report, report.state)
        resource = Resource.with_regions(summary, runtime.registry.descriptions())
        plain: dict[str, Any] = msgspec.to_builtins(resource)
        return plain

    def on_peer(self, callback: Callable[[str, str], object]) -> None:
        """Call `callback(alias, event)` whenever an agent joins the scope or is lost.

        The event is "joined" or "lost". The agents that are there now are reported as "joined"
        first. Callbacks run on the agent's callback thread.

        Example:
            >>> events = queue.Queue()
            >>> agent.on_peer(lambda alias, event: events.put((alias, event)))
            >>> events.get()
            ('prefill', 'joined')
        """
        runtime = self._live()
        check_callable("callback", callback)
        runtime.callbacks.start()
        runtime.event_loop.post(runtime.link_manager.peer_events.subscribe, callback)
        runtime.event_loop.run_soon(runtime.presence.follow_everyone)

    def announce(self, topic: str, value: object) -> None:
        """Set this agent's JSON value under a topic, for any agent of the scope to read.

        None removes the value, and so does the agent's end. Others can read it once this returns,
        unless the control plane is down; the agent then announces it when that is back.

        Example:
            >>> agent.announce("ready", {"step": 3})
        """
        runtime, topic = self._live(), check_name("topic", topic)
        plain, presence = plain_json("value", value, MAX_VALUE_BYTES), runtime.presence

        def publish() -> int:
            runtime.registry.listing.publish()  # The value may speak of regions.
            return presence.publish_announcement(topic, plain)

        presence.await_published(runtime.event_loop.run(publish))

    def announcements(
        self, topic: str, *, since: str | None = None, timeout: float | None = None
    ) -> Announcements:
        """Return what the scope's agents have announced under a topic.

        If `since` is the `tag` of an earlier result, wait until something has changed. When
        `timeout` seconds run out, the result is the same as before.

        Example:
            >>> before = agent.announcements("ready")
            >>> other.announce("ready", True)
            >>> agent.announcements("ready", since=before.tag).by_peer
            {'prefill': True}
        """
        topic, since = (
            check_name("topic", topic),
            None if since is None else check_name("since", since),
        )
        with self._runtime.control_client() as client:
            found = client._announcements(topic, since, timeout)
        return Announcements(found.by_peer, found.tag)

    def topics(self, prefix: str) -> list[str]:
        """Return the scope's announced topics that begin with `prefix`, in sorted order.

        It searches up to 20,000 topics, and returns up to 1,000.

        Example:
            >>> other.announce("loaded/llama", True)
            >>> agent.topics("loaded/")
            ['loaded/llama']
        """
        prefix = check_name("prefix", prefix)
        with self._runtime.control_client() as client:
            return sorted(prefix + rest for rest in client._topics(prefix))

    # Fleet

    def on_command(
        self, name: str, handler: Callable[[Command], object], concurrency: int = 1
    ) -> None:
        """Run `handler(command)` for each job of that name that the control plane gives this agent.

        Up to `concurrency` handlers run at once, each on a thread of its own. The handler's return
        value is the job's result, and must be JSON. If the handler raises, the job fails. A later
        call with the same name replaces the handler.

        Example:
            >>> agent.on_command("double", lambda command: 2 * command.args)
            >>> client.submit("double", 21).result()
            42
        """
        check_callable("handler", handler)
        concurrency = check_integer("concurrency", concurrency, 1, MAX_CONCURRENCY)
        runtime, name = self._live(), check_name("command", name)
        runtime.event_loop.run_soon(lambda: runtime.commands.register(name, handler, concurrency))

    def set_status(self, status: Mapping[str, object]) -> None:
        """Replace the JSON object that this agent reports to the control plane. It never blocks.

        Example:
            >>> agent.set_status({"model": "ready"})
            >>> agent.get_resource()["status"]
            {'model': 'ready'}
        """
        self._live().reporter.set_status(status)

    def wait_stopped(self, timeout: float | None = None) -> bool:
        """Block until the agent is told to stop, has finished draining, or is shut down.

        It returns True then, and False if `timeout` seconds run out first. The agent goes on
        serving until you shut it down.

        Example:
            >>> client.stop("decode")
            >>> agent.wait_stopped()
            True
        """
        seconds = check_seconds("timeout", timeout, if_none=FOREVER)
        self._runtime.check_not_inherited()
        return self._runtime.lifecycle.await_end(seconds)

    def stats(self) -> dict[str, Any]:
        """Count the transfers that this agent has submitted: in all, by transport and by peer.

        Example:
            >>> _ = agent.remote("prefill", "kv").read().wait()
            >>> agent.stats()["peers"]["prefill"]["bytes_read"]
            48
        """
        runtime = self._runtime
        runtime.check_not_inherited()
        return runtime.reporter.stats(runtime.read_locked(runtime.transfer_stats.snapshot))

    # Connections

    @or_dlslime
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
        """Declare a connection to a peer, and return at once. The agent makes it and keeps it up.

        It is enough for one side to ask, and the peer may start later. The first transfer with a
        peer connects too, so this call is needed only to connect early, to choose how, or to give
        a peer's `contact`. Repeating it is cheap.

        Args:
            peer_alias: The peer's alias or its `contact`. After a contact, use the connection's
                `peer_alias` as the alias. A contact that was not made with this agent's token
                raises `AuthError`, and a malformed one `ValueError`.
            local_device: This agent's RDMA device. Naming one asks for the rdma transport.
            peer_device: The peer's RDMA device. Naming one asks for the rdma transport.
            ib_port: The port of the device. 1 means the first active port.
            qp_num: The number of queue pairs on each pair of NICs, or the least number of tcp
                sockets for large transfers in each direction. 1 means as many as the NICs need.
            transport: "local", "rdma" or "tcp". By default the best one that works is used.

        Example:
            >>> agent.connect_to("prefill", transport="tcp").wait().transport
            'tcp'
        """
        runtime = self._live()
        if transport is not None and transport not in KNOWN:
            transport = dlslime().transport_of(transport)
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
        return connect(runtime, peer_alias, spec, self._other)

    @or_dlslime
    def query_connection(self, peer: str) -> Connection | None:
        """Return the connection to `peer` if either side has declared one, and otherwise None.

        Example:
            >>> agent.query_connection("prefill") is None
            True
        """
        connection = Connection(self._live(), check_name("peer", peer))
        return None if connection.state == "disconnected" else connection

    def get_connections(self) -> dict[str, dict[str, Connection]]:
        """Return every connection, as `{peer: {peer: connection}}`. Each peer has one.

        Example:
            >>> _ = agent.connect_to("prefill").wait()
            >>> list(agent.get_connections())
            ['prefill']
        """
        manager = self._live().link_manager
        found = map(self.query_connection, [*manager.declaring.copy(), *manager.reconcilers.copy()])
        return {each.peer_alias: {each.peer_alias: each} for each in found if each}

    def disconnect(self, peer: str) -> None:
        """End all access between this agent and the peer, in both directions.

        The peer's run is refused under every alias, until this agent calls `connect_to` for it
        again. A peer that restarts is a new run.

        Example:
            >>> connection = agent.connect_to("prefill").wait()
            >>> agent.disconnect("prefill")
            >>> connection.state
            'disconnected'
        """
        runtime, alias = self._live(), self._other(peer)
        runtime.call_or_postpone(
            lambda: runtime.event_loop.call(runtime.link_manager.disconnect(alias))
        )

    # Memory

    def register_tensor(self, name: str, tensor: Any, access: Access = "rw") -> LocalRegion:
        """Let peers read and write a tensor under a name, and return its handle.

        The tensor is a torch tensor, a numpy array, or a DLPack or buffer object. Peers can reach
        its elements and nothing between them. Its memory stays alive and in place until it is
        unregistered. `access` says what peers may do: "rw", "r" or "none". An earlier registration
        of that name ends.

        Example:
            >>> agent.register_tensor("scores", np.ones(3), access="r").nbytes
            24
        """
        registry = self._live().registry
        _check_access(access)
        return registry.register({name: _span_to_register(name, tensor)}, access)[name]

    def register_tensors(
        self, tensors: Mapping[str, Any], access: Access = "rw", *, listed: bool = True
    ) -> dict[str, LocalRegion]:
        """Register every tensor of a mapping in one step, and return the handles by name.

        If one cannot be registered, none is. With `listed=False` the control plane is not told.
        Peers that know the names can still use them.

        Example:
            >>> list(agent.register_tensors({"k": np.zeros(4), "v": np.zeros(4)}))
            ['k', 'v']
        """
        registry = self._live().registry
        _check_access(access)
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
        spans: dict[str, Span] = {}
        try:
            for name, tensor in tensors.items():
                spans[name] = _span_to_register(name, tensor)
        except BaseException:
            for span in spans.values():
                span.release()
            raise
        return registry.register(spans, access, bool(listed))

    def empty(
        self, name: str, shape: int | Iterable[int], dtype: Any, *, device: Any = "cpu"
    ) -> Any:
        """Allocate and register a tensor that peers on this host map directly, which is fastest.

        A torch dtype gives a torch tensor. Any other dtype gives a numpy array, or on a CUDA device
        an object with `__cuda_array_interface__`.

        Example:
            >>> agent.empty("buffer", (2, 3), np.float32).shape
            (2, 3)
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

    @or_dlslime
    def register_memory_region(self, name: str, ptr: int, offset: int, length: int) -> LocalRegion:
        """Register the bytes `[ptr, ptr + length)`, which you must keep alive until you unregister.

        `offset` never moves the region, because a tensor's `data_ptr()` already includes its
        storage offset. One that is not zero gives a warning.

        Example:
            >>> array = np.zeros(8)
            >>> agent.register_memory_region("raw", array.ctypes.data, 0, array.nbytes).nbytes
            64
        """
        registry = self._live().registry
        check_name("region name", name)
        span = span_of_pointer(ptr, offset, length, stacklevel=4)
        return registry.register({name: span}, "rw" if span.writable else "r")[name]

    @or_dlslime
    def unregister_memory_region(self, name: str) -> bool:
        """End a registration of any kind. Once this returns, no peer touches the memory.

        It returns True. If it raises `PeerUnavailable`, the memory is still in use.

        Example:
            >>> other.unregister_memory_region("kv")
            True
        """
        runtime, name = self._live(), check_name("region name", name)
        runtime.call_or_postpone(runtime.registry.unregister, name, runtime.registry.find(name))
        return True

    def unregister_when_released(
        self, names: Iterable[str], *, timeout: float | None = None
    ) -> Transfer:
        """Unregister regions together, once no peer retains any of them. It never blocks.

        After `timeout` seconds they are unregistered anyway. The transfer is done once no peer
        touches their memory. Names that are not registered are skipped.

        Example:
            >>> retention = agent.retain("prefill", "kv").wait()
            >>> ending = other.unregister_when_released(["kv"])
            >>> retention.tensor[0].read().wait().tolist()
            [0, 1, 2, 3]
            >>> retention.release()
            >>> ending.wait()
        """
        return retention.unregister_when_released(
            self._live(), set(_names(names)), deadline_of(timeout)
        )

    def retain(self, peer: str, name: str, *, timeout: float | None = None) -> Transfer:
        """Look a peer's tensor up, and ask the peer to keep it. The result is a `Retention`.

        The peer's `unregister_when_released` waits for it. Its other ways to end a registration
        do not.

        Example:
            >>> with agent.retain("prefill", "kv").wait() as retention:
            ...     retention.tensor[0].read().wait().tolist()
            [0, 1, 2, 3]
        """
        runtime, alias, name = self._live(), self._other(peer), check_name("region name", name)
        return retention.retain(runtime, alias, name, deadline_of(timeout))

    def lend(self, seconds: float) -> Lease:
        """Return a `Lease` that ends in that many seconds, unless it is renewed. It never blocks.

        Example:
            >>> lease = other.lend(30)
            >>> agent.remote("prefill", "kv")[1].read(lease=lease.id).wait().tolist()
            [4, 5, 6, 7]
        """
        return Lease(self._live().engine, seconds, self.timeout)

    @overload
    def get_handle(self, name: str, peer: None = None) -> LocalRegion: ...
    @overload
    def get_handle(self, name: str, peer: str) -> RemoteRegion: ...
    @or_dlslime
    def get_handle(self, name: str, peer: str | None = None) -> LocalRegion | RemoteRegion:
        """Return a handle on this agent's region, or on a peer's, for `read` and `write`.

        The first use of a peer's name asks the peer, and connects to it if necessary.

        Example:
            >>> agent.get_handle("kv", "prefill").nbytes
            48
        """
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
        """Return a peer's tensor as a `RemoteTensor`, which you can index, read and write.

        A list of names gives `RemoteTensors`, which move in one transfer. The first use of a name
        asks the peer, and connects to it if necessary.

        Example:
            >>> agent.remote("prefill", "kv")[:2, 1].read().wait().tolist()
            [1, 5]
        """
        names = _names(name)
        found = self._submitter.resolve(self._other(peer), names)
        return remote_view(self._engine, found, name if isinstance(name, str) else names)

    def remote_async(
        self, peer: str, name: str | Iterable[str], *, timeout: float | None = None
    ) -> Transfer:
        """Look a tensor up as `remote` does, without blocking. The transfer's result is the tensor.

        If the agent has already resolved all the names, the transfer is done on return.

        Example:
            >>> agent.remote_async("prefill", "kv").wait().shape
            (3, 4)
            >>> agent.remote_async("prefill", "kv").done()
            True
        """
        self._runtime.check()
        alias, names = self._other(peer), _names(name)
        asked = name if isinstance(name, str) else names
        return self._submitter.resolve_async(
            alias,
            names,
            deadline_of(timeout),
            lambda found: remote_view(self._engine, found, asked),
        )

    # Notifications and messages

    def notify(self, peer: str, payload: bytes, *, timeout: float | None = None) -> Transfer:
        """Send a notification of up to 1 MiB. The transfer is done once the peer's agent has it.

        Notifications to one peer arrive in the order in which they were submitted.

        Example:
            >>> agent.notify("prefill", b"ready").wait()
            >>> other.next_notification().wait()
            meshrdma.Notification(peer='decode', payload=b'ready')
        """
        if timeout is None and (transfer := self._runtime.messenger.notify_now(peer, payload)):
            return transfer
        messenger, am = self._live().messenger, active_messages.notification(payload)
        return messenger.post(self._other(peer), am, deadline_of(timeout))

    def next_notification(self, *, timeout: float | None = None) -> Transfer:
        """Return a transfer whose result is the next `Notification` from any peer.

        If you drop or cancel the transfer, the notification goes to the next call.

        Example:
            >>> other.notify("decode", b"ready").wait()
            >>> agent.next_notification().wait().peer
            'prefill'
        """
        self._runtime.check()
        return self._engine.next_notification(None if timeout is None else deadline_of(timeout))

    def poll_notifications(self) -> list[Notification]:
        """Take the notifications that have arrived, oldest first. It never blocks.

        Example:
            >>> other.notify("decode", b"ready").wait()
            >>> [it.payload for it in agent.poll_notifications()]
            [b'ready']
        """
        return self._live().engine.poll_notifications()

    @or_dlslime
    def write_with_imm(
        self,
        peer: str,
        assignments: Sequence[Assignment],
        imm_data: int = 0,
        stream: Any = None,
        *,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer:
        """Write as `write` does, and then give the peer's `imm_recv` a 32-bit number.

        The number, which is called an immediate, is sent only once all the bytes have landed.

        Example:
            >>> _ = agent.register_tensor("kv", np.zeros(12, np.int32))
            >>> agent.write_with_imm("prefill", [("kv", 0, 0, 48)], imm_data=7).wait()
            >>> other.imm_recv("decode").wait()
            7
        """
        am = active_messages.immediate(imm_data)
        return self._submitter.tuples(WRITE, peer, assignments, am, stream, timeout, lease)

    @or_dlslime
    def imm_recv(self, peer: str, stream: Any = None, *, timeout: float | None = None) -> Transfer:
        """Return a transfer whose result is the number of that peer's next `write_with_imm`.

        Example:
            >>> arrival = agent.imm_recv("prefill")
            >>> _ = agent.register_tensor("kv", np.zeros(12, np.int32))
            >>> other.write_with_imm("decode", [("kv", 0, 0, 48)], imm_data=7).wait()
            >>> arrival.wait()
            7
        """
        check_stream(stream)  # No local memory is involved, so there is nothing to wait for.
        return self._live().messenger.receive_immediate(self._other(peer), deadline_of(timeout))

    @or_dlslime
    def send(
        self, peer: str, data: Any, stream: Any = None, *, timeout: float | None = None
    ) -> Transfer:
        """Send the bytes of a tensor, or of `(ptr, offset, length)`, to the peer's `recv`.

        A message of up to 1 MiB is done once the peer's agent has it. A larger message is done once
        the peer has received it, because the peer reads it from this agent's memory.

        Example:
            >>> agent.send("prefill", b"hello").wait()
            >>> other.recv("decode", bytearray(5)).wait()
            5
        """
        return self._live().messenger.send(self._other(peer), data, stream, deadline_of(timeout))

    @or_dlslime
    def recv(
        self, peer: str, data: Any, stream: Any = None, *, timeout: float | None = None
    ) -> Transfer:
        """Receive that peer's next message into a tensor, or into `(ptr, offset, length)`.

        The result is the message's size in bytes. If the message does not fit, the transfer fails
        with `OutOfBounds` and the message waits for the next `recv`.

        Example:
            >>> other.send("decode", np.arange(3)).wait()
            >>> agent.recv("prefill", out := np.empty(3, np.int64)).wait()
            24
            >>> out.tolist()
            [0, 1, 2]
        """
        return self._live().messenger.receive(self._other(peer), data, stream, deadline_of(timeout))

    # Byte ranges. These two are in C, and call the next two with what the engine cannot take.

    read, write = AgentBase.read, AgentBase.write
    _read = general_form("read", READ)
    _write = general_form("write", WRITE)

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
        lease: str | None = None,
    ) -> Transfer:
        """Read many byte ranges between two regions, given as arrays of integers.

        `lengths` may be one number for all the ranges. The arrays may be reused as soon as this
        returns, and int64 arrays need no conversion. `notify` is sent to the peer once the bytes
        have moved.

        Example:
            >>> local = agent.register_tensor("out", out := np.zeros(2, np.int32))
            >>> remote = agent.get_handle("kv", "prefill")
            >>> agent.read_many(
            ...     local, remote, local_offsets=[0, 4], remote_offsets=[44, 8], lengths=4
            ... ).wait()
            >>> out.tolist()
            [11, 2]
        """
        columns = local_offsets, remote_offsets, lengths
        return self._submitter.arrays(READ, local, remote, columns, notify, stream, timeout, lease)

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
        lease: str | None = None,
    ) -> Transfer:
        """Write many byte ranges between two regions. The arguments are as for `read_many`.

        Example:
            >>> local = agent.register_tensor("nines", np.full(2, 9, np.int32))
            >>> remote = agent.get_handle("kv", "prefill")
            >>> agent.write_many(
            ...     local, remote, local_offsets=[0, 4], remote_offsets=[0, 12], lengths=4
            ... ).wait()
            >>> cache[0].tolist()
            [9, 1, 2, 9]
        """
        columns = local_offsets, remote_offsets, lengths
        return self._submitter.arrays(WRITE, local, remote, columns, notify, stream, timeout, lease)

    get_mr_info = FromDlslime()
    allocate_memory_region = FromDlslime()
    register_dmabuf_memory_region = FromDlslime()

    def _live(self) -> Runtime:
        self._runtime.check()
        return self._runtime


def _check_access(access: object) -> None:
    if not isinstance(access, str) or access not in ACCESS_BITS:
        raise ValueError(f'access must be "rw", "r" or "none", not {access!r}')


def _span_to_register(name: str, tensor: Any) -> Span:
    check_name("region name", name)
    try:
        return span_of(tensor)
    except BaseException as error:
        error.add_note(f"while registering {name!r}")
        raise


def _names(name: object) -> list[str]:
    is_one = isinstance(name, str | bytes) or not isinstance(name, Iterable)
    given: Any = [name] if is_one else name
    if not (names := [check_name("region name", each) for each in given]):
        raise ValueError("the list of names is empty")
    return names
