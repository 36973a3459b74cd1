"""The signatures of the extension module that csrc/python builds.

`help()` and docs/api.md give the whole documentation of the public classes.
"""

import socket
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, final

from ctrlplane._schema.models import Region
from meshrdma._errors import MeshError

READ: int
WRITE: int
EVENT_MESSAGE: int
EVENT_LINK_DOWN: int
EVENT_RELEASED: int
EVENT_REVOKED: int
EVENT_PARKED: int
EVENT_INBOX_FULL: int
EVENT_DONE: int
NOTIFICATION: int
IMMEDIATE: int
MESSAGE: int
RNDV_FIN: int
RNDV_CANCEL: int
MAX_PAYLOAD: int
MAX_THREADS: int

_ActiveMessage = tuple[int, int, int, bytes | memoryview]  # kind, number, size, payload

def usable_cores() -> int: ...
def probe_memory(address: int, length: int, /) -> bool: ...
def buffer_address(exporter: object, /) -> int: ...
def extremes(indexes: object, /) -> tuple[int, int]:
    """Return the lowest of the indexes and 0, and the highest of the indexes and -1."""

def view_memory(address: int, length: int, /) -> memoryview: ...
def copy_ranges(targets: bytes, sources: bytes, lengths: bytes, /) -> None: ...
def can_map(length: int, /) -> bool:
    """Return whether the process may have that much more memory. This keeps the GIL."""

def create_memfd(label: str, /) -> int:
    """Return the descriptor of an anonymous file that cannot shrink."""

def prefer_huge_pages(address: int, length: int, /) -> None: ...
def audit_page_locks() -> None: ...
def punch_hole(fd: int, offset: int, length: int, /) -> None: ...
def send_now(sock: socket.socket, tls: TlsSession | None, data: bytes, /) -> int:
    """Send what fits, and return how many bytes that is. It keeps the GIL."""

def shake_hands_now(sock: socket.socket, tls: TlsSession | None, /) -> bool:
    """Take the TLS handshake as far as it goes without waiting, and return whether it is over."""

def load_tls(path: str | None, /) -> str:
    """Load libssl, by default the system's, and return its version."""

def count_open_descriptors() -> int: ...
def count_own_descriptors() -> int: ...
def is_readable(sock: socket.socket, /) -> bool: ...
def receive_now(sock: socket.socket, tls: TlsSession | None, most: int, /) -> bytes:
    """Return what has arrived, if anything. The end of the stream is a ConnectionResetError."""

def hold(keeper: object, guard: object = None, /) -> Hold: ...
def hold_storage(storage: object, resizable_flag: int, /) -> Hold:
    """Hold a torch storage, and keep its `resizable` flag, which is at that address, false."""

def is_held(resizable_flag: int, /) -> bool: ...
def forget_holds() -> None: ...

# A `gpu` is a CUDA ordinal plus one, and 0 means the host. `gpus` has a bit for each `gpu`.
def is_cuda_in_process() -> bool: ...
def locate_gpu(address: int, length: int, /) -> int: ...
def describe_gpu(gpu: int, /) -> tuple[str, str, bool, bool, bool]: ...
def allocate_on_gpu(gpu: int, nbytes: int, /) -> int: ...
def free_on_gpu(gpu: int, address: int, /) -> None: ...
def copy_with_gpu(
    target: int,
    target_gpu: int,
    source: int,
    source_gpu: int,
    itemsize: int,
    axes: list[tuple[int, int, int]],
    /,
) -> None: ...
def set_stream_resolver(resolver: Callable[[Any, int], list[tuple[int, int]]], /) -> None: ...
def record_events(stream: object, gpus: int, /) -> object | None:
    """Record CUDA events on the stream, or on each GPU's current one. None means all are idle."""

def query_events(events: object, /) -> bool: ...

class Notification(NamedTuple):
    peer: str
    payload: bytes

@final
class Transfer:
    """An operation that is under way. Its local buffer belongs to it until it is done."""

    def wait(self, timeout: float | None = None) -> Any:
        """Block until it is done. Return its result, or raise its error."""
    def exception(self, timeout: float | None = None) -> MeshError | None:
        """Block as `wait` does, but return the error, or None, instead of raising it."""
    def done(self) -> bool:
        """Return whether it has succeeded, failed or been cancelled. It never blocks."""
    def cancel(self) -> bool:
        """Stop it. Return False if it is too late for that."""
    def add_done_callback(self, callback: Callable[[Transfer], object], /) -> None:
        """Call `callback(transfer)` once it is done."""
    def __await__(self) -> Generator[Any, None, Any]: ...
    def send(self, value: None, /) -> Any: ...
    def throw(self, error: BaseException, /) -> Any: ...
    def close(self) -> bool: ...
    def imm_data(self) -> int: ...
    @property
    def path(self) -> str | None: ...
    @property
    def nbytes(self) -> int | None: ...
    @property
    def duration(self) -> float | None: ...
    def _set_nbytes(self, nbytes: int, /) -> None: ...
    @property
    def _peers(self) -> set[Peer | str]:
        """Whom it, or any part of it, is with. An alias stands for a run that was not known."""

    def _finish(
        self,
        result: object,
        failure: Callable[[], BaseException] | None,
        is_cancelled: bool = False,
        /,
    ) -> bool: ...
    @property
    def _rts(self) -> tuple[int, int, float | None, int] | None:
        """The RTS that it has received: the peer's id, the region, the deadline, and the address
        of a copy of the bytes or 0."""

    def _fetch_rts(self) -> int: ...
    def _end_claim(self, gives_back: bool, /) -> None: ...
    def _pass_claim(self) -> Transfer | None:
        """If its message was cancelled or has expired, return a receive for the next message."""

    def _listen(self, listener: Callable[[Transfer], object], /) -> bool:
        """Call the listener on the event loop at the end. Return False if it is done already."""

    def _unlisten(self, listener: Callable[[Transfer], object], /) -> None: ...
    @property
    def _uses_memory(self) -> bool: ...
    @property
    def _is_receive(self) -> bool: ...

_Assignment = (
    tuple[str, int, int, int]
    | tuple[str, str, int, int, int]
    | tuple[LocalRegion, RemoteRegion, int, int, int]
)

class AgentBase:
    """A subclass sets `_engine`, and has `_read` and `_write` for what the engine cannot take."""

    _engine: Engine
    def read(
        self,
        peer: str,
        assignments: Sequence[_Assignment],
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer: ...
    def write(
        self,
        peer: str,
        assignments: Sequence[_Assignment],
        stream: Any = None,
        timeout: float | None = None,
        lease: str | None = None,
    ) -> Transfer: ...

@final
class Hold:
    def release(self) -> None: ...
    def copy(self) -> Hold: ...

@final
class Lease:
    @property
    def id(self) -> str: ...
    @property
    def holds_memory(self) -> bool:
        """Whether it has not ended, or a write under it can still land."""

    def renew(self, seconds: float, /) -> bool:
        """Return False if it has ended."""

    def end(self) -> bool:
        """End it without waiting, and return whether no write under it can still land."""

    def await_writers(self, seconds: float, /) -> bool:
        """Return whether no write under it can still land. It may return early."""

@final
class LocalRegion:
    @property
    def name(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def _id(self) -> int: ...
    @property
    def _is_withdrawn(self) -> bool: ...
    @property
    def _can_move(self) -> bool: ...
    @property
    def _has_moved(self) -> bool: ...

@final
class RemoteRegion:
    @property
    def name(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def peer(self) -> str: ...
    @property
    def _is_current(self) -> bool: ...
    @property
    def _description(self) -> Region: ...

@final
class ArenaBuffer:
    def __new__(
        cls, fd: int, offset: int, length: int, on_unmapped: Callable[[], object], /
    ) -> ArenaBuffer: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class TlsSession:
    """See csrc/tls/session.h. A link that is given one takes the session out of it."""

    def __new__(cls, key: bytes, is_client: bool, /) -> TlsSession: ...
    def export_secret(self) -> bytes: ...
    def close(self) -> None: ...

class Keeper:
    """See csrc/engine/keeper.h. Times are readings of `time.monotonic()`."""

    def __new__(cls, python: bytes, script: bytes, input: bytes, due_at: float, /) -> Keeper: ...
    def expect_heartbeat(self, due_at: float, /) -> None: ...
    def set_watch(self, socket: int, /) -> None: ...
    def fileno(self) -> int: ...
    def answer(self) -> int: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...

@final
class Engine:
    def __new__(
        cls,
        threads: int,
        polls_busily: bool,
        timeout: float,
        unread_bytes: int,
        locals: dict[str, LocalRegion],
        remotes: dict[str, dict[str, RemoteRegion]],
        completions: object,
        /,
    ) -> Engine: ...
    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the engine."""

    def submit(
        self,
        op: int,
        peer: object,
        assignments: object,
        am: _ActiveMessage | None,
        stream: object,
        deadline: float | None,
        lease: object,
        /,
    ) -> Transfer | None: ...
    def submit_arrays(
        self,
        op: int,
        local: object,
        remote: object,
        local_offsets: object,
        remote_offsets: object,
        lengths: object,
        am: _ActiveMessage | None,
        stream: object,
        deadline: float | None,
        lease: object,
        /,
    ) -> Transfer | None: ...
    def submit_views(
        self,
        op: int,
        views: list[tuple[Any, ...]],
        blocks: tuple[int, Any, Any] | None,
        result: object,
        am: _ActiveMessage | None,
        stream: object,
        deadline: float | None,
        lease: object,
        is_internal: bool = False,
        /,
    ) -> Transfer: ...
    def post(
        self,
        peer: Peer,
        am: _ActiveMessage | None,
        deadline: float | None,
        is_reported: bool,
        stream: object = None,
        lease: object = None,
        /,
    ) -> Transfer: ...
    def join(
        self,
        parts: tuple[Transfer, ...],
        peers: tuple[Peer, ...],
        am: _ActiveMessage | None,
        deadline: float | None,
        /,
    ) -> Transfer: ...
    def lend(self, seconds: float, /) -> Lease: ...
    def lease_count(self) -> int:
        """Return how many leases the engine remembers."""

    def receive(
        self,
        kind: int,
        sender: str,
        deadline: float | None,
        rts_id: int = 0,
        buffer: int = 0,
        capacity: int = 0,
        keeper: object = None,
        claims: bool = False,
        /,
    ) -> Transfer: ...
    def notify(self, peer: Peer, link: Link, payload: object, /) -> Transfer | None:
        """Post a notification. Return None if the link has failed, or the payload is not bytes
        that fit."""

    def next_notification(self, deadline: float | None, /) -> Transfer: ...
    def poll_notifications(self) -> list[Notification]: ...
    def has_receives(self, sender: str, /) -> bool: ...
    def fail_receives(self, sender: str | None, error: MeshError, /) -> None: ...
    def new_future(
        self,
        canceller: Callable[[], bool],
        uses_memory: bool,
        recipient: str | None,
        undoer: Callable[[], Transfer] = ...,
        keeper: Hold = ...,
        /,
    ) -> Transfer: ...
    def unread(self) -> tuple[int, int]:
        """Return the bytes of active messages that nobody awaits, and how many were refused."""

    def deliveries(self) -> tuple[int, int]:
        """Return how many writes and active messages are under way, and how many succeeded."""

    def losses(self) -> list[tuple[str, int, str, bool]]:
        """For each peer, return its alias, how many deliveries failed unseen, the latest error,
        and whether the program has seen a later error."""

    def begin_closing(self) -> None: ...
    def add_region(
        self,
        name: str,
        address: int,
        length: int,
        access: int,
        writable: bool,
        arena: int,
        gpu: int,
        description: Region,
        tensor: weakref.ref[Any] | None,
        /,
    ) -> LocalRegion: ...
    def owns(self, handle: LocalRegion | RemoteRegion, /) -> bool: ...
    def name_regions(
        self, regions: dict[str, LocalRegion], ending: set[LocalRegion], limit: int, /
    ) -> list[LocalRegion] | None:
        """Enter the regions in `locals`, and withdraw and return those that had their names.

        If that would make more than `limit` names, change nothing and return None."""

    def withdraw(self, region: LocalRegion, ending: set[LocalRegion], /) -> bool:
        """Return whether the region still had its name, which is now free."""

    def named_bytes(self) -> int: ...
    def is_pinning(self, region: LocalRegion, /) -> bool:
        """Whether a thread that is registering memory with a NIC holds the region."""

    def retire(self, region: LocalRegion, timeout: float, /) -> bool: ...
    def new_peer(self, alias: str, /) -> Peer: ...
    def fileno(self) -> int: ...
    def next_event(self) -> tuple[int, int, int, bytes] | None: ...
    def close_events(self) -> None: ...
    def stop(self) -> None: ...

@final
class Peer:
    @property
    def id(self) -> int: ...
    @property
    def alias(self) -> str: ...
    @property
    def has_parked(self) -> bool: ...
    @property
    def is_busy(self) -> bool: ...
    def adopt(
        self,
        region: int,
        name: str,
        address: int,
        length: int,
        access: int,
        is_on_gpu: bool,
        description: Region,
        /,
    ) -> RemoteRegion: ...
    def forget(self, region: int, /) -> None: ...
    def resume(self) -> None: ...
    def purge(self) -> None: ...
    def fail_parked(self, error: MeshError, /) -> None: ...
    def end(self, error: MeshError, /) -> None: ...
    def take_counts(
        self,
    ) -> tuple[int, int, int, int, list[tuple[str, int]], float, list[int]] | None:
        """Return the fields of `Counters` since the last call, or None if all are zero."""

@final
class Link:
    @property
    def id(self) -> int: ...
    @property
    def failure(self) -> str | None: ...
    @property
    def registers_memory(self) -> bool: ...
    @property
    def note(self) -> str | None: ...
    def start(self, control: tuple[int, TlsSession | None], heartbeat_period: float, /) -> None: ...
    def attach(self) -> None: ...
    def drain(self) -> bool: ...
    def send(self, message: bytes, /) -> None: ...
    def revoke(self, region: int, /) -> None: ...
    def close(self, reason: str, goodbye: str, /) -> None: ...
    def is_quiesced(self) -> bool: ...
    def pack_rkey(self, region: LocalRegion, /) -> bytes: ...
    def unpack_rkey(self, region: RemoteRegion, packed: bytes, /) -> None: ...
