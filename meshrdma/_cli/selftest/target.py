"""The agent whose memory the checks read and write. It judges its own bytes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

import meshrdma
from meshrdma._cli.selftest import requests
from meshrdma._cli.selftest.buffers import Buffer, Window


@dataclass(frozen=True)
class AgentOptions:
    transport: str
    timeout: float
    token: str | None = field(default=None, repr=False)
    host: str | None = None
    encrypt: bool | None = None

    def start(self) -> meshrdma.PeerAgent:
        return meshrdma.start_direct_agent(
            transports=[self.transport],
            timeout=self.timeout,
            token=self.token,
            host=self.host,
            encrypt=self.encrypt,
        )


class Register(Struct, tag=True):
    """Replace the buffer with a new one."""

    name: str
    memory: str
    size: int
    seed: int


class Refill(Struct, tag=True):
    seed: int
    unregister_first: bool = False


class Compare(Struct, tag=True):
    """Answer with `Buffer.difference`."""

    seed: int
    window: Window


class Receive(Struct, tag=True):
    """Receive a message into the whole buffer."""


Request = Register | Refill | Compare | Receive


@contextlib.contextmanager
def target(options: AgentOptions) -> Iterator[meshrdma.PeerAgent]:
    buffer: Buffer | None = None

    def handle(peer: str, request: Request) -> str | None:
        nonlocal buffer
        if isinstance(request, Register):
            if buffer is not None:
                buffer.unregister()
            buffer = Buffer(agent, request.name, request.memory, request.size, request.seed)
        elif buffer is None:
            raise ValueError("no buffer has been registered")
        elif isinstance(request, Refill):
            if request.unregister_first:
                buffer.unregister()
            buffer.fill(request.seed)
        elif isinstance(request, Receive):
            agent.recv(peer, buffer.view(Window()), timeout=options.timeout).wait()
        else:
            return buffer.difference(request.seed, request.window)
        return None

    with options.start() as agent:
        requests.start_answering(agent, Request, handle)
        yield agent
