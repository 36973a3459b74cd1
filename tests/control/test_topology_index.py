"""Compares the incremental topology index with computing every pair from scratch."""

import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from ctrlplane._schema.topology import Rule, Topology
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.topology_index import TopologyIndex

SELECTORS = st.sampled_from([{"role": "x"}, {"role": "y"}])
RULES = st.builds(
    Rule, st.sampled_from(["full-mesh", "ring"]), SELECTORS | st.just({})
) | st.builds(Rule, st.sampled_from(["star", "bipartite"]), SELECTORS | st.just({}), SELECTORS)
MOVES = st.tuples(st.integers(0, 11), st.sampled_from(["x", "y", None]))


def expected_pairs(rules, roles):
    def chosen(labels):
        return [f"r{n}" for n in sorted(roles) if labels.get("role", roles[n]) == roles[n]]

    found = []
    for rule in rules:
        side = chosen(rule.select)
        if rule.kind == "ring":
            found += zip(side, side[1:] + side[:1], strict=True)
        else:
            found += itertools.product(side, chosen(rule.to or rule.select))
    return {tuple(sorted(pair)) for pair in found if pair[0] != pair[1]}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(RULES, max_size=3), st.lists(MOVES, max_size=25))
def test_every_change_is_announced_and_the_pairs_are_right(rules, moves):
    index, roles, before = TopologyIndex(Topology(rules), ()), {}, set()
    for number, role in moves:
        roles = {n: each for n, each in (roles | {number: role}).items() if each}
        record = SimpleNamespace(labels={"role": role})
        member = Member(AgentKey("s", f"r{number}"), record, "", 1, 1, 1, 0, None) if role else None
        announced = {tuple(sorted(pair)) for pair in index.place(f"r{number}", member)}
        now = expected_pairs(rules, roles)
        listed = {(f"r{n}", other) for n in range(12) for other in index.neighbours(f"r{n}")}
        assert listed == now | {pair[::-1] for pair in now}
        assert now ^ before <= announced
        everyone = itertools.combinations(sorted(f"r{n}" for n in range(12)), 2)
        assert {pair for pair in everyone if index.between(*pair)} == now
        before = now
