"""What meshrdma aims for, as ratios between figures of one run."""

from dataclasses import dataclass

from .results import Figures

_TCP_PEERS = ("nixl-tcp", "mooncake", "dlslime", "gloo")
_NIXL_TCP = ("nixl-tcp",)
_NIXL = ("nixl-local",)


@dataclass(frozen=True)
class Target:
    """A bound on how `contender` compares with the fastest of `baselines`, on one metric."""

    contender: str
    metric: str
    baselines: tuple[str, ...]
    bound: float
    # If true, the bound is a maximum on our time over theirs, and not a minimum on our speed over
    # theirs.
    bounds_time: bool = False
    baseline_metric: str | None = None

    def ratio(self, figures: Figures) -> float | None:
        """Return None unless the run measured every contender involved."""
        theirs = [(baseline, self.baseline_metric or self.metric) for baseline in self.baselines]
        if not {(self.contender, self.metric), *theirs} <= figures.keys():
            return None
        ours, best = figures[self.contender, self.metric], min(figures[key] for key in theirs)
        return ours / best if self.bounds_time else best / ours

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.bound if self.bounds_time else ratio >= self.bound


TARGETS = (
    Target("meshrdma-veth-tls", "read-64MiB", ("floors-veth-tls",), 0.85),
    *(
        Target("meshrdma-veth-tls", metric, ("nixl-veth",), 1)
        for metric in ("read-8B", "blocks-16KiB", "blocks-256B")
    ),
    Target("meshrdma-tcp", "read-8B", ("floors-tcp",), 1.3, bounds_time=True),
    Target("meshrdma-tcp", "read-8B-p99", _TCP_PEERS, 0.5, bounds_time=True),
    Target("meshrdma-tcp", "read-1MiB", _TCP_PEERS, 1),
    Target("meshrdma-tcp", "write-1MiB", _TCP_PEERS, 1),
    Target("meshrdma-tcp", "read-64MiB", _TCP_PEERS, 1),
    Target("meshrdma-tcp", "write-64MiB", _TCP_PEERS, 1),
    Target("meshrdma-tcp", "read-64MiB", _NIXL_TCP, 1.15),
    Target("meshrdma-tcp", "write-64MiB", _NIXL_TCP, 1.15),
    Target("meshrdma-tcp", "read-64MiB", ("floors-tcp",), 0.9),
    Target("meshrdma-tcp", "write-64MiB", ("floors-tcp",), 0.9, baseline_metric="read-64MiB"),
    Target("meshrdma-tcp", "blocks-16KiB", _NIXL_TCP, 2),
    Target("meshrdma-tcp", "blocks-256B", ("gloo",), 1),
    Target("meshrdma-local", "read-8B", _NIXL, 3),
    Target("meshrdma-local", "read-64MiB", _NIXL, 1),
    Target("meshrdma-local", "write-64MiB", _NIXL, 1),
    Target("meshrdma-local", "read-64MiB-small-pages", _NIXL, 1),
    Target("meshrdma-local", "write-64MiB-small-pages", _NIXL, 1),
    Target("meshrdma-local", "blocks-16KiB", _NIXL, 1.7),
    Target("meshrdma-local", "blocks-256B", _NIXL, 15),
    Target("meshrdma-empty", "read-8B", _NIXL, 15),
    Target("meshrdma-empty", "read-64MiB", ("floors-memcpy",), 0.9),
    Target("meshrdma-empty", "write-64MiB", ("floors-memcpy",), 0.9, baseline_metric="read-64MiB"),
    Target("meshrdma-empty", "blocks-256B", _NIXL, 50),
    *(
        Target(
            ours, "paged-kv", (ours,), most, bounds_time=True, baseline_metric="paged-kv-contiguous"
        )
        for ours, most in (("meshrdma-tcp", 2), ("meshrdma-local", 1.5))
    ),
    Target("meshrdma-tcp", "register-4KiB", _NIXL_TCP, 3, bounds_time=True),
    Target("meshrdma-local", "register-4KiB", _NIXL, 3, bounds_time=True),
    Target("meshrdma-tcp", "notify", _NIXL_TCP, 1, bounds_time=True),
    Target("meshrdma-local", "notify", _NIXL, 0.4, bounds_time=True),
    Target("meshrdma-tcp", "in-flight", _NIXL_TCP, 0.1, bounds_time=True),
    Target("meshrdma-busy", "after-computing", _NIXL_TCP, 0.6, bounds_time=True),
    *(
        Target(
            ours, "overtaking", (ours,), 0.05, bounds_time=True, baseline_metric="overtaking-long"
        )
        for ours in ("meshrdma-tcp", "meshrdma-local")
    ),
    Target("meshrdma-tcp", "threads-64", ("meshrdma-tcp",), 0.9, baseline_metric="threads-6"),
    Target("meshrdma-rdma", "read-8B", ("perftest",), 1.3, bounds_time=True),
    Target("meshrdma-rdma", "read-1MiB", ("perftest",), 0.95),
    Target("meshrdma-mesh", "mesh-up", ("dlslime-mesh",), 10),
    Target("meshrdma-mesh", "mesh-down", ("dlslime-mesh",), 30),
    Target(
        "meshrdma-star",
        "star-200",
        ("meshrdma-star",),
        15,
        bounds_time=True,
        baseline_metric="star-20",
    ),
    Target("vllm-mesh-tcp", "vllm-transfer", ("vllm-nixl-tcp",), 0.5, bounds_time=True),
    Target("vllm-mesh-tcp", "vllm-first-token", ("vllm-nixl-tcp",), 1, bounds_time=True),
    Target("vllm-mesh-local", "vllm-transfer", ("vllm-nixl-local",), 1, bounds_time=True),
    Target("vllm-mesh-local", "vllm-first-token", ("vllm-nixl-local",), 1, bounds_time=True),
)

# Both cables must carry a striped read. Probes alone put a few bytes on each, so ask for a share.
LEAST_CABLE_SHARE = 0.25


def lesser_cable_share(figures: Figures) -> float | None:
    shares = [value for (_, metric), value in figures.items() if metric.startswith("cable-")]
    return min(shares, default=None)
