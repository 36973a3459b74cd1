"""Healing a torchft replica of GPT-2 with AdamW, against torchft's own HTTP transport."""

import contextlib
import importlib.util
import statistics
import time
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import xxhash

import meshrdma
from meshrdma._cli.children import Child
from meshrdma._cli.errors import CommandFailed

from .figure import Figure

_ROUNDS = 5
_TIMEOUT = timedelta(seconds=60)
_HTTP = "torchft's HTTP"
_AGENTS: dict[str, dict[str, Any]] = {
    "local": {},
    "tcp": {"transports": ["tcp"]},
    "encrypted tcp": {"transports": ["tcp"], "encrypt": True},
}


def measure() -> Iterator[Figure]:
    if importlib.util.find_spec("torchft") is None:
        raise CommandFailed("torchft is missing; run this under `scripts/in-layer integrations`")
    times: dict[str, list[float]] = {name: [] for name in (_HTTP, *_AGENTS)}
    with Child("source", _replica) as source, Child("receiver", _replica) as receiver:
        digest = source.call(_train)
        for step in range(0, 2 * _ROUNDS, 2):
            for name, samples in times.items():
                # A hypervisor may take back memory that is free for two seconds. Without the first
                # healing, whoever follows a slow contender would pay for getting it again.
                _heal(source, receiver, name, step)
                receiver.call(_drop)
                samples.append(_heal(source, receiver, name, step + 1))
                if receiver.call(_check_and_drop) != digest:
                    raise AssertionError(f"the wrong state arrived over {name}")
    for name in _AGENTS:
        median, baseline = statistics.median(times[name]), statistics.median(times[_HTTP])
        yield Figure(f"{name}, gpt2 with AdamW", median, "s", _HTTP, baseline)


def _heal(source: Child, receiver: Child, name: str, step: int) -> float:
    start = time.perf_counter()
    receiver.call(_receive, name, source.call(_send, name, step), step)
    source.call(_disallow, name)
    return time.perf_counter() - start


@contextlib.contextmanager
def _replica() -> Iterator[SimpleNamespace]:
    from torchft.checkpointing import HTTPTransport

    from meshrdma.integrations.torchft import MeshTransport

    with contextlib.ExitStack() as stack:
        transports = {_HTTP: HTTPTransport(_TIMEOUT, num_chunks=0)}  # as the Manager makes it
        for name, options in _AGENTS.items():
            agent = stack.enter_context(meshrdma.start_direct_agent(**options))
            transports[name] = MeshTransport(agent)
        for transport in transports.values():
            stack.callback(transport.shutdown)
        yield SimpleNamespace(transports=transports)


def _train(replica: SimpleNamespace) -> str:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    optimizer.step()
    optimizer.zero_grad()
    replica.state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return _digest(replica.state)


def _send(replica: SimpleNamespace, name: str, step: int) -> str:
    replica.transports[name].send_checkpoint([1], step, replica.state, _TIMEOUT)
    return replica.transports[name].metadata()


def _receive(replica: SimpleNamespace, name: str, metadata: str, step: int) -> None:
    replica.state = replica.transports[name].recv_checkpoint(0, metadata, step, _TIMEOUT)


def _disallow(replica: SimpleNamespace, name: str) -> None:
    replica.transports[name].disallow_checkpoint()


def _drop(replica: SimpleNamespace) -> None:
    del replica.state


def _check_and_drop(replica: SimpleNamespace) -> str:
    return _digest(vars(replica).pop("state"))


def _digest(state: dict[str, Any]) -> str:
    digest = xxhash.xxh3_128(repr(state["optimizer"]["param_groups"]).encode())
    for tensors in (state["model"], *state["optimizer"]["state"].values()):
        for tensor in tensors.values():
            digest.update(tensor.numpy())
    return digest.hexdigest()
