"""Compares the wanted links with those that agents report, and explains each mismatch."""

import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Literal, NamedTuple

from ctrlplane._schema.models import Encryption, LinkReport, Report
from ctrlplane._schema.spelling import did_you_mean
from ctrlplane._schema.topology import LinkStatus, RuleStatus, TopologyStatus
from ctrlplane._server.services.pacing import paced
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.keys import AgentKey
from ctrlplane._server.state.member import Member
from ctrlplane._server.state.topology_index import Pair, RuleGroup

_MOST_HINTS = 3  # of each kind. Each takes a few milliseconds of the event loop.
_UNREPORTED = LinkReport()


async def compare_links(
    cache: StateCache, reports: Reports, scope: str, runs: Container[str], most_links: int
) -> TopologyStatus:
    """Return a scope's status, with up to `most_links` mismatches and as many healthy links."""
    members = dict(cache.members(scope))
    reported = {alias: reports.of(member) async for alias, member in paced(members.items())}
    return summarize(cache, scope, await all_links(cache, scope, reported, runs), most_links)


class Links(NamedTuple):
    up: list[LinkStatus]
    mismatches: list[LinkStatus]
    by_transport: Counter[str]  # of those that are up
    unwanted: int


async def all_links(
    cache: StateCache, scope: str, reported: Mapping[str, Report], runs: Container[str]
) -> Links:
    """Return every link that the agents in `reported` have, or should have.

    An alias that is in `runs` but has no live agent belongs to a lost one, and is not misspelt.
    """
    names_transports = any(rule.transport for rule in cache.topology_index(scope).topology.links)
    up, mismatches, by_transport, unwanted = [], [], Counter[str](), 0
    members = cache.members(scope)
    hints: dict[str, str] = {}  # by absent alias
    async for pair, wanted_by in paced(_pairs(cache, scope, reported)):
        transport, encryption = _link_between(reported, *pair)
        if wanted_by is None:
            if transport is not None:
                mismatches.append(LinkStatus(pair, "unwanted", None, transport, None, encryption))
                unwanted += 1
        elif transport is None:
            reason = _reason(reported, *pair)
            for alias in pair:
                if alias in runs and alias not in members:
                    reason = f"{alias!r} is lost"
                elif alias not in members and alias not in hints and len(hints) < _MOST_HINTS:
                    hints[alias] = did_you_mean(alias, members)
                reason += hints.get(alias, "")
            mismatches.append(LinkStatus(pair, "down", wanted_by, None, reason))
        elif names_transports and (required := _missing_transport(cache, scope, pair, transport)):
            reason = f"it is still on {transport}, and the topology asks for {required}"
            mismatches.append(LinkStatus(pair, "down", wanted_by, transport, reason, encryption))
        else:
            up.append(LinkStatus(pair, "up", wanted_by, transport, None, encryption))
            by_transport[transport] += 1
    return Links(up, mismatches, by_transport, unwanted)


def summarize(cache: StateCache, scope: str, links: Links, most_links: int) -> TopologyStatus:
    members, groups = cache.members(scope), cache.topology_index(scope).groups
    suggest_for = [it for it in groups if not (it.selected and it.others)][:_MOST_HINTS]
    present = {
        f"{name}={value}": None
        for member in (members.values() if suggest_for else ())
        for name, value in member.record.labels.items()
    }
    return TopologyStatus(
        converged=not links.mismatches,
        wanted=len(links.up) + len(links.mismatches) - links.unwanted,
        up=len(links.up),
        unwanted=links.unwanted,
        by_transport=dict(links.by_transport),
        rules=[_rule_status(it, members, present if it in suggest_for else ()) for it in groups],
        links=[*sample(links.mismatches, most_links), *sample(links.up, most_links)],
    )


def _pairs(
    cache: StateCache, scope: str, reported: Mapping[str, Report]
) -> Iterator[tuple[Pair, Literal["topology", "agent"] | None]]:
    """Yield each pair once, with who wants its link. The cache may change between two pairs."""
    index = cache.topology_index(scope)
    for alias, report in reported.items():
        agent = AgentKey(scope, alias)
        planned, wanted = index.neighbours(alias), cache.related(agent)
        declared = set(cache.declared_peers(agent))
        for other in wanted.union(report.links):
            if alias < other if other in reported else other in declared:
                pair = (alias, other) if alias < other else (other, alias)
                yield pair, "topology" if other in planned else "agent" if other in wanted else None


def _link_between(
    reported: Mapping[str, Report], one: str, other: str
) -> tuple[str | None, Encryption | None]:
    """Return the transport and the encryption of two agents' link, which are None if it is down.

    Both ends must report each, because one end alone may mean a link to the other's previous run.
    """
    if one not in reported or other not in reported:
        return None, None
    here = reported[one].links.get(other, _UNREPORTED)
    there = reported[other].links.get(one, _UNREPORTED)
    if here.transport != there.transport:
        return None, None
    return here.transport, here.encryption if here.encryption == there.encryption else None


def _missing_transport(cache: StateCache, scope: str, pair: Pair, transport: str) -> str | None:
    """Return the transport that the topology requires, if the link is using another."""
    specs = [cache.spec_towards(AgentKey(scope, one), other) for one, other in (pair, pair[::-1])]
    if any(spec is not None and spec.names_a_path for spec in specs):
        return None  # A path that `connect_to` names overrides the topology.
    wanted = cache.topology_index(scope).between(*pair)
    required = wanted and wanted.transport
    return required if required and required != transport else None


def _reason(reported: Mapping[str, Report], one: str, other: str) -> str:
    for alias in (one, other):
        if alias not in reported:
            return f"there is no agent {alias!r}"
    reasons = [
        f"{alias!r} says: {link.reason}"
        for alias, peer in ((one, other), (other, one))
        if (link := reported[alias].links.get(peer, _UNREPORTED)).reason
    ]
    if len(reasons) == 2 and reasons[0].split(": ", 2)[2:] == reasons[1].split(": ", 2)[2:] != []:
        del reasons[1]  # Both ends give the same reason, apart from the alias in it.
    silent = [alias for alias in (one, other) if not reported[alias].serial]
    return ". ".join(reasons) or (f"{silent[0]!r} has not reported yet" if silent else "connecting")


def _rule_status(
    group: RuleGroup, members: Mapping[str, Member], present: Collection[str]
) -> RuleStatus:
    rule, problem = group.rule, None
    for side, labels in ((group.selected, rule.select), (group.others, rule.to or {})):
        if not side and problem is None:
            problem = _explain_no_match(labels, members, present)
    if problem is None and len(group.selected | group.others) < 2:
        problem = "it matches only one agent"
    selected_to = None if rule.to is None else len(group.others)
    return RuleStatus(rule, len(group.selected), selected_to, problem)


def _explain_no_match(
    labels: Mapping[str, str], members: Mapping[str, Member], present: Collection[str]
) -> str:
    """`present` has the labels from which to suggest one."""
    if not members or not labels:
        return "there are no agents"
    wanted = [f"{name}={value}" for name, value in labels.items()]
    missing = next((label for label in wanted if label not in present), None)
    if missing is not None and (hint := did_you_mean(missing, present)):
        return f"no agent has the label {missing}{hint}"
    return f"no agent has the labels {' '.join(wanted)}"


def sample(links: list[LinkStatus], most: int) -> list[LinkStatus]:
    chosen = links[:: math.ceil(len(links) / most)] if len(links) > most else links
    return sorted(chosen, key=lambda link: link.agents)
