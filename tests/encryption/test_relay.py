"""Whatever is altered between two agents causes an error, and no wrong byte lands."""

import contextlib
import itertools
import socket

import numpy as np
import pytest

import meshrdma
from meshrdma import AuthError, ConnectTimeout, MeshError, PeerUnavailable
from meshrdma._testing import Hooks
from tests.encryption.relay import HANG_UP, Relay, fields_of, flipped, is_record, with_fields
from tests.faults.network import Network
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE, eventually

ENDS = ["dialler", "acceptor"]
LOOPBACK = "127.0.0.1", "127.0.0.2"  # of the agents, and of the relay
SMALL, LARGE, GUARD = 64, 300_000, 67

_serials = itertools.count()


class Path(contextlib.ExitStack):
    """Two agents that can reach each other only through a relay. Their aliases are `ENDS`."""

    def __init__(self, encrypt=(True, True), addresses=LOOPBACK, **options):
        super().__init__()
        self.relay, self.agents = self.enter_context(Relay()), {}
        host, advertise = addresses
        options |= {"host": host, "advertise": advertise, "token": "shared", "transports": ["tcp"]}
        for alias, setting in zip(ENDS, encrypt, strict=True):
            agent = meshrdma.start_direct_agent(alias, encrypt=setting, **options)
            self.callback(agent.shutdown, flush=False)
            port = Hooks(agent).port()
            self.relay.forward((advertise, port), (host, port))
            self.agents[alias] = agent
        self.dialler, self.acceptor = self.agents.values()

    def dial(self):
        return self.dialler.connect_to(self.acceptor.contact)

    def connect(self):
        self.dial().wait(DEADLINE)
        self.acceptor.connect_to("dialler").wait(DEADLINE)
        return self

    def link(self):
        state = Hooks(self.dialler).peers().get("acceptor")
        return state and state.link and not state.link.has_failed and state.link.id

    def await_new_link(self, old):
        eventually(lambda: self.link() != old, "the end of the link")
        for end in ENDS:
            self.agents[end].connect_to(other(end)).wait(DEADLINE)


def other(end):
    return ENDS[end == ENDS[0]]


class Copy:
    """A read or write whose every byte differs in every bit from the one that it replaces."""

    def __init__(self, path, op, size, initiator="dialler"):
        name, target = f"region-{next(_serials)}", other(initiator)
        self.right = random_bytes(size, next(_serials))
        self._memory = np.concatenate([np.zeros(GUARD, np.uint8), ~self.right, [0] * GUARD])
        self._memory = self._memory.astype(np.uint8)
        self.destination = self._memory[GUARD:-GUARD]
        here, there = self.destination, self.right.copy()
        if op == "write":
            here, there = there, here
        path.agents[target].register_tensor(name, there)
        remote = path.agents[initiator].remote(target, name)
        self.submit = lambda **options: getattr(remote, op)(here, **options)

    def wrong_bytes(self):
        is_wrong = (self.destination != self.right) & (self.destination != ~self.right)
        return is_wrong.sum() + np.count_nonzero([self._memory[:GUARD], self._memory[-GUARD:]])

    def has_landed(self):
        return np.array_equal(self.destination, self.right)


class Once:
    """Applies `change` to one unit, which is at least `least` bytes long, after `skip` such."""

    def __init__(self, change, kind, sender, *, least=0, skip=0):
        self.change, self._where, self._least, self._skip = change, (kind, sender), least, skip
        self.stream, self.held = None, []

    def __call__(self, stream, unit):
        if stream is self.stream:
            held, self.held = self.held, []
            return [unit, *held]
        if self.stream or (stream.kind, stream.sender) != self._where or len(unit) < self._least:
            return [unit]
        if self._skip:
            self._skip -= 1
            return [unit]
        self.stream = stream
        return self.change(self, unit)

    def earlier(self, stream):
        return [unit for unit in stream.units[:-1] if len(unit) >= self._least][-1]


def swap(fault, unit):
    fault.held = [unit]
    return []


CHANGES = {
    "flip_first": lambda fault, unit: [flipped(unit, 5)],
    "flip_middle": lambda fault, unit: [flipped(unit, len(unit) // 2)],
    "flip_tag": lambda fault, unit: [flipped(unit, -1)],
    "flip_type": lambda fault, unit: [flipped(unit, 0)],
    "replay": lambda fault, unit: [fault.earlier(fault.stream), unit],
    "reflect": lambda fault, unit: [fault.stream.reverse.units[-1], unit],
    "truncate": lambda fault, unit: [unit[: len(unit) // 2], HANG_UP],
    "cut": lambda fault, unit: [HANG_UP],
}
# These show at once only if another record follows.
CHANGES_IN_BULK = CHANGES | {
    "flip_length": lambda fault, unit: [flipped(unit, 4)],
    "drop": lambda fault, unit: [],
    "swap": swap,
}


@pytest.fixture
def path():
    with Path() as path:
        yield path.connect()


@pytest.fixture(params=["read", "write"])
def op(request):
    return request.param


def assert_fails_and_heals(path, copy, fault):
    """The copy has a notification, which must not arrive, and it works again on the next link."""
    link, path.relay.fault = path.link(), fault
    with pytest.raises(PeerUnavailable):
        copy.submit(notify=b"failed").wait(DEADLINE)
    assert fault.stream is not None
    path.await_new_link(link)
    assert not copy.wrong_bytes()
    copy.submit(notify=b"landed").wait(DEADLINE)
    assert copy.has_landed()
    assert not copy.wrong_bytes()
    arrived = [it.payload for end in ENDS for it in path.agents[end].poll_notifications()]
    assert arrived == [b"landed"]


@pytest.mark.parametrize("initiator", ENDS)
@pytest.mark.parametrize("change", CHANGES_IN_BULK)
def test_a_change_amid_a_large_payload(path, op, change, initiator):
    sender = initiator if op == "write" else other(initiator)
    fault = Once(CHANGES_IN_BULK[change], "lane", sender, least=1000, skip=3)
    assert_fails_and_heals(path, Copy(path, op, LARGE, initiator), fault)


@pytest.mark.parametrize("sender", ENDS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_small_request_or_its_reply(path, op, change, sender):
    Copy(path, op, SMALL).submit().wait(DEADLINE)  # This is what a replay repeats.
    assert_fails_and_heals(path, Copy(path, op, SMALL), Once(CHANGES[change], "lane", sender))


def test_a_reply_that_is_dropped_and_that_nothing_follows(op):
    with Path(timeout=1) as path:
        fault = Once(CHANGES_IN_BULK["drop"], "lane", "acceptor")
        assert_fails_and_heals(path, Copy(path.connect(), op, SMALL), fault)


def test_a_record_of_one_lane_in_another(path, op):
    """Neither lane has carried anything else, so the record has the number that is expected."""
    sender = "dialler" if op == "write" else "acceptor"
    before = {it: len(it.units) for it in path.relay.recorded("lane", sender)}
    Copy(path, op, SMALL).submit().wait(DEADLINE)
    (record,) = [unit for it, count in before.items() for unit in it.units[count:]]
    fault = Once(lambda fault, unit: [record], "lane", sender)
    assert_fails_and_heals(path, Copy(path, op, LARGE), fault)


def test_without_encryption_a_flipped_bit_lands_unnoticed(op):
    """This shows that the other tests can see a wrong byte."""
    with Path(encrypt=(False, False)) as path:
        copy, sender = Copy(path.connect(), op, LARGE), "dialler" if op == "write" else "acceptor"
        path.relay.fault = Once(CHANGES["flip_middle"], "lane", sender, least=10_000)
        copy.submit().wait(DEADLINE)
        assert copy.wrong_bytes() == 1
        assert path.relay.has_seen(copy.right[:32].tobytes())


@pytest.mark.parametrize("sender", ENDS)
@pytest.mark.parametrize("change", CHANGES_IN_BULK)
def test_a_change_to_a_notification(path, change, sender):
    agent, receiver, link = path.agents[sender], other(sender), path.link()
    first, altered = random_bytes(2000, 1).tobytes(), random_bytes(40_000, 2).tobytes()
    agent.notify(receiver, first).wait(DEADLINE)
    path.relay.fault = Once(CHANGES_IN_BULK[change], "control", sender, least=1000)
    with pytest.raises(PeerUnavailable):
        agent.notify(receiver, altered).wait(DEADLINE)
    path.await_new_link(link)
    agent.notify(receiver, b"last").wait(DEADLINE)
    assert [it.payload for it in path.agents[receiver].poll_notifications()] == [first, b"last"]


def test_a_whole_link_that_is_played_again_to_the_acceptor(path):
    copy, link = Copy(path, "write", LARGE), path.link()
    copy.submit(notify=b"once").wait(DEADLINE)
    copy.destination[:] = 0
    address = LOOPBACK[0], Hooks(path.acceptor).port()
    streams = path.relay.recorded("control", "dialler") + path.relay.recorded("lane", "dialler")
    assert len(streams) > 2
    for stream in streams:
        again = socket.create_connection(address, DEADLINE)
        with again, contextlib.suppress(ConnectionError):
            again.sendall(b"".join(stream.units))
            again.makefile("rb").read()  # The acceptor must hang up by itself.
    assert not copy.destination.any()
    assert [it.payload for it in path.acceptor.poll_notifications()] == [b"once"]
    assert path.link() == link


def refusal(path, change):
    """Dial while `change` alters every attempt, and return the error. It returns None to pass."""
    altered = []

    def fault(stream, unit):
        if (replacement := change(stream, unit)) is None:
            return [unit]
        altered.append(stream)
        return [replacement]

    path.relay.fault = fault
    connection = path.dial()
    eventually(lambda: altered or connection.is_connected(), "the change")
    assert altered
    receiver = altered[0].reverse
    eventually(lambda: receiver.has_ended or connection.is_connected(), "the receiver's refusal")
    with pytest.raises((AuthError, PeerUnavailable, ConnectTimeout)) as caught:
        connection.wait(0.01)
    assert not any(it.link for end in ENDS for it in Hooks(path.agents[end]).peers().values())
    return caught.value


@pytest.mark.parametrize(
    "place",
    [
        *(f"Hello.{name}" for name in ("scope", "alias", "run", "wanted_run", "nonce")),
        *("Challenge.nonce", "Challenge.proof", "LaneHello.lane_token"),
    ],
)
def test_a_flipped_bit_in_the_handshake(place):
    message, name = place.split(".")

    def flip(stream, unit):
        if (fields := fields_of(unit)).get("type") == message:
            value = fields[name].encode() if isinstance(fields[name], str) else fields[name]
            return flipped(unit, unit.rindex(value) + len(value) - 1)
        return None

    with Path() as path:
        refusal(path, flip)


@pytest.mark.parametrize("kind", ["control", "lane"])
@pytest.mark.parametrize(
    ("sender", "number"),
    # These are each end's hello, its Finished, and before that the server's EncryptedExtensions.
    [("dialler", 0), ("dialler", 1), ("acceptor", 0), ("acceptor", 1), ("acceptor", 2)],
)
def test_a_flipped_bit_in_the_handshake_of_tls(kind, sender, number):
    def flip(stream, unit):
        # TLS 1.3 ignores a ChangeCipherSpec, which is six bytes long.
        records = [it for it in stream.units if is_record(it) and len(it) > 6]
        if (stream.kind, stream.sender) == (kind, sender) and records[number:] == [unit]:
            return flipped(unit, 20)  # In a hello, this is in the random bytes.
        return None

    with Path() as path:
        refusal(path, flip)
        path.relay.fault = lambda stream, unit: [unit]
        assert path.dial().wait(DEADLINE).encryption == "all"  # The error was not a lasting one.


def test_two_lanes_that_are_swapped_from_their_start():
    """Each lane then reaches the place of the other, with the right lane token for that place."""
    lanes = []

    def swap_hellos(stream, unit):
        if fields_of(unit).get("type") == "LaneHello" and len(lanes) < 2:
            lanes.append(stream)
            if len(lanes) == 2:
                lanes[0].sink.sendall(b"".join([unit, *lanes[0].units[1:]]))
                return lanes[0].units[:1]
        return [] if lanes == [stream] else [unit]

    with Path() as path:
        path.relay.fault = swap_hellos
        path.connect()
        eventually(lambda: all(lane.has_ended for lane in lanes), "the end of both lanes")
        assert len(path.relay.recorded("control", "dialler")) > 1


@pytest.mark.parametrize("what", ["everything", "records"])
def test_an_acceptor_that_is_played_again_to_the_dialler(path, what):
    (recording,), played = path.relay.recorded("control", "acceptor"), []

    def replay(stream, unit):
        number = len(stream.units) - 1
        if (stream.kind, stream.sender) != ("control", "acceptor") or stream is recording:
            return [unit]
        if what == "records" and not is_record(unit):
            return [unit]
        played.append(stream)
        return recording.units[number : number + 1]

    path.relay.fault = replay
    Hooks(path.dialler).break_link("acceptor")
    eventually(lambda: played and played[0].reverse.has_ended, "the dialler's refusal")
    assert not path.link()
    with pytest.raises(MeshError):
        path.dial().wait(0.01)


def strip(encrypt, rewritten, addresses):
    """Rewrite the handshake to say that the ends want no encryption."""
    lies = {"Hello": {"encrypt": False}, "Challenge": {"encrypts": False}}

    def lie(stream, unit):
        message = fields_of(unit).get("type")
        return with_fields(unit, **lies[message]) if message in rewritten else None

    with Path(encrypt, addresses) as path:
        assert isinstance(refusal(path, lie), AuthError)
        path.acceptor.register_tensor("data", payload := random_bytes(SMALL, 0))
        with pytest.raises(AuthError):
            path.dialler.remote("acceptor", "data").read().wait(DEADLINE)
        with pytest.raises(AuthError):
            path.dialler.notify("acceptor", payload.tobytes()).wait(DEADLINE)
        assert not path.relay.has_seen(payload.tobytes())
        said = {fields_of(unit).get("type") for it in path.relay.streams for unit in it.units}
        assert said - {"Signature"} == {"Hello", "Challenge"}


def strips(on):
    """Return the settings of the two ends, each with the messages in which a lie would matter."""
    return [
        (encrypt, rewritten)
        for encrypt in [(on, on), (on, False), (False, on)]
        for rewritten in (["Hello"], ["Challenge"], ["Hello", "Challenge"])
        if encrypt[0] is not False or rewritten == ["Challenge"]
    ]


@pytest.mark.parametrize(("encrypt", "rewritten"), strips(True), ids=str)
def test_a_request_for_encryption_that_is_stripped(encrypt, rewritten):
    strip(encrypt, rewritten, LOOPBACK)


@pytest.mark.system
def test_encryption_by_default_that_is_stripped():
    with Network() as network:
        host = network.wired_host()
        host.ip("address add 10.77.0.99/24 dev eth0")
        for case in strips(None):
            host.run(lambda it, *arguments: strip(*arguments), *case, (host.address, "10.77.0.99"))
