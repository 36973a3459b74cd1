"""The server refuses a topology that would stall it, and keeps the one that it has."""

import httpx
import pytest

from ctrlplane._schema.errors import Rejected
from ctrlplane._server.services import topology_size

_RULES = [
    {"kind": "full-mesh"},
    {"kind": "ring"},
    {"kind": "ring", "select": {"odd": "1", "low": "true"}},
    {"kind": "star", "to": {"low": "true"}},
    {"kind": "bipartite", "select": {"odd": "1"}, "to": {"low": "true"}},
]


@pytest.fixture
def agents(join):
    return [
        join(f"a{number}", odd=str(number % 2), low=str(number < 4).lower()) for number in range(7)
    ]


@pytest.mark.parametrize("rule", _RULES)
def test_the_limit_counts_the_links_that_a_rule_makes(client, agents, monkeypatch, rule):
    client.apply_topology({"links": [rule]})
    links = client.topology_status()["wanted"]
    monkeypatch.setattr(topology_size, "MAX_TOPOLOGY_LINKS", 2 * links - 1)
    with pytest.raises(Rejected, match=rf"expand to {2 * links} links among the 7 .* links\[0\]"):
        client.apply_topology({"links": [rule, rule]})
    assert client.get_topology() == {"links": [rule]}

    monkeypatch.setattr(topology_size, "MAX_TOPOLOGY_LINKS", 0)
    client.apply_topology({"links": [rule]})  # It is in force already.
    client.apply_topology({"links": []})


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_huge_body_is_refused_before_it_is_parsed(server, is_chunked):
    body = b'{"topology": {"links": [%s]}}' % b",".join([b'{"kind":"ring"}'] * 140_000)
    content = iter([body]) if is_chunked else body
    response = httpx.post(f"{server.url}/v1/topology", content=content, trust_env=False)
    assert response.status_code == 413
    assert "limit of 2097152 bytes" in response.json()["message"]
