"""A declared topology, and how it compares with the links that exist."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ctrlplane._schema.limits import MAX_QP_NUM, MAX_RULES

Kind = Literal["full-mesh", "ring", "star", "bipartite"]
TransportName = Literal["local", "rdma", "tcp"]

TWO_SIDED = ("star", "bipartite")


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind
    select: dict[str, str] = {}
    to: dict[str, str] | None = None  # the hub, or the other side
    transport: TransportName | None = None
    qp_num: Annotated[int, Meta(ge=1, le=MAX_QP_NUM)] = 1

    def flaw(self) -> str | None:
        if self.kind in TWO_SIDED and not self.to:
            side = "hub" if self.kind == "star" else "other side"
            return f"a {self.kind} rule needs `to`, with the labels of its {side}"
        if self.kind not in TWO_SIDED and self.to is not None:
            return f"a {self.kind} rule takes no `to`; did you mean the kind 'bipartite'?"
        return None


class Topology(Struct, frozen=True, forbid_unknown_fields=True):
    links: Annotated[list[Rule], Meta(max_length=MAX_RULES)]


class RuleStatus(Struct, frozen=True):
    rule: Rule
    selected: int
    selected_to: int | None
    problem: str | None  # why it wants no link


class LinkStatus(Struct, frozen=True, gc=False):
    agents: tuple[str, str]
    state: Literal["up", "down", "unwanted"]  # the last: up, and about to be dropped
    wanted_by: Literal["topology", "agent"] | None
    transport: str | None
    reason: str | None  # why it is down


class TopologyStatus(Struct, frozen=True):
    converged: bool  # every wanted link is up, and no other
    wanted: int
    up: int  # of those that are wanted
    unwanted: int
    by_transport: dict[str, int]
    rules: list[RuleStatus]
    links: list[LinkStatus]  # gaps first; of very many, an even sample
