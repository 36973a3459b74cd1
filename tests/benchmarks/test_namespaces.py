"""The comparison's section between two network namespaces."""

import dataclasses
from pathlib import Path

import pytest

from benchmarks import floors
from benchmarks.compare import driver, hosts, lineup, programs
from benchmarks.compare.cases import MIB, TINY_READ
from meshrdma._cli.errors import CommandFailed
from tests.faults import isolation
from tests.support.needs import require

ENCRYPTED, UNENCRYPTED = lineup.VETH_PAIRS[:2]


@pytest.fixture
def ends(tmp_path, monkeypatch):
    isolation.require_namespaces()
    monkeypatch.setattr(programs, "LOGS", tmp_path)
    with hosts.two_namespaces() as ends:
        yield ends
    assert not any(Path(host.namespace).exists() for host in ends)


@pytest.mark.parametrize("entry", [ENCRYPTED, UNENCRYPTED], ids=lambda entry: entry.contender)
def test_a_pair_completes_a_case(ends, entry):
    with driver.connected_pair(entry, [TINY_READ], ends) as pair:
        assert pair.measure(TINY_READ, 0.001)[TINY_READ.name] > 0


def test_an_unencrypted_link_is_not_measured_as_an_encrypted_one(ends):
    entry = dataclasses.replace(ENCRYPTED, env={**ENCRYPTED.env, "MESHRDMA_ENCRYPT": "0"})
    with (
        pytest.raises(CommandFailed, match="encryption is none, not all"),
        driver.connected_pair(entry, [TINY_READ], ends),
    ):
        pass


def test_every_tls_floor_delivers_its_bytes(ends):
    require(floors.has_openssl_headers(), "OpenSSL's headers", "apt-get install libssl-dev")
    path = ends.initiator.namespace, ends.target.namespace, ends.target.address
    for buffers in lineup.TLS_FLOORS.values():
        assert floors.tls_stream(MIB, *path, seconds=0.001, **buffers).p50 > 0
