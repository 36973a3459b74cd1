import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, final

from ctrlplane._models import Region
from meshrdma._completions import Completions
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
RECEIPT: int
RECALL: int
MAX_PAYLOAD: int
MAX_THREADS: int

_Letter = tuple[int, int, int, bytes | memoryview]  # kind, number, size, payload

def usable_cores() -> int: ...
def probe_memory(address: int, length: int, /) -> bool: ...
def buffer_address(exporter: object, /) -> int: ...
def extremes(indexes: object, /) -> tuple[int, int]:
    """The lowest of them and 0, and the highest of them and -1."""

def view_memory(address: int, length: int, /) -> memoryview: ...
def punch_hole(fd: int, offset: int, length: int, /) -> None: ...
def hold(keeper: object, guard: object = None, /) -> Hold: ...
def hold_storage(storage: object, resizable_flag: int, /) -> Hold:
    """Also keeps the flag at that address false."""

def is_held(resizable_flag: int, /) -> bool: ...
def forget_holds() -> None: ...

# A `gpu` is a CUDA ordinal plus one, and 0 is the host. `gpus` has a bit for each.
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
def mark(stream: object, gpus: int, /) -> object | None:
    """The work queued on the stream, or on each current one. None if there is none."""

def is_reached(mark: object, /) -> bool: ...

class Notification(NamedTuple):
    peer: str
    payload: bytes

@final
class Transfer:
    def wait(self, timeout: float | None = None) -> Any: ...
    def exception(self, timeout: float | None = None) -> MeshError | None: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...
    def add_done_callback(self, callback: Callable[[Transfer], object], /) -> None: ...
    def __await__(self) -> Generator[Any, None, Any]: ...
    def send(self, value: None, /) -> Any: ...
    def throw(self, error: BaseException, /) -> Any: ...
    def close(self) -> bool: ...
    def imm_data(self) -> int: ...
    @property
    def path(self) -> str | None: ...
    def _finish(self, result: object, failure: Callable[[], BaseException] | None, /) -> bool: ...
    @property
    def _ticket(self) -> tuple[int, int, float | None, int] | None:
        """The sender's run, its region and its deadline, and the address of a copy or 0."""

    def _copy_ticket(self) -> int: ...
    def _end_claim(self, gives_back: bool, /) -> None: ...
    def _pass_claim(self) -> Transfer | None:
        """A receiver to take the next message in its place, if this one is recalled or late."""

    def _listen(self, listener: Callable[[Transfer], object], /) -> bool:
        """It will run on the event loop. False, and it never does, if the transfer is done."""

    def _unlisten(self, listener: Callable[[Transfer], object], /) -> None: ...
    @property
    def _uses_memory(self) -> bool: ...
    @property
    def _takes_a_letter(self) -> bool: ...

@final
class Hold:
    def release(self) -> None: ...
    def copy(self) -> Hold: ...

@final
class LocalRegion:
    @property
    def name(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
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
class Block:
    def __new__(
        cls, fd: int, offset: int, length: int, on_unmapped: Callable[[], object], /
    ) -> Block: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Engine:
    def __new__(
        cls,
        threads: int,
        timeout: float,
        unread_bytes: int,
        locals: dict[str, LocalRegion],
        remotes: dict[str, dict[str, RemoteRegion]],
        completions: Completions,
        /,
    ) -> Engine: ...
    def submit(
        self,
        op: int,
        peer: object,
        assignments: object,
        letter: _Letter | None = None,
        stream: object = None,
        deadline: float | None = None,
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
        letter: _Letter | None,
        stream: object,
        deadline: float | None,
        /,
    ) -> Transfer | None: ...
    def submit_views(
        self,
        op: int,
        views: list[tuple[Any, ...]],
        blocks: tuple[int, Any, Any] | None,
        result: object,
        letter: _Letter | None,
        stream: object,
        deadline: float | None,
        is_internal: bool = False,
        /,
    ) -> Transfer: ...
    def post(
        self, peer: Peer, letter: _Letter, deadline: float | None, is_reported: bool, /
    ) -> Transfer: ...
    def receive(
        self,
        kind: int,
        sender: str,
        deadline: float | None,
        ticket: int = 0,
        buffer: int = 0,
        capacity: int = 0,
        keeper: object = None,
        claims: bool = False,
        /,
    ) -> Transfer: ...
    def poll_notifications(self) -> list[Notification]: ...
    def awaits_mail(self, sender: str, /) -> bool: ...
    def fail_receivers(self, sender: str | None, error: MeshError, /) -> None: ...
    def promise(
        self,
        canceller: Callable[[], bool],
        uses_memory: bool,
        recipient: str | None,
        undoer: Callable[[], Transfer] = ...,
        keeper: Hold = ...,
        /,
    ) -> Transfer: ...
    def unread(self) -> tuple[int, int]:
        """The cost in bytes of the letters that nobody awaits, and how many it has refused."""

    def deliveries(self) -> tuple[int, int]:
        """How many writes and letters are under way, and how many have succeeded."""

    def losses(self) -> list[tuple[str, int, str, bool]]:
        """For each peer: how many have failed unseen, the latest error, and if another was seen."""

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
    ) -> tuple[LocalRegion, int]: ...
    def owns(self, handle: LocalRegion | RemoteRegion, /) -> bool: ...
    def withdraw(self, region: LocalRegion, /) -> None: ...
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
        """The fields of Counters, since the last call. None if they are all zero."""

@final
class Link:
    @property
    def id(self) -> int: ...
    @property
    def failure(self) -> str | None: ...
    @property
    def pins(self) -> bool: ...
    def start(self, control_fd: int, heartbeat_period: float, /) -> None: ...
    def attach(self) -> None: ...
    def drain(self) -> bool: ...
    def send(self, message: bytes, /) -> None: ...
    def revoke(self, region: int, /) -> None: ...
    def close(self, reason: str, goodbye: str, /) -> None: ...
    def is_quiet(self) -> bool: ...
    def grant(self, region: LocalRegion, /) -> bytes: ...
    def bind(self, region: RemoteRegion, grant: bytes, /) -> None: ...
