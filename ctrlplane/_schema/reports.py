"""Keeps an agent's report small enough for a reverse proxy and for etcd."""

import itertools
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ctrlplane._schema.models import Report

V = TypeVar("V")

# By default nginx refuses a body of over 1 MiB, and etcd a value of over 1.5 MiB.
MOST_REPORT_BYTES = 1000 * 2**10


def fitted(report: Report) -> Report:
    """Return the report, without as much of its detail as it takes to fit.

    The reasons why links are down go first, then traffic and failures, then what links encrypt,
    and the links last.
    """
    while len(msgspec.json.encode(report)) > MOST_REPORT_BYTES:
        links, traffic, failures = report.links, report.traffic, report.failures
        if any(link.reason for link in links.values()):
            links = {alias: replace(link, reason=None) for alias, link in links.items()}
        elif traffic or failures:
            busiest = sorted(traffic.items(), key=lambda it: it[1].recent is None)
            traffic, failures = _first_half(dict(busiest)), failures[: len(failures) // 2]
        elif any(link.encryption for link in links.values()):
            links = {alias: replace(link, encryption=None) for alias, link in links.items()}
        elif links:
            links = _first_half(links)
        else:
            break
        report = replace(report, links=links, traffic=traffic, failures=failures)
    return report


def _first_half(table: dict[str, V]) -> dict[str, V]:
    return dict(itertools.islice(table.items(), len(table) // 2))
