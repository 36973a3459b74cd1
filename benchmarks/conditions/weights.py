"""Pulling weights, against a contiguous read of as many bytes and against the usual ways."""

import collections
import contextlib
import ctypes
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

_ROUNDS = 7

_kept: dict[str, Any] = {}  # in each child


def measure_gpt2() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, trainer = fleet.pair()
            times, digest = _rounds(trainer, reader, _gpt2)
            what, contiguous = f"{transport}, gpt2 into a model", times["contiguous"]
            yield Figure(what, times["pull"], "s", "contiguous", contiguous)
            yield Figure(f"{what}, in place", times["in place"], "s", "contiguous", contiguous)
            if transport == "tcp":
                yield Figure("applying gpt2", times["apply"], "s", "memcpy", times["memcpy"])
                yield Figure("publishing gpt2, until the call returns", times["publish"], "s")
                gloo = _gloo(trainer, reader, digest)
                yield Figure(what, times["pull"], "s", "gloo broadcast", gloo)
                saved = reader.call(_download, trainer.call(_serve_saved), digest)
                yield Figure(what, times["pull"], "s", "torch.save over HTTP", saved)


def measure_many() -> Iterator[Figure]:
    for transport in TRANSPORTS:
        with Fleet(transport) as fleet:
            reader, trainer = fleet.pair()
            times, _ = _rounds(trainer, reader, _small_tensors)
        what, contiguous = f"{transport}, 10,000 tensors of 4 KiB", times["contiguous"]
        yield Figure(what, times["pull"], "s", "contiguous", contiguous)
        yield Figure(f"{what}, fetch alone", times["fetch"], "s", "contiguous", contiguous)


def measure_changed() -> Iterator[Figure]:
    import numpy as np

    state = {f"layer.{index}": np.random.rand(2**18) for index in range(50)}
    model = {key: np.zeros_like(tensor) for key, tensor in state.items()}
    with (
        Fleet("tcp") as fleet,
        fleet.control_plane.agent("trainer", "tcp") as trainer,
        fleet.control_plane.agent("reader", "tcp") as reader,
    ):
        for version in range(2):
            state["layer.17"] += 1
            weights.publish(trainer, "model", state, version=version).wait()
            before = reader.stats()["bytes_read"]
            weights.pull(reader, "model", into=model)
        moved = reader.stats()["bytes_read"] - before
    yield Figure("one of 50 tensors changed, moved", moved, "B", "that tensor", 2**21)


def measure_keys() -> Iterator[Figure]:
    with Fleet("tcp") as fleet:
        agents = [fleet.node(alias) for alias in ("trainer", "first", "second")]
        extra = sum(agent.call(_use_many_keys) for agent in agents)
    yield Figure("100,000 keys, three agents' peak memory beyond the weights", extra, "B")


def _use_many_keys(node: Node) -> int:
    """The weights here are the model and the agent's one copy of it."""
    import numpy as np

    model = {
        f"model.layers.{n // 10}.experts.{n % 10}.weight": np.full(8, n) for n in range(100_000)
    }
    level = peak.reset()
    if node.agent.alias == "trainer":
        weights.publish(node.agent, "model", model, version=1).wait()
    else:
        for tensor in model.values():
            tensor[:] = -1
        weights.pull(node.agent, "model", into=model, offer=True)
    return peak.extra(level) - 100_000 * 64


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


def _rounds(
    trainer: Child, reader: Child, make: Callable[[bool], Any]
) -> tuple[dict[str, float], int]:
    """Time each way of pulling in turn. Every pull gets a version in which all bytes are new."""
    reader.call(_build, make, False)
    trainer.call(_build, make, True)
    trainer.call(_register_flat)
    times = collections.defaultdict(list)
    for version, way in enumerate(("pull", "in place", "fetch") * _ROUNDS):
        seconds, digest = trainer.call(_publish, version)
        for name, taken in {
            "publish": seconds,
            **reader.call(_pull, way, trainer.name, digest),
        }.items():
            times[name].append(taken)
    return {name: statistics.median(each) for name, each in times.items()}, digest


def _register_flat(node: Node) -> None:
    import numpy as np

    node.agent.register_tensor("flat", np.ones(sum(it.nbytes for it in _kept["tensors"]), np.uint8))


def _publish(node: Node, version: int) -> tuple[float, int]:
    for tensor in _kept["tensors"]:
        tensor.add_(1)
    start = time.perf_counter()
    publishing = weights.publish(node.agent, "model", _kept["model"], version=version)
    seconds = time.perf_counter() - start
    publishing.wait()
    return seconds, _digest()


def _pull(node: Node, way: str, peer: str, digest: int) -> dict[str, float]:
    """Time a pull beside its baseline. Both land in memory that torch has allocated."""
    import torch

    agent, model, flat = node.agent, _kept["model"], node.agent.remote(peer, "flat")
    if "landing" not in _kept:
        _kept["landing"], _kept["other"] = torch.zeros((2, *flat.shape), dtype=torch.uint8)
    landing, other, times = _kept["landing"], _kept["other"], {}
    with _checked(digest):
        if way == "fetch":
            fetched = []
            times[way] = _seconds(lambda: fetched.append(weights.fetch(agent, "model").wait()))
            times["apply"] = _seconds(lambda: fetched.pop().apply(model))
            copy = other.data_ptr(), landing.data_ptr(), landing.nbytes
            times["memcpy"] = _seconds(lambda: ctypes.memmove(*copy))
        else:
            in_place = way == "in place"
            times[way] = _seconds(
                lambda: weights.pull(agent, "model", into=model, in_place=in_place)
            )
        times["contiguous"] = _seconds(lambda: flat.read(landing).wait())
    return times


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
