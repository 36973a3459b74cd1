"""Measures hand-offs between two real vLLM servers. It runs under `scripts/with-vllm`."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.integrations.vllm import models
from tests.integrations.vllm.kv_support import alone, decode, prefill, tokens_from
from tests.integrations.vllm.servers import Server, free_port, serving

TOKENS = 1024
_WARM_UPS, _REPEATS = 3, 15
# Both run from the start of a load until the engine step that sees its end.
_TRANSFER_METRICS = {
    "MeshConnector": "vllm:mesh_load_time_seconds_sum",
    "NixlConnector": "vllm:nixl_xfer_time_seconds_sum",
}


def main(connector: str, output: Path) -> None:
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    with tempfile.TemporaryDirectory() as folder:
        # It has the KV cache of SmolLM2-135M, which is 47 MB for this prompt, and less to compute.
        models.make(folder, models.config(layers=30, heads=3, kv_heads=3, hidden_size=192))
        with serving(_server(folder, connector), _server(folder, connector)) as (source, target):
            for server in source, target:
                _unpin(server)
            samples = _measure(source, target, _TRANSFER_METRICS[connector])[_WARM_UPS:]
    transfer, first_token = map(statistics.median, zip(*samples, strict=True))
    output.write_text(json.dumps({"vllm-transfer": transfer, "vllm-first-token": first_token}))


def _server(folder: str, connector: str) -> Server:
    return Server(
        folder,
        kv_transfer_config={"kv_connector": connector, "kv_role": "kv_both"},
        kv_cache_memory_bytes=192 * 2**20,
        env={
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        },
    )


def _unpin(server: Server) -> None:
    """On CPU, NixlConnector pins the workers of both servers to one core."""
    for process in server.processes():
        for thread in process.threads():
            os.sched_setaffinity(thread.id, os.sched_getaffinity(0))


def _measure(source: Server, target: Server, metric: str) -> list[tuple[float, float]]:
    prompt, samples = models.prompt(TOKENS), []
    expected = alone(target, prompt).tokens[:1]
    for _ in range(_WARM_UPS + _REPEATS):
        parameters = prefill(source, prompt, cache_salt="kept")
        spent, loaded = target.metric(metric), tokens_from(target, "external_kv_transfer")
        began = time.perf_counter()
        got = decode(target, prompt, parameters, count=1)
        first_token = time.perf_counter() - began
        if got.tokens != expected or tokens_from(target, "external_kv_transfer") != loaded + TOKENS:
            raise RuntimeError("the decoder did not answer from the prefill server's KV cache")
        samples.append((target.metric(metric) - spent, first_token))
    return samples


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
