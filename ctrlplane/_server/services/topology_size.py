"""Refuses a topology that expands to more links than a server can send out without stalling."""

from collections import defaultdict
from collections.abc import Mapping

from ctrlplane._schema.errors import Rejected
from ctrlplane._schema.limits import MAX_TOPOLOGY_LINKS
from ctrlplane._schema.topology import Rule, Topology
from ctrlplane._server.state.member import Member


def check_expansion(topology: Topology, members: Mapping[str, Member]) -> None:
    """Count each rule's links among the agents that are live now, without listing any."""
    everyone = {alias for alias, member in members.items() if not member.is_diagnostic}
    by_label: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for alias in everyone:
        for label in members[alias].record.labels.items():
            by_label[label].add(alias)

    def matching(labels: Mapping[str, str]) -> set[str]:
        return everyone.intersection(*(by_label[label] for label in labels.items()))

    def links_of(rule: Rule) -> int:
        selected = matching(rule.select)
        if rule.kind == "ring":
            return min(len(selected), _pairs(len(selected)))
        others = selected if rule.to is None else matching(rule.to)
        both = len(selected & others)
        return len(selected) * len(others) - both - _pairs(both)

    counts = [links_of(rule) for rule in topology.links]
    if sum(counts) > MAX_TOPOLOGY_LINKS:
        raise Rejected(
            f"the topology's rules expand to {sum(counts):,} links among the {len(everyone):,} "
            f"live agents, {max(counts):,} of them in links[{counts.index(max(counts))}], and the "
            f"limit is {MAX_TOPOLOGY_LINKS:,}; select fewer agents, since an agent also links to "
            "a peer when it first uses it"
        )


def _pairs(count: int) -> int:
    return count * (count - 1) // 2
