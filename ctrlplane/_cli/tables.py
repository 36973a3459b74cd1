"""The tables of the `ctrlplane` command."""

from collections.abc import Mapping
from datetime import datetime

from ctrlplane._schema.events import Event
from ctrlplane._schema.models import AgentSummary
from ctrlplane._schema.topology import TopologyStatus
from ctrlplane._terminal import print_table

_MOST_LINKS = 50  # With more links than this, the table leaves out those that are up.


def agents(summaries: list[AgentSummary]) -> None:
    rows = [
        (
            *(agent.alias, agent.state, agent.host.name, agent.host.address),
            ",".join(agent.transports),
            ",".join(nic.name for nic in agent.nics),
            _labels(agent.labels),
        )
        for agent in summaries
    ]
    print_table(("ALIAS", "STATE", "HOST", "ADDRESS", "TRANSPORTS", "NICS", "LABELS"), rows)


def events(history: list[Event]) -> None:
    rows = [
        (
            datetime.fromtimestamp(event.time).astimezone().isoformat(timespec="seconds"),
            *(event.kind, event.alias, event.host),
            "" if event.peer is None else f"{event.peer} ({event.transport})",
            event.reason,
        )
        for event in history
    ]
    # Six folded columns would cut times and aliases into pieces that cannot be read or copied.
    print_table(("TIME", "EVENT", "AGENT", "HOST", "PEER", "REASON"), rows, fit=False)


def rules(status: TopologyStatus) -> None:
    rows = [
        (
            each.rule.kind,
            f"{_labels(each.rule.select) or 'everyone'} ({each.selected})",
            f"{_labels(each.rule.to)} ({each.selected_to})" if each.rule.to else "",
            each.rule.transport or "any",
            each.problem or "",
        )
        for each in status.rules
    ]
    if rows:
        print_table(("RULE", "SELECT", "TO", "TRANSPORT", "NOTE"), rows)
    else:
        print("no topology is declared")


def topology(status: TopologyStatus) -> None:
    rules(status)
    transports = ", ".join(f"{n} over {name}" for name, n in sorted(status.by_transport.items()))
    print(f"\n{status.up} of {status.wanted} wanted links are up", end="")
    print(f" ({transports})" if transports else "")
    mismatches = sum(link.state != "up" for link in status.links)
    shown = status.links[: _MOST_LINKS if len(status.links) <= _MOST_LINKS else mismatches]
    rows = [
        (
            *link.agents,
            link.state,
            *(it or "" for it in (link.transport, link.encryption, link.wanted_by, link.reason)),
        )
        for link in shown
    ]
    if rows:
        print_table(
            ("AGENT", "PEER", "STATE", "TRANSPORT", "ENCRYPTION", "WANTED BY", "REASON"), rows
        )


def _labels(labels: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(labels.items()))
