"""Pulling weights, against a contiguous read of as many bytes and against the usual ways."""

import contextlib
import http.client
import http.server
import io
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from meshrdma import weights
from meshrdma._cli.children import Child, gather

from . import peak
from .figure import Figure
from .node import TRANSPORTS, Fleet, Node

_ROUNDS = 9
_READERS = 6

_kept: dict[str, Any] = {}  # in each child


def measure_gpt2() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, trainer = fleet.pair()
            reader.call(_build, _gpt2, False)
            publishing, digest = trainer.call(_publish, _gpt2)
            pulling, contiguous, extra = reader.call(_pull, trainer.name, digest)
            what = f"{transport}, gpt2 into a model"
            yield Figure(what, pulling, "s", "contiguous", contiguous)
            yield Figure(f"{what}, extra peak memory", extra, "B")
            if transport == "tcp":
                yield Figure("publishing gpt2", publishing, "s")
                yield Figure(what, pulling, "s", "gloo broadcast", _gloo(trainer, reader, digest))
                saved = reader.call(_download, trainer.call(_serve_saved), digest)
                yield Figure(what, pulling, "s", "torch.save over HTTP", saved)


def measure_many() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, trainer = fleet.pair()
            reader.call(_build, _small_tensors, False)
            _, digest = trainer.call(_publish, _small_tensors)
            pulling, contiguous, _ = reader.call(_pull, trainer.name, digest)
        yield Figure(
            f"{transport}, 10,000 tensors of 4 KiB", pulling, "s", "contiguous", contiguous
        )


def measure_spreading() -> Iterator[Figure]:
    import numpy as np

    state = {f"layer.{index}": np.full(2**19, index) for index in range(32)}
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet, fleet.control_plane.agent("trainer", transport) as trainer:
            weights.publish(trainer, "model", state, version=1).wait()
            sent = sum(fleet.node(f"reader-{n}").call(_pull_and_offer) for n in range(_READERS))
        one = sum(tensor.nbytes for tensor in state.values())
        yield Figure(
            f"{transport}, sent by the publisher to {_READERS} readers", sent, "B", "one copy", one
        )


def _gpt2(is_real: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    if is_real:
        return AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("openai-community/gpt2"))


def _small_tensors(is_real: bool) -> Any:
    import torch

    return {f"model.layers.{index}.weight": torch.rand(32, 32) for index in range(10_000)}


def _build(node: Node, make: Callable[[bool], Any], is_real: bool) -> None:
    _kept["model"] = model = make(is_real)
    state = model if isinstance(model, dict) else model.state_dict()
    _kept["tensors"] = list({tensor.data_ptr(): tensor for tensor in state.values()}.values())


def _digest() -> int:
    import xxhash

    return xxhash.xxh3_64_intdigest(
        b"".join(xxhash.xxh3_64_digest(it.contiguous().numpy()) for it in _kept["tensors"])
    )


@contextlib.contextmanager
def _checked(digest: int) -> Iterator[None]:
    for tensor in _kept["tensors"]:
        tensor.zero_()
    yield
    if _digest() != digest:
        raise AssertionError("the wrong weights arrived")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _publish(node: Node, make: Callable[[bool], Any]) -> tuple[float, int]:
    import numpy as np

    _build(node, make, True)
    node.agent.register_tensor("flat", np.ones(sum(it.nbytes for it in _kept["tensors"]), np.uint8))
    versions = iter(range(5))

    def publish() -> None:
        weights.publish(node.agent, "model", _kept["model"], version=next(versions)).wait()

    return statistics.median(_seconds(publish) for _ in range(5)), _digest()


def _pull(node: Node, peer: str, digest: int) -> tuple[float, float, int]:
    """Time a pull and a contiguous read. Both land in memory that torch has allocated."""
    import torch

    flat = node.agent.remote(peer, "flat")
    landing, pulls, reads = torch.zeros(flat.shape, dtype=torch.uint8), [], []
    with _checked(digest):
        level = peak.reset()
        for _ in range(_ROUNDS):
            pulls.append(_seconds(lambda: weights.pull(node.agent, "model", into=_kept["model"])))
            reads.append(_seconds(lambda: flat.read(landing).wait()))
        extra = peak.extra(level)
    return statistics.median(pulls), statistics.median(reads), extra


def _pull_and_offer(node: Node) -> int:
    pulled = weights.pull(node.agent, "model", offer=True, verify=True)
    return pulled.sources.get("trainer", 0)


def _gloo(trainer: Child, reader: Child, digest: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for rank, child in enumerate((trainer, reader)):
            child.begin(_broadcast, rank, folder, digest)
        return float(gather([trainer, reader])[1])


def _broadcast(node: Node, rank: int, folder: str, digest: int) -> float:
    import torch.distributed as dist

    def broadcast() -> None:
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in _kept["tensors"]]:
            work.wait()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with _checked(digest) if rank else contextlib.nullcontext():
        seconds = statistics.median(_seconds(broadcast) for _ in range(5))
    dist.destroy_process_group()
    return seconds


def _serve_saved(node: Node) -> int:
    """Serve the model over HTTP. It is saved beforehand, just as it is published beforehand."""
    import torch

    torch.save(_kept["model"].state_dict(), saved := io.BytesIO())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Length", str(saved.tell()))
            self.end_headers()
            self.wfile.write(saved.getbuffer())

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def _download(node: Node, port: int, digest: int) -> float:
    import torch

    def download() -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/")
            _kept["model"].load_state_dict(torch.load(io.BytesIO(connection.getresponse().read())))

    with _checked(digest):
        return statistics.median(_seconds(download) for _ in range(3))
