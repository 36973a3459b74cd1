"""The child process that makes links and runs checks. It returns its errors, and stays."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import meshrdma
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.selftest import requests
from meshrdma._cli.selftest.checks import Check, Effort, Ends
from meshrdma._cli.selftest.routes import Memories, Rail, Route
from meshrdma._cli.selftest.target import AgentOptions, target


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    is_refusal: bool = False  # The error is that both ends have found no path between them.
    rails: list[Rail] = field(default_factory=list)
    note: str | None = None
    paths: set[str] = field(default_factory=set)
    rate: float | None = None


class Initiator:
    def __init__(self, agent: meshrdma.PeerAgent, contact: str) -> None:
        self._agent, self._contact = agent, contact

    def run(self, route: Route, memories: Memories, check: Check | None, effort: Effort) -> Outcome:
        """Make the route's link if it is not up, and run the check if there is one."""
        try:
            link = self._agent.connect_to(
                self._contact, *route.rail or (None, None), transport=route.transport
            ).wait(effort.timeout)
            if route.rail is not None and link.rails != [route.rail]:
                raise CommandFailed(f"the link uses {link.rails}")
            outcome = Outcome(rails=link.rails, note=link.note)
            if check is None:
                return outcome
            ends = Ends(self._agent, link.peer_alias, memories, effort)
            rate = check(ends)
            ends.local.unregister()
            if link.rails != outcome.rails:
                raise CommandFailed(f"the link changed its rails to {link.rails}: {link.note}")
            return dataclasses.replace(outcome, note=link.note, paths=ends.paths, rate=rate)
        except Exception as error:  # noqa: BLE001 - the report has it
            return Outcome(
                requests.summary(error), isinstance(error, meshrdma.TransportUnavailable)
            )


@contextlib.contextmanager
def initiator(options: AgentOptions, contact: str | None) -> Iterator[Initiator]:
    """Without a contact, the target is a second agent in this process."""
    with contextlib.ExitStack() as stack:
        contact = contact or stack.enter_context(target(options)).contact
        yield Initiator(stack.enter_context(options.start()), contact)
