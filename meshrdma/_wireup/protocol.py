"""Defines the messages that two agents' Python sides exchange, in MessagePack.

`PROTOCOL_VERSION` covers these messages, the frames of csrc/ and the layout of shared memory.
"""

from typing import Self

from msgspec import Raw, Struct

from ctrlplane._schema.models import ConnectionSpec, Region
from meshrdma import _errors

MAGIC = b"MESH"
PROTOCOL_VERSION = 4
MAX_KEYS_PER_LOOKUP = 2048


class Failure(Struct, tag=True):
    """An error, to be raised at the other end."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: _errors.MeshError) -> Self:
        return cls(type(error).__name__, str(error))

    def error(self) -> _errors.MeshError:
        return _FAILURES.get(self.kind, _errors.PeerUnavailable)(self.message)


class PeerGone(_errors.PeerUnavailable):
    """The run that was dialled has ended or refuses this agent, so waiting for it is pointless."""


_FAILURES: dict[str, type[_errors.MeshError]] = {
    error.__name__: error
    for error in (
        PeerGone,
        _errors.AuthError,
        _errors.OutOfResources,
        _errors.RegionNotFound,
        _errors.RegistrationError,
        _errors.TransportUnavailable,
    )
}


# The handshake is Hello, Challenge, Proof and Welcome, beginning at the dialler. The acceptor may
# send a Failure in place of either of its messages. The first two are in the clear, and the proofs
# cover all their fields. On an encrypted link, TLS begins after the Challenge or a LaneHello.


class Hello(Struct, tag=True):
    scope: str
    alias: str
    run: str
    wanted_run: str
    nonce: bytes
    by_contact: bool = False  # The dialler has the acceptor's contact, and not its record.
    encrypt: bool | None = None  # the dialler's setting
    loopback: str | None = None  # the id of the dialler's loopback interface, if it dials over that


class LaneHello(Struct, tag=True):
    """Takes the place of Hello on a tcp lane's socket, for a link that is being set up."""

    lane_token: bytes


class Challenge(Struct, tag=True):
    nonce: bytes
    proof: bytes
    encrypts: bool  # whether the link's TCP sockets use TLS


class Signature(Struct, tag=True):
    """Follows the Challenge and the start of TLS. An acceptor proves that a contact is its own."""

    signature: bytes


class LinkRequest(Struct):
    """What one end wants of a link, and which transports it can use."""

    # This counts the dials that the sender has begun, which tells a crossed dial from a later one.
    dial_count: int
    timeout: float
    interface: str  # the network interface that tcp uses
    spec: ConnectionSpec
    params: dict[str, Raw]  # the parameters of each transport that it can use, best first
    unusable: dict[str, str]  # the reason why it cannot use each other transport
    # Only a trial (see _links/recovery.py) sets this, to the transport of the running link.
    current_transport: str | None = None
    # The dialler wants no link, and only asks what `Publish` does. The Welcome is the answer.
    asks_to_publish: bool = False
    # The sender's watch covers the receiver, so the receiver's watch is about to show the sender.
    is_in_watch: bool = False
    # A transfer between the two runs has had memory that a NIC cannot reach.
    needs_staging: bool = False


class Proof(Struct, tag=True):
    proof: bytes
    request: LinkRequest
    contact: str = ""  # A dialler by contact gives its own, so that the acceptor can dial it too.
    signature: bytes = b""  # It proves that `contact` is its own.


class Welcome(Struct, tag=True):
    request: LinkRequest


class Step(Struct, tag=True):
    """One end's part in a round of a transport's set-up."""

    body: Raw


# The rest are sent on a running link, where C carries them as opaque payloads.


class Lookup(Struct, tag=True):
    """Asks for access to regions. The Reply has one result for each key."""

    serial: int
    keys: list[str | int]  # region names, or the ids of regions


class Publish(Struct, tag=True):
    """Asks the receiver to reply once the control plane lists its regions as they are now."""

    serial: int


class Drain(Struct, tag=True):
    """Asks the receiver to finish its transfers, park new ones, and reply.

    The link is about to be replaced.
    """

    serial: int


class Busy(Struct, tag=True):
    """Says that transfers or pinning, which the receiver is waiting for, are still under way."""


class Retain(Struct, tag=True):
    """Lists all the receiver's regions that the sender asks it to keep, replacing the last list."""

    names: list[str]


class RegionKey(Struct, tag=True):
    """Gives access to one region."""

    region: int
    description: Region
    address: int  # the owner's address, by which the peer sees that two regions overlap
    packed_rkey: bytes  # the transport's own data, such as an address and memory keys


class Reply(Struct, tag=True):
    """Answers the Lookup, Publish or Drain that has the same serial."""

    serial: int
    results: list[RegionKey | Failure]
