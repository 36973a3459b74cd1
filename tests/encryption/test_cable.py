"""What a capture of the cable between two hosts shows, while their agents do everything."""

import base64
import collections
import hmac
import os
import secrets
import struct

import numpy as np
import pytest

import ctrlplane
from ctrlplane._schema import pair_keys, tokens
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma import weights
from meshrdma._testing import Hooks, record_tls_keys
from tests.encryption.cable import Capture, joined_hosts, reassemble, spellings
from tests.faults.network import Network
from tests.support.waiting import DEADLINE

TOKEN = "the-token-of-the-administrator"
SCOPE = "team"
LARGE = 2**20 + 4096  # A message of this size goes through a lane.
PIECE = 16

# These pass over a link, and so show if it is not encrypted.
ON_LINKS = {
    *(f"{size} {op}" for size in ("small", "large", "batched") for op in ("read", "write")),
    *("region name", "notification", "small message", "large message"),
}


@pytest.fixture
def hosts():
    with Network() as network:
        hosts = joined_hosts(network)
        for host in hosts:
            host.run(record_keys)
        yield hosts


def record_keys(it):
    """Keep every key that signs or derives anything in this process, and those of TLS."""
    it.tls_keys, it.hmac_keys = record_tls_keys(), set()

    def recording(function):
        def record(key, *arguments, **options):
            it.hmac_keys.add(bytes(key))
            return function(key, *arguments, **options)

        return record

    hmac.new, hmac.digest = recording(hmac.new), recording(hmac.digest)


class Secrets(collections.defaultdict):
    """What must not show on the cable, as a list of values for each name."""

    def __init__(self):
        super().__init__(list)
        self["token"] = [TOKEN]
        private = tokens.server_private_key(TOKEN).private_numbers().private_value
        self["server's key"] = [private.to_bytes(32)]
        self["link key"] = [tokens.link_key(TOKEN, SCOPE)]

    def text(self, name):
        self[name].append(f"secret-{secrets.token_hex(8)}")
        return self[name][-1]

    def payload(self, name, size):
        """One marker fills it, so the search finds any part of it that shows."""
        self[name].append(secrets.token_bytes(min(size, PIECE)))
        return np.resize(np.frombuffer(self[name][-1], np.uint8), size)

    def add_those_of(self, host):
        for name, value in host.run(lambda it: Hooks(it.agent).secrets()).items():
            self[name].append(value)
        self["TLS key"] += host.run(lambda it: it.tls_keys)
        self["derived key"] += host.run(lambda it: it.hmac_keys)


def serve_control_plane(it, address, has_token):
    if has_token:
        it.ctrl = ctrlplane.embedded(address, token=TOKEN)
    else:
        it.ctrl = ServerThread(Settings(host=address, port=0, insecure=True))
    return "http://" + it.ctrl.url.partition("://")[2]


def start_members(hosts, hidden, token=TOKEN, settings=({}, {})):
    """The owner's host runs the control plane, which the user reaches over the cable."""
    user, owner = hosts
    url = owner.run(serve_control_plane, owner.address, token is not None)
    for host, alias, options in zip(hosts, ("user", "owner"), settings, strict=True):
        labels = {"label": hidden.text("label")}
        host.start(url, alias, {"token": token, "scope": SCOPE, "labels": labels} | options)
    user.run(lambda it: it.agent.connect_to("owner").wait(DEADLINE).state)
    return url


def encryption_at(hosts):
    def ask(it, peer):
        return it.agent.connect_to(peer).wait(DEADLINE).encryption

    return [host.run(ask, peer.alias) for host, peer in (hosts, hosts[::-1])]


def register(host, hidden, contents):
    name = hidden.text("region name")

    def register(it):
        it.tensors[name] = contents.copy()
        it.agent.register_tensor(name, it.tensors[name])

    host.run(register)
    return name


def copy(it, op, peer, name, contents, is_batched):
    """Return what this end holds afterwards. A batch leaves a gap after each piece."""
    here = contents.copy()
    local, remote = it.agent.register_tensor(name, here), it.agent.get_handle(name, peer)
    offsets = np.arange(0, len(here), 2 * PIECE) if is_batched else [0]
    getattr(it.agent, f"{op}_many")(
        local,
        remote,
        local_offsets=offsets,
        remote_offsets=offsets,
        lengths=PIECE if is_batched else len(here),
    ).wait(DEADLINE)
    return here


def use_link(user, owner, hidden):
    for kind, size in (("small", 8), ("large", LARGE), ("batched", 2 * PIECE * 300)):
        for op in ("read", "write"):
            source, blank = hidden.payload(f"{kind} {op}", size), np.zeros(size, np.uint8)
            if kind == "batched":
                source.reshape(-1, 2, PIECE)[:, 1] = 0
            here, there = (blank, source) if op == "read" else (source, blank)
            name = register(owner, hidden, there)
            here = user.run(copy, op, owner.alias, name, here, kind == "batched")
            assert np.array_equal(here, source)
            assert np.array_equal(owner.contents(name), source)

    note = hidden.payload("notification", 100).tobytes()
    user.run(lambda it, peer: it.agent.notify(peer, note).wait(DEADLINE), owner.alias)
    assert owner.run(lambda it: it.agent.next_notification().wait(DEADLINE).payload) == note

    def receive(it, peer, room):
        it.agent.recv(peer, room).wait(DEADLINE)
        return room

    for kind, size in (("small", 100), ("large", LARGE)):
        message = hidden.payload(f"{kind} message", size)
        user.begin(receive, owner.alias, np.zeros_like(message))
        owner.run(lambda it, *what: it.agent.send(*what).wait(DEADLINE), user.alias, message)
        assert np.array_equal(user.finish(), message)


def use_control_plane(user, owner, hidden, url, token):
    key, model = hidden.text("name of a weight"), hidden.text("name of a model")
    state = {key: hidden.payload("weights", 100_000)}
    user.run(lambda it: weights.publish(it.agent, model, state, version=1).wait(DEADLINE))

    def pull(it):
        into = {key: np.zeros(100_000, np.uint8)}
        weights.latest(it.agent, model, timeout=DEADLINE)
        weights.pull(it.agent, model, into=into)
        return into[key]

    assert np.array_equal(owner.run(pull), state[key])

    command, argument, result = map(hidden.text, ["command", "argument", "result"])
    user.run(lambda it: it.agent.on_command(command, lambda job: [job.args, result]))

    def submit(it):
        with ctrlplane.Client(url, SCOPE, token) as client:
            return client.submit(command, argument).result(DEADLINE)

    assert user.run(submit) == [argument, result]


def shown(hosts, hidden):
    for host in hosts:
        hidden.add_those_of(host)
    records = [host.run(lambda it: Hooks(it.agent).record()) for host in hosts]
    for dialler, acceptor in (records, records[::-1]):
        name = pair_keys.dialler_name(SCOPE, dialler.alias, dialler.run)
        hidden["pair key"].append(pair_keys.pair_key(acceptor.contact.secret, name))
    for host in hosts:
        host.run(lambda it: it.agent.shutdown())  # Leaving sends requests too.
    capture = Capture(hosts[0])
    assert capture.nbytes > 3 * LARGE
    assert hidden["derived key"]
    return capture.shown(hidden)


@pytest.mark.parametrize("kind", ["administrator", "scoped"])
def test_nothing_shows_with_default_settings(hosts, kind):
    hidden, token = Secrets(), TOKEN
    if kind == "scoped":
        token = tokens.make_scoped(TOKEN, SCOPE)
        hidden["scoped token"] = [token, tokens.grant_of(token).secret]
    url = start_members(hosts, hidden, token)
    assert encryption_at(hosts) == ["all", "all"]
    use_link(*hosts, hidden)
    use_control_plane(*hosts, hidden, url, token)
    assert shown(hosts, hidden) == set()
    assert all(hidden[name] for name in ("TLS key", "owner secret", "record's secret"))


def test_nothing_shows_between_agents_that_are_linked_by_contact(hosts):
    hidden, (user, owner) = Secrets(), hosts
    user.start(None, "user", {"token": TOKEN, "scope": SCOPE})
    owner.start(None, "owner", {"token": TOKEN, "scope": SCOPE})
    hidden["contact"] = [user.contact, owner.contact]
    user.run(lambda it, contact: it.agent.connect_to(contact).wait(DEADLINE).state, owner.contact)
    use_link(user, owner, hidden)
    assert encryption_at(hosts) == ["all", "all"]
    assert shown(hosts, hidden) == set()
    assert all(hidden[name] for name in ("TLS key", "contact's secret"))


def test_with_encryption_off_at_both_ends_what_links_carry_shows_and_no_key_does(hosts):
    hidden = Secrets()
    hosts[1].run(lambda it: os.environ.update(MESHRDMA_ENCRYPT="0"))
    url = start_members(hosts, hidden, settings=({"encrypt": False}, {}))
    assert encryption_at(hosts) == ["none", "none"]
    use_link(*hosts, hidden)
    use_control_plane(*hosts, hidden, url, TOKEN)
    assert shown(hosts, hidden) == {*ON_LINKS, "weights", "name of a weight"}


def test_what_a_control_plane_without_a_token_carries_shows(hosts):
    """It speaks plain HTTP, so this shows that the search would find those secrets too."""
    hidden = Secrets()
    url = start_members(hosts, hidden, None)
    use_link(*hosts, hidden)
    use_control_plane(*hosts, hidden, url, None)
    assert shown(hosts, hidden) >= {
        *("owner secret", "record's secret", "pair key", "label", "command", "argument", "result")
    }


@pytest.mark.parametrize("end", ["dialler", "acceptor"])
def test_one_end_alone_cannot_turn_encryption_off(hosts, end):
    hidden, off = Secrets(), {"encrypt": False}
    start_members(hosts, hidden, settings=(off, {}) if end == "dialler" else ({}, off))
    assert encryption_at(hosts) == ["all", "all"]
    use_link(*hosts, hidden)
    assert shown(hosts, hidden) == set()


def test_the_search_finds_a_secret_that_is_encoded_and_cut_across_packets():
    def frame(number, flags, data):
        segment = struct.pack("!HHIIBB6x", 1, 2, number % 2**32, 0, 5 << 4, flags) + data
        return bytes(12) + b"\x08\x00" + struct.pack("!B8xB10x", 0x45, 6) + segment

    secret, first = secrets.token_bytes(16), 2**32 - 9
    texts = [base64.b64encode(bytes(lead) + secret + b"more") for lead in range(3)]
    for text in [secret, secret.hex().encode(), *texts]:
        parts = [frame(first + at, 0, text[at : at + 5]) for at in range(0, len(text), 5)]
        (stream,) = reassemble([frame(first - 1, 2, b""), *parts[::-1], parts[0]])
        assert stream == text
        assert any(each in stream for each in spellings(secret.hex()))
