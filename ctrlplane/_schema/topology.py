"""A declared topology, and how it compares with the links that exist."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ctrlplane._schema.arguments import check_labels
from ctrlplane._schema.limits import MAX_QP_NUM, MAX_RULES
from ctrlplane._schema.models import Encryption

Kind = Literal["full-mesh", "ring", "star", "bipartite"]
TransportName = Literal["local", "rdma", "tcp"]

_TWO_SIDED = ("star", "bipartite")


class Rule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind
    select: dict[str, str] = {}
    to: dict[str, str] | None = None  # the hub, or the other side
    transport: TransportName | None = None
    qp_num: Annotated[int, Meta(ge=1, le=MAX_QP_NUM)] = 1

    def __post_init__(self) -> None:
        # This also runs on stored rules, so a stricter check could make a store unreadable.
        check_labels(self.select)
        check_labels(self.to)
        if self.kind in _TWO_SIDED and not self.to:
            side = "hub" if self.kind == "star" else "other side"
            raise ValueError(f"a {self.kind} rule needs `to`, with the labels of its {side}")
        if self.kind not in _TWO_SIDED and self.to is not None:
            raise ValueError(
                f"a {self.kind} rule takes no `to`; did you mean the kind 'bipartite'?"
            )


class Topology(Struct, frozen=True, forbid_unknown_fields=True):
    links: Annotated[list[Rule], Meta(max_length=MAX_RULES)]


class RuleStatus(Struct, frozen=True):
    rule: Rule
    selected: int
    selected_to: int | None
    problem: str | None  # why the rule produces no link


class LinkStatus(Struct, frozen=True, gc=False):
    agents: tuple[str, str]
    state: Literal["up", "down", "unwanted"]  # An "unwanted" link is up, and about to be dropped.
    wanted_by: Literal["topology", "agent"] | None
    transport: str | None
    reason: str | None  # why it is down
    encryption: Encryption | None = None  # None if it is down, or its agents do not say the same


class TopologyStatus(Struct, frozen=True):
    converged: bool  # whether every wanted link is up, and no other link is
    wanted: int
    up: int  # how many of the wanted links are up
    unwanted: int
    by_transport: dict[str, int]
    rules: list[RuleStatus]
    # Links that differ from what is wanted come first. A very long list is sampled evenly.
    links: list[LinkStatus]
