"""Which pairs of a scope's agents its topology links. It stores members, and never pairs."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator

from ctrlplane._schema.models import ConnectionSpec
from ctrlplane._schema.topology import Rule, Topology
from ctrlplane._server.state.member import Member

Pair = tuple[str, str]


def natural_order(alias: str) -> tuple[list[str], str]:
    """Puts rank-2 before rank-10."""
    parts = re.split("([0-9]+)", alias)
    parts[1::2] = [f"{len(digits.lstrip('0')):03}{digits.lstrip('0')}" for digits in parts[1::2]]
    return parts, alias


class Group:
    """The agents of one rule. Every kind but a ring links all of `selected` to all of `others`."""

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


class Ring(Group):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule)
        self._order: list[str] = []
        self._beside: dict[str, set[str]] = {}

    def place(self, alias: str, member: Member | None) -> None:
        was_in = alias in self.selected
        super().place(alias, member)
        if was_in == (alias in self.selected):
            return
        at = bisect.bisect_left(self._order, natural_order(alias), key=natural_order)
        if was_in:
            del self._order[at], self._beside[alias]
        else:
            self._order.insert(at, alias)
        order, size = self._order, len(self._order)
        for index in range(at - 1, at + 2) if size else ():
            one = order[index % size]
            self._beside[one] = {order[(index - 1) % size], order[(index + 1) % size]} - {one}

    def neighbours(self, alias: str) -> set[str]:
        return set(self._beside.get(alias, ()))

    def links(self, one: str, other: str) -> bool:
        return other in self._beside.get(one, ())


class Plan:
    def __init__(self, topology: Topology, members: Iterable[Member]) -> None:
        self.topology = topology
        self.groups = [(Ring if rule.kind == "ring" else Group)(rule) for rule in topology.links]
        for member in members:
            for group in self.groups if not member.is_visitor else ():
                group.place(member.seat.alias, member)

    def place(self, alias: str, member: Member | None) -> list[Pair]:
        """Take in a join or a departure. Returns the pairs that it may have changed."""
        changed: list[Pair] = []
        for group in self.groups:
            before = group.neighbours(alias)
            group.place(alias, None if member is None or member.is_visitor else member)
            affected = before ^ group.neighbours(alias)
            changed += [(alias, other) for other in affected]
            if isinstance(group, Ring):  # the two beside it part, or meet
                changed += itertools.combinations(affected, 2)
        return changed

    def neighbours(self, alias: str) -> set[str]:
        return set().union(*(group.neighbours(alias) for group in self.groups))

    def between(self, one: str, other: str) -> ConnectionSpec | None:
        """Of several rules, the first that names a transport counts, and the largest `qp_num`."""
        rules = [group.rule for group in self.groups if group.links(one, other)]
        if not rules or one == other:
            return None
        transport = next((rule.transport for rule in rules if rule.transport), None)
        return ConnectionSpec(transport, qp_num=max(rule.qp_num for rule in rules))

    def pairs(self) -> Iterator[Pair]:
        """Each once, with its aliases sorted."""
        for alias in set().union(*(group.selected | group.others for group in self.groups)):
            yield from ((alias, other) for other in self.neighbours(alias) if alias < other)
