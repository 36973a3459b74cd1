"""Keeps the parts of different runs and attempts from combining, with no barrier between ranks.

The ranks that publish together form a *group*. Rank 0 invites one process for each other rank, and
each accepts one invitation for life. Once all have accepted, rank 0 seals the group. A restarted
process is a stranger to that group, so its parts never combine with those of the run before.

Within a group, each rank counts its rollbacks, and only parts of the same *attempt* combine.
"""

import secrets

from msgspec import structs

from meshrdma.weights._directory import Member, Publisher


class Group:
    """One rank's side of the protocol. Its owner announces `member` whenever that changes."""

    def __init__(self, rank: int, world_size: int) -> None:
        id = secrets.token_hex(12)
        self.attempt = 0
        self.member = Member(id, rank, world_size, None)
        if rank == 0:
            self.member = Member(id, rank, world_size, id, [id, *[None] * (world_size - 1)])
        self._accepted: set[str | None] = {id}

    @property
    def id_for_parts(self) -> str | None:
        """The group's id, or None while this rank's parts must not combine with any others."""
        return self.member.group if self.member.rank or self.member.is_sealed else None

    @property
    def is_settled(self) -> bool:
        return self.id_for_parts is not None

    def advance(self, publishers: dict[str, Publisher]) -> bool:
        """Take the next step. Return whether the group is about to be sealed, but is not yet."""
        me, others = self.member, self._members(publishers)
        if me.rank == 0 and not me.is_sealed:
            self.member = self._invite(others)
        elif me.group is None:
            leader = next((it for it in others if me.id in it.invited), None)
            self.member = structs.replace(me, group=leader and leader.id)
        me = self.member
        everyone = [me, *others]
        if any(it.is_sealed and it.id == me.group for it in everyone):
            return False
        open_groups = {it.id for it in everyone if it.invited and not it.is_sealed}
        groups = open_groups if me.group is None else {me.group}
        ranks = {it.rank for it in everyone if it.group is None or it.group in groups}
        return len(ranks) == me.world_size

    def is_broken(self, publishers: dict[str, Publisher]) -> bool:
        """Tell whether a process that belonged to the group has left it."""
        me, others = self.member, self._members(publishers)
        present = {me.id, *(it.id for it in others)}
        if me.rank == 0:
            return not self._accepted <= present
        leader = next((it for it in others if it.id == me.group), None)
        if leader is None:
            return me.group is not None
        return leader.is_sealed and not set(leader.invited) <= present

    def _members(self, publishers: dict[str, Publisher]) -> list[Member]:
        me, members = self.member, (it.member for it in publishers.values())
        return [it for it in members if it and it.world_size == me.world_size and it.id != me.id]

    def _invite(self, others: list[Member]) -> Member:
        me = self.member
        self._accepted |= {it.id for it in others if it.group == me.id}
        free = {it.id: it for it in others if it.group is None}
        # An invitation lapses if its process ends, or joins another group, before it has accepted.
        invited = [id if id in self._accepted or id in free else None for id in me.invited]
        # If two ranks 0 invite one process, it accepts one of them, and the other tries again.
        taken = {id for it in others for id in it.invited}
        for candidate in reversed(free.values()):
            if invited[candidate.rank] is None and candidate.id not in taken:
                invited[candidate.rank] = candidate.id
        return structs.replace(me, invited=invited, is_sealed=set(invited) <= self._accepted)
