"""The connector's figures, for vLLM's log and its Prometheus endpoint."""

import dataclasses
import statistics
from typing import Any, Self

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_SECONDS = [0.001 * 2**power for power in range(15)]
_HISTOGRAMS = {
    "xfer_time_seconds": ("Time from a load's first read to the end of its last.", _SECONDS),
    "load_time_seconds": (
        "Time from the start of a load until an engine step saw it end.",
        _SECONDS,
    ),
    "bytes_transferred": ("Bytes of one load into one worker.", [4**it for it in range(6, 19)]),
}
_COUNTERS = {
    "num_failed_transfers": "Loads that failed or were refused.",
    "num_kv_expired_reqs": "Requests whose blocks were freed because no decoder claimed them.",
}


@dataclasses.dataclass
class Stats(KVConnectorStats):
    """`data` maps each metric's name to its observations."""

    data: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, name: str, value: float) -> None:
        self.data.setdefault(name, []).append(value)

    def take(self) -> Self | None:
        taken, self.data = self.data, {}
        return type(self)(taken) if taken else None

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Self) -> Self:
        # The lists are copied, because vLLM gives the same data to its log and to Prometheus.
        names = self.data.keys() | other.data.keys()
        return type(self)({it: self.data.get(it, []) + other.data.get(it, []) for it in names})

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = {"loads": len(self.data.get("bytes_transferred", []))}
        for name, values in sorted(self.data.items()):
            if name in _COUNTERS:
                summary[name] = sum(values)
            else:
                summary[f"mean {name}"] = round(statistics.fmean(values), 4)
        return summary


class PromMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)
        metrics = {
            name: self._histogram_cls(f"vllm:mesh_{name}", text, labelnames, buckets=buckets)
            for name, (text, buckets) in _HISTOGRAMS.items()
        } | {
            name: self._counter_cls(f"vllm:mesh_{name}", text, labelnames)
            for name, text in _COUNTERS.items()
        }
        self._series = {
            (engine, name): metric.labels(*labels)
            for engine, labels in per_engine_labelvalues.items()
            for name, metric in metrics.items()
        }

    def observe(self, transfer_stats_data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for name, values in transfer_stats_data.items():
            series = self._series[engine_idx, name]
            for value in values:
                (series.inc if name in _COUNTERS else series.observe)(value)
