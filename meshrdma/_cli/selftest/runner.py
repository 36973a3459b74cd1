"""Runs the checks of each route in child processes, which it replaces after any failure."""

import dataclasses
from collections.abc import Iterator, Sequence

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.selftest import checks, requests, routes
from meshrdma._cli.selftest.buffers import HOST
from meshrdma._cli.selftest.checks import Check, Effort
from meshrdma._cli.selftest.hosts import TargetHost
from meshrdma._cli.selftest.initiator import Initiator, Outcome, initiator
from meshrdma._cli.selftest.inventory import Inventory
from meshrdma._cli.selftest.report import Row
from meshrdma._cli.selftest.routes import Memories, Route
from meshrdma._cli.selftest.target import AgentOptions


class Runner:
    def __init__(
        self, here: Inventory, there: TargetHost, options: AgentOptions, effort: Effort
    ) -> None:
        self._here, self._there, self._options, self._effort = here, there, options, effort
        self._child: children.Child | None = None
        self._serves: object = None  # the kind of route that the child was started for

    def run_all(self, only: Sequence[str]) -> Iterator[Row]:
        """Test the routes whose names contain one of `only`, or all if that is empty."""

        def is_wanted(name: str) -> bool:
            return not only or any(word in name for word in only)

        here, there = self._here, self._there.inventory
        rail_names = [routes.name_of((a.name, b.name)) for a in here.nics for b in there.nics]
        for route in routes.for_transports(here, there):
            wants_rails = route.transport == "rdma" and any(map(is_wanted, rail_names))
            if not is_wanted(route.name) and not wants_rails:
                continue
            link = self.link(route)
            if is_wanted(route.name):
                yield from self.run(route, link)
            for rail in routes.for_rails(here, there, link.rails) if wants_rails else ():
                if is_wanted(rail.name):
                    yield from self.run(rail, self.link(rail))
        if bool(here.nics) != bool(there.nics) and is_wanted("rdma"):
            lacking = "the peer" if here.nics else "this host"
            yield Row("rdma", skipped=f"{lacking} has no usable RDMA NIC")

    def link(self, route: Route) -> Outcome:
        return self._call(route, (HOST, HOST), None)

    def run(
        self, route: Route, link: Outcome, every: Sequence[Check] = checks.ALL
    ) -> Iterator[Row]:
        if link.error is not None:
            if route.is_optional and link.is_refusal:
                yield Row(route.name, skipped=link.error)
            else:
                yield Row(route.name, failures={"link": link.error})
            return
        nominal = routes.nominal_rate(self._here, self._there.inventory, link.rails)
        seen = set()
        for memories in route.memories:
            row = Row(route.name, *memories, rails=link.rails)
            row.nominal_bytes_per_second = None if route.transport == "local" else nominal
            # A further GPU runs the same code as the first, so only its bytes and rates are new.
            kinds = tuple(memory.partition(":")[0] for memory in memories), len(set(memories))
            for check in checks.RATES if kinds in seen else every:
                outcome = self._call(route, memories, check)
                if outcome.error is None:
                    row.passed.append(check.__name__)
                else:
                    row.failures[check.__name__] = outcome.error
                if outcome.rate is not None:
                    row.bytes_per_second[check.__name__] = outcome.rate
                row.paths = sorted({*row.paths, *outcome.paths})
                row.note = outcome.note or row.note
            seen.add(kinds)
            yield row

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill(self._options.timeout)

    def _call(self, route: Route, memories: Memories, check: Check | None) -> Outcome:
        try:
            child = self._child_for(route)
            child.begin(Initiator.run, route, memories, check, self._effort)
            # A transfer's own deadline comes first, since its error says more.
            outcome: Outcome = children.gather([child], 2 * self._effort.timeout)[0]
        except (CommandFailed, meshrdma.MeshError, OSError) as error:
            outcome = Outcome(requests.summary(error))
        if outcome.error is not None:
            self.stop()
        return outcome

    def _child_for(self, route: Route) -> children.Child:
        """Children are kept from one check to the next, since starting CUDA takes seconds."""
        serves = route.transport, route.encrypt, route.is_in_one_process
        if self._child is None or serves != self._serves:
            self.stop()
            contact = None if route.is_in_one_process else self._there.start_target(route.transport)
            options = dataclasses.replace(
                self._options, transport=route.transport, encrypt=route.encrypt
            )
            self._child = children.Child("the initiator", initiator, options, contact)
            self._serves = serves
        return self._child
