"""Checks the path to one peer, stage by stage, and stops at the first stage that fails."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import meshrdma
from ctrlplane._schema.models import DIAGNOSTIC_LABEL, AgentRecord, Nic
from ctrlplane._schema.spelling import did_you_mean
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.doctor.host import Check
from meshrdma._cli.doctor.port import probe_port
from meshrdma._cli.links import encryption_text
from meshrdma._cli.units import size_text
from meshrdma._memory.test_pattern import PATTERN_BYTES, PATTERN_KEY, pattern_of
from meshrdma._wireup.encryption import CANNOT_ENCRYPT

_TIMEOUT = 15.0
_LOWER_THE_MTU = (
    "lower the MTU of both hosts to that of the path, or set net.ipv4.tcp_mtu_probing=1 on both"
)
_CHECK_THE_PEER = "run `meshrdma doctor` on the peer's host"


@dataclass(frozen=True)
class Route:
    """The link that was made to the peer."""

    alias: str
    transport: str | None
    passed_over: dict[str, str]
    rails: list[tuple[str, str]]
    note: str | None
    encryption: str | None


class PeerDiagnosis:
    """Starts an agent, and with it looks up, connects to and reads from one peer."""

    def __init__(self, control_plane: ControlPlaneOptions, alias: str) -> None:
        self.route: Route | None = None
        self._control_plane = control_plane
        self._alias = alias

    def checks(self) -> Iterator[Check]:
        labels = {DIAGNOSTIC_LABEL: "doctor"}
        with self._control_plane.agent(labels=labels, timeout=_TIMEOUT) as self._agent:
            for check in self._stages():
                yield check
                if check.status == "failed":
                    return

    def _stages(self) -> Iterator[Check]:
        if (record := self._agent._runtime.presence.fetch_record(self._alias)) is None:
            others = set(self._agent.list_agents()) - {self._agent.alias}
            hint = did_you_mean(self._alias, others, scan_all=True)
            detail = f"there is no agent {self._alias!r} in this scope{hint}"
            yield Check("lookup", "failed", detail, "list them with `ctrlplane agents`")
            return
        yield Check("lookup", "ok", f"{self._alias!r} runs on {record.host.name!r}")
        yield from self._link(record)
        yield from self._nic_pairs(record)
        yield self._read(record)

    def _link(self, record: AgentRecord) -> Iterator[Check]:
        where = f"{record.contact.address} port {record.contact.port}"
        remedy = "open that port in the firewall, or start the peer with advertise="
        runtime = self._agent._runtime
        try:
            passes_large_frames = runtime.event_loop.call(probe_port(runtime, record.contact))
        except (meshrdma.MeshError, OSError) as error:
            cause = str(error).partition("; ")[0]
            dial = Check("link", "lacking", f"only the peer can dial: {cause}", remedy)
        else:
            dial = Check("link", "ok", f"{where} accepts connections")
            if not passes_large_frames:
                detail = f"the path drops large frames: {where} answers only small messages"
                yield Check("link", "failed", detail, _LOWER_THE_MTU)
        proven = Check("authentication", "ok", "both ends proved that they are members")
        try:
            link = self._agent.connect_to(self._alias).wait(_TIMEOUT)
        except meshrdma.AuthError as error:
            yield dial
            yield Check.from_message("authentication", "failed", str(error), None)
        except meshrdma.TransportUnavailable as error:
            yield dial
            if CANNOT_ENCRYPT in str(error):  # This ends the handshake before the proofs.
                yield Check.from_message("encryption", "failed", str(error), _CHECK_THE_PEER)
            else:
                remedy = f"check transports=, and {_CHECK_THE_PEER}"
                yield from (proven, Check("transport", "failed", str(error), remedy))
        except meshrdma.MeshError as error:
            frozen = "see whether its process is stopped, or holds the GIL"
            yield Check("link", "failed", str(error), dial.remedy or frozen)
        else:
            self.route = Route(
                self._alias,
                link.transport,
                link.passed_over,
                link.rails,
                link.note,
                link.encryption,
            )
            yield from (dial, proven)
            details = [f"{link.transport} is used"]
            details += [f"not {name}: {reason}" for name, reason in link.passed_over.items()]
            yield Check("transport", "ok", "; ".join([*details, *filter(None, [link.note])]))
            yield _encryption(link)

    def _nic_pairs(self, record: AgentRecord) -> Iterator[Check]:
        """Try every pair of NICs. Rails are often separate networks, so only one pair need work."""
        own = self._agent._runtime.presence.record
        if not all("rdma" in each.transports for each in (own, record)):
            return
        remedy = "check the cable, that each has an address on one subnet, and the switch's MTU"
        works = False
        for here, there in itertools.product(_rdma_nics(own.nics), _rdma_nics(record.nics)):
            name = f"{here} to {there}"
            try:
                link = self._agent.connect_to(self._alias, here, there, transport="rdma")
                link.wait(_TIMEOUT)
                self._verify(record)
            except meshrdma.MeshError as error:
                yield Check(name, "lacking", str(error), remedy)
            else:
                works = True
                if note := link.note:
                    yield Check.from_message(
                        name, "lacking", f"a read was verified, but {note}", None
                    )
                else:
                    yield Check(name, "ok", "a read was verified")
        if not works:
            yield Check("NIC pairs", "failed", "both hosts have RDMA, but no pair works", remedy)

    def _read(self, record: AgentRecord) -> Check:
        assert self.route is not None
        try:
            self._agent.connect_to(self._alias, transport=self.route.transport).wait(_TIMEOUT)
            self._verify(record)
        except meshrdma.MeshError as error:
            return Check.from_message("read", "failed", str(error), _CHECK_THE_PEER)
        return Check(
            "read", "ok", f"{size_text(PATTERN_BYTES)} verified over {self.route.transport}"
        )

    def _verify(self, record: AgentRecord) -> None:
        runtime, received = self._agent._runtime, bytearray(PATTERN_BYTES)
        found = runtime.event_loop.call(runtime.link_manager.resolve(self._alias, [PATTERN_KEY]))
        remote = found[PATTERN_KEY]
        local = self._agent.register_tensor("received", received, "none")
        self._agent.read(self._alias, [(local, remote, 0, 0, PATTERN_BYTES)]).wait()
        if received != pattern_of(record.run):
            raise meshrdma.ChecksumMismatch(
                "the bytes that arrived are not the peer's; do not use this path"
            )


def _encryption(link: meshrdma.Connection) -> Check:
    detail = encryption_text(link.encryption)
    if link.encryption != "none":
        return Check("encryption", "ok", detail)
    if link.transport == "local":
        return Check("encryption", "ok", f"{detail}, since the link stays on this host")
    cause = "since the link is over loopback, or both ends have turned encryption off"
    return Check("encryption", "ok", f"{detail}, {cause}")


def _rdma_nics(nics: list[Nic]) -> list[str]:
    return [nic.name for nic in nics if nic.kind == "rdma" and nic.health == "AVAILABLE"]
