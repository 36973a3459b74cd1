"""Works out which pairs of a scope's agents its topology links.

It stores the agents that each rule matches and never the pairs, of which there can be millions.
"""

import bisect
import itertools
import re
from collections.abc import Iterable

from ctrlplane._schema.models import ConnectionSpec
from ctrlplane._schema.topology import Rule, Topology
from ctrlplane._server.state.member import Member

Pair = tuple[str, str]


def natural_order(alias: str) -> tuple[list[str], str]:
    """Return a sort key that puts rank-2 before rank-10."""
    parts = re.split("([0-9]+)", alias)
    parts[1::2] = [f"{len(digits.lstrip('0')):03}{digits.lstrip('0')}" for digits in parts[1::2]]
    return parts, alias


class RuleGroup:
    """The agents that one rule matches. Each of `selected` is linked to each of `others`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.selected: set[str] = set()
        self.others = self.selected if rule.to is None else set()

    def place(self, alias: str, member: Member | None) -> None:
        for side, labels in ((self.selected, self.rule.select), (self.others, self.rule.to)):
            if labels is not None and member is not None and member.matches(labels):
                side.add(alias)
            elif labels is not None:
                side.discard(alias)

    def neighbours(self, alias: str) -> set[str]:
        found: set[str] = set()
        if alias in self.selected:
            found |= self.others
        if alias in self.others and self.others is not self.selected:
            found |= self.selected
        found.discard(alias)
        return found

    def links(self, one: str, other: str) -> bool:
        return (one in self.selected and other in self.others) or (
            other in self.selected and one in self.others
        )


class Ring(RuleGroup):
    """The agents of a ring rule. Each is linked only to the two next to it in natural order."""

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._order: list[tuple[list[str], str]] = []  # the sort keys, which end in the aliases
        self._neighbours: dict[str, set[str]] = {}

    def place(self, alias: str, member: Member | None) -> None:
        was_in = alias in self.selected
        super().place(alias, member)
        if was_in == (alias in self.selected):
            return
        at = bisect.bisect_left(self._order, key := natural_order(alias))
        if was_in:
            del self._order[at], self._neighbours[alias]
        else:
            self._order.insert(at, key)
        order, size = self._order, len(self._order)
        for index in range(at - 1, at + 2) if size else ():
            before, one, after = (order[(index + step) % size][1] for step in (-1, 0, 1))
            self._neighbours[one] = {before, after} - {one}

    def neighbours(self, alias: str) -> set[str]:
        return set(self._neighbours.get(alias, ()))

    def links(self, one: str, other: str) -> bool:
        return other in self._neighbours.get(one, ())


class TopologyIndex:
    """The topology of one scope, applied to the agents that are live now."""

    def __init__(self, topology: Topology, members: Iterable[Member]) -> None:
        self.topology = topology
        self.groups = [
            (Ring if rule.kind == "ring" else RuleGroup)(rule) for rule in topology.links
        ]
        self._groups_of: dict[str, list[RuleGroup]] = {}  # those that match each alias, in order
        for member in members:
            if not member.is_diagnostic:
                for group in self.groups:
                    group.place(member.agent_key.alias, member)
                self._note_groups(member.agent_key.alias)

    def place(self, alias: str, member: Member | None) -> list[Pair]:
        """Record a join or a departure, and return the pairs whose link may have changed."""
        changed: list[Pair] = []
        for group in self.groups:
            before = group.neighbours(alias)
            group.place(alias, None if member is None or member.is_diagnostic else member)
            affected = before ^ group.neighbours(alias)
            changed += [(alias, other) for other in affected]
            if isinstance(group, Ring):  # The two agents next to it lose or gain a link.
                changed += itertools.combinations(affected, 2)
        self._note_groups(alias)
        return changed

    def neighbours(self, alias: str) -> set[str]:
        return set().union(*(group.neighbours(alias) for group in self._groups_of.get(alias, ())))

    def between(self, one: str, other: str) -> ConnectionSpec | None:
        """Return the link that the topology wants between two agents, if it wants one.

        If several rules match, the first transport that is named and the largest `qp_num` apply.
        """
        rules = [group.rule for group in self._groups_of.get(one, ()) if group.links(one, other)]
        if not rules or one == other:
            return None
        transport = next((rule.transport for rule in rules if rule.transport), None)
        return ConnectionSpec(transport, qp_num=max(rule.qp_num for rule in rules))

    def _note_groups(self, alias: str) -> None:
        if groups := [it for it in self.groups if alias in it.selected or alias in it.others]:
            self._groups_of[alias] = groups
        else:
            self._groups_of.pop(alias, None)
