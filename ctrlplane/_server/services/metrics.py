"""Renders the metrics of one scope's agents, or of all agents, in Prometheus's format."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ctrlplane._schema.models import LATENCY_BOUNDS
from ctrlplane._server.services.reports import Reports
from ctrlplane._server.state.cache import StateCache
from ctrlplane._server.state.history_table import HistoryTable

_Samples = Mapping[tuple[str, ...], float]


class Metrics(Collector):
    def __init__(
        self, cache: StateCache, reports: Reports, history: HistoryTable, scope: str | None
    ) -> None:
        self._cache, self._reports, self._history, self._scope = cache, reports, history, scope

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_agents()
        yield from self._of_transfers()

    def _covers(self, scope: str) -> bool:
        return self._scope in (None, scope)

    def _of_agents(self) -> Iterator[Metric]:
        agents, regions, nbytes, up, down = (Counter[tuple[str, ...]]() for _ in range(5))
        for scope in filter(self._covers, self._cache.scopes()):
            for member in self._cache.members(scope).values():
                report = self._reports.of(member)
                agents[scope, self._reports.state_of(member)] += 1
                regions[scope,] += report.load.regions
                nbytes[scope,] += report.load.registered_bytes
                transports = Counter(link.transport for link in report.links.values())
                down[scope,] += transports.pop(None, 0)
                up.update({(scope, str(name)): count for name, count in transports.items()})
        jobs: _Samples = {
            key: count for key, count in self._cache.jobs.counts.items() if self._covers(key[0])
        }
        yield _gauge("agents", "Live agents.", ["scope", "state"], agents)
        lost = Counter[tuple[str, ...]](
            (agent.scope,) for agent in self._history.lost if self._covers(agent.scope)
        )
        yield _gauge("agents_lost", "Lost agents that have not come back.", ["scope"], lost)
        yield _gauge("regions", "Registered regions.", ["scope"], regions)
        yield _gauge("registered_bytes", "The size of all registered regions.", ["scope"], nbytes)
        yield _gauge(
            "link_ends_up", "Link ends that are up; a link has two.", ["scope", "transport"], up
        )
        yield _gauge("link_ends_down", "Link ends that are wanted but down.", ["scope"], down)
        yield _gauge("jobs", "Commands that have not expired.", ["scope", "state"], jobs)

    def _of_transfers(self) -> Iterator[Metric]:
        by_op = ["transport", "op"]
        transfers = CounterMetricFamily(
            "meshrdma_transfers", "Transfers that succeeded.", labels=by_op
        )
        nbytes = CounterMetricFamily(
            "meshrdma_transfer_bytes", "Bytes moved by successful transfers.", labels=by_op
        )
        errors = CounterMetricFamily(
            "meshrdma_transfer_errors", "Transfers that failed.", labels=["transport", "error"]
        )
        latency = HistogramMetricFamily(
            "meshrdma_transfer_seconds", "Time from submission to success.", labels=["transport"]
        )
        for transport, total in sorted(self._reports.totals(self._scope).items()):
            transfers.add_metric([transport, "read"], total.reads)
            transfers.add_metric([transport, "write"], total.writes)
            nbytes.add_metric([transport, "read"], total.bytes_read)
            nbytes.add_metric([transport, "write"], total.bytes_written)
            for name, count in sorted(total.errors.items()):
                errors.add_metric([transport, name], count)
            bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
            counts = itertools.accumulate([*total.latency_counts, *[0] * len(bounds)])
            buckets = list(zip(bounds, counts, strict=False))
            latency.add_metric([transport], buckets, total.latency_seconds)
        yield from (transfers, nbytes, errors, latency)


def _gauge(name: str, meaning: str, labels: list[str], samples: _Samples) -> Metric:
    family = GaugeMetricFamily(f"meshrdma_{name}", meaning, labels=labels)
    for values, number in sorted(samples.items()):
        family.add_metric(values, number)
    return family
