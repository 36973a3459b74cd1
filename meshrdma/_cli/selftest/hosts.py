"""The host on which targets run: this one, or one that runs `meshrdma selftest --serve`."""

import dataclasses
import operator
from typing import Protocol

import msgspec

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.selftest import requests
from meshrdma._cli.selftest.inventory import Inventory
from meshrdma._cli.selftest.target import AgentOptions, target


class TargetHost(Protocol):
    inventory: Inventory

    def start_target(self, transport: str) -> str:
        """Replace the target with a new process, and return its contact."""

    def stop_target(self) -> None: ...


class ThisHost:
    def __init__(self, inventory: Inventory, options: AgentOptions) -> None:
        self.inventory = inventory
        self._options = options
        self._child: children.Child | None = None

    def start_target(self, transport: str) -> str:
        self.stop_target()
        options = dataclasses.replace(self._options, transport=transport)
        self._child = children.Child("the target", target, options)
        self._child.begin(operator.attrgetter("contact"))
        return str(children.gather([self._child], options.timeout)[0])

    def stop_target(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill(self._options.timeout / 2)


class _Describe(msgspec.Struct, tag=True):
    pass


class _Start(msgspec.Struct, tag=True):
    transport: str


class _Stop(msgspec.Struct, tag=True):
    pass


class OtherHost:
    def __init__(self, agent: meshrdma.PeerAgent, contact: str, timeout: float) -> None:
        self._agent = agent
        self._timeout = 2 * timeout  # The other host must have time to report its own timeout.
        self._peer = agent.connect_to(contact).wait(timeout).peer_alias
        self.inventory = msgspec.convert(self._ask(_Describe()), Inventory)

    def start_target(self, transport: str) -> str:
        return str(self._ask(_Start(transport)))

    def stop_target(self) -> None:
        self._ask(_Stop())

    def _ask(self, request: msgspec.Struct) -> object:
        return requests.ask(self._agent, self._peer, request, self._timeout)


def start_serving(agent: meshrdma.PeerAgent, host: ThisHost) -> None:
    """Answer an `OtherHost` until the agent shuts down."""

    def handle(peer: str, request: _Describe | _Start | _Stop) -> object:
        if isinstance(request, _Start):
            return host.start_target(request.transport)
        if isinstance(request, _Stop):
            host.stop_target()
            return None
        return host.inventory

    requests.start_answering(agent, _Describe | _Start | _Stop, handle)
