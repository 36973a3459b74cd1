"""Compares the links that are wanted with those that agents report, and explains each gap."""

import difflib
import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from ctrlplane._schema.models import LinkReport, Report
from ctrlplane._schema.topology import LinkStatus, RuleStatus, TopologyStatus
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.state.cache import Fleet
from ctrlplane._server.state.keys import Seat
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.topology_index import Group, Pair

_UNREPORTED = LinkReport()


def survey(fleet: Fleet, reports: Reports, scope: str, most_links: int) -> TopologyStatus:
    """It lists up to `most_links` gaps, and as many links that are up."""
    members, plan = fleet.members(scope), fleet.plan(scope)
    said = {alias: reports.of(member) for alias, member in members.items()}
    pairs: dict[Pair, Literal["topology", "agent"] | None] = {}
    for alias, report in said.items():
        for other, link in report.links.items():
            if link.transport and alias < other and other in members:
                pairs[alias, other] = None
    for alias in members:
        for other in fleet.wished_by(Seat(scope, alias)):
            pairs[min(alias, other), max(alias, other)] = "agent"
    pairs.update(dict.fromkeys(plan.pairs(), "topology"))

    has_demands = any(rule.transport for rule in plan.topology.links)
    up, gaps, unwanted = [], [], 0
    for pair, wanted_by in pairs.items():
        transport = _transport(said, *pair)
        if wanted_by is None:
            if transport is not None:
                gaps.append(LinkStatus(pair, "unwanted", None, transport, None))
                unwanted += 1
        elif transport is None:
            gaps.append(LinkStatus(pair, "down", wanted_by, None, _reason(said, *pair)))
        elif has_demands and (demand := _unmet_demand(fleet, scope, pair, transport)):
            reason = f"it is still on {transport}, and the topology asks for {demand}"
            gaps.append(LinkStatus(pair, "down", wanted_by, transport, reason))
        else:
            up.append(LinkStatus(pair, "up", wanted_by, transport, None))
    return TopologyStatus(
        converged=not gaps,
        wanted=len(up) + len(gaps) - unwanted,
        up=len(up),
        unwanted=unwanted,
        by_transport=dict(Counter(str(link.transport) for link in up)),
        rules=[_rule_status(group, members) for group in plan.groups],
        links=[*_sample(gaps, most_links), *_sample(up, most_links)],
    )


def _transport(said: Mapping[str, Report], one: str, other: str) -> str | None:
    """Both must say so: one alone may be speaking of the other's last run."""
    if one not in said or other not in said:
        return None
    here = said[one].links.get(other, _UNREPORTED).transport
    return here if here == said[other].links.get(one, _UNREPORTED).transport else None


def _unmet_demand(fleet: Fleet, scope: str, pair: Pair, transport: str) -> str | None:
    views = [fleet.view(Seat(scope, one), other) for one, other in (pair, pair[::-1])]
    if any(view.spec is not None and view.spec.names_a_path for view in views):
        return None  # connect_to overrides the topology
    demand = views[0].planned and views[0].planned.transport
    return demand if demand and demand != transport else None


def _reason(said: Mapping[str, Report], one: str, other: str) -> str:
    for alias in (one, other):
        if alias not in said:
            return f"there is no agent {alias!r}"
    reasons = [
        f"{alias!r} says: {link.reason}"
        for alias, peer in ((one, other), (other, one))
        if (link := said[alias].links.get(peer, _UNREPORTED)).reason
    ]
    if len(reasons) == 2 and reasons[0].split(": ", 2)[2:] == reasons[1].split(": ", 2)[2:] != []:
        del reasons[1]  # past its name for the other, it says the same
    silent = [alias for alias in (one, other) if not said[alias].serial]
    return ". ".join(reasons) or (f"{silent[0]!r} has not reported yet" if silent else "connecting")


def _rule_status(group: Group, members: Mapping[str, Member]) -> RuleStatus:
    rule, problem = group.rule, None
    for side, labels in ((group.selected, rule.select), (group.others, rule.to or {})):
        if not side and problem is None:
            problem = _why_nobody(labels, members)
    if problem is None and len(group.selected | group.others) < 2:
        problem = "it matches only one agent"
    selected_to = None if rule.to is None else len(group.others)
    return RuleStatus(rule, len(group.selected), selected_to, problem)


def _why_nobody(labels: Mapping[str, str], members: Mapping[str, Member]) -> str:
    if not members or not labels:
        return "there are no agents"
    wanted = [f"{name}={value}" for name, value in labels.items()]
    present = {
        f"{name}={value}".casefold(): f"{name}={value}"
        for member in members.values()
        for name, value in member.record.labels.items()
    }
    for label in set(wanted) - set(present.values()):
        if close := difflib.get_close_matches(label.casefold(), present, 1, cutoff=0.8):
            return f"no agent has the label {label}; did you mean {present[close[0]]}?"
    return f"no agent has the labels {' '.join(wanted)}"


def _sample(links: list[LinkStatus], most: int) -> list[LinkStatus]:
    chosen = links[:: math.ceil(len(links) / most)] if len(links) > most else links
    return sorted(chosen, key=lambda link: link.agents)
