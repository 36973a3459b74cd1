"""What two agents say to each other, in MessagePack. `PROTOCOL_VERSION` covers all of it, the
frames of csrc/ and the layout of shared memory too."""

from msgspec import Raw, Struct

from ctrlplane._schema.models import ConnectionSpec, Region
from meshrdma import _errors

MAGIC = b"MESH"
PROTOCOL_VERSION = 3
MAX_KEYS_PER_LOOKUP = 2048


class Failure(Struct, tag=True):
    """An error, to be raised at the other end."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: _errors.MeshError) -> "Failure":
        return cls(type(error).__name__, str(error))

    def error(self) -> _errors.MeshError:
        return _FAILURES.get(self.kind, _errors.PeerUnavailable)(self.message)


class PeerGone(_errors.PeerUnavailable):
    """That run has ended or turns this agent away, so waiting for it is pointless."""


_FAILURES: dict[str, type[_errors.MeshError]] = {
    error.__name__: error
    for error in (
        PeerGone,
        _errors.AuthError,
        _errors.RegionNotFound,
        _errors.RegistrationError,
        _errors.TransportUnavailable,
    )
}


# The handshake: Hello, Challenge, Proof, Welcome. A Failure may stand in for either answer.


class Hello(Struct, tag=True):
    scope: str
    alias: str
    run: str
    wanted_run: str
    nonce: bytes


class LaneHello(Struct, tag=True):
    """Opens a data socket instead, for a link that is being set up."""

    lane_token: bytes


class Challenge(Struct, tag=True):
    nonce: bytes
    proof: bytes


class LinkRequest(Struct):
    """What one end brings to a link."""

    dials: int  # how many it has begun, which tells a crossed dial from a later one
    timeout: float
    interface: str
    spec: ConnectionSpec
    params_by_transport: dict[str, Raw]  # for each transport that it can use, best first
    unusable: dict[str, str]  # for each other one, why not
    current_transport: str | None = (
        None  # in a trial, the transport of the link that it hopes to beat
    )


class Proof(Struct, tag=True):
    proof: bytes
    request: LinkRequest


class Welcome(Struct, tag=True):
    request: LinkRequest


class Step(Struct, tag=True):
    """One end's part in a round of a transport's set-up."""

    body: Raw


# On a running link.


class Lookup(Struct, tag=True):
    serial: int
    keys: list[str | int]  # names, or the ids of regions that an earlier link granted


class Drain(Struct, tag=True):
    """Finish your transfers, park new ones, and answer: this link is about to be replaced."""

    serial: int


class Busy(Struct, tag=True):
    """The sender's transfers that you are waiting for are still under way."""


class Retained(Struct, tag=True):
    """All the regions of yours that the sender asks you to keep, in place of the last such list."""

    regions: list[int]


class Grant(Struct, tag=True):
    region: int
    description: Region
    address: int  # by which two regions are seen to overlap
    access: bytes  # the transport's own: an address, keys


class Answer(Struct, tag=True):
    serial: int
    results: list[Grant | Failure]
