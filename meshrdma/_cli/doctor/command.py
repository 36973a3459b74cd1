"""`meshrdma doctor` checks this host, its control plane, and the path to one peer."""

from dataclasses import dataclass

import ctrlplane
from ctrlplane._schema.errors import Unauthorized
from ctrlplane._terminal import print_table
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.doctor import host
from meshrdma._cli.doctor.host import Check, Status
from meshrdma._cli.doctor.peer import PeerDiagnosis, Route


@dataclass
class Report:
    checks: list[Check]
    peer: Route | None = None

    def failure(self) -> str | None:
        failed = (check for check in self.checks if check.status == "failed")
        return next((f"{check.name} failed: {check.detail}" for check in failed), None)


def run(control_plane: ControlPlaneOptions, peer: str | None) -> Report:
    with control_plane.client() as client:
        report = Report(list(host.checks()))
        try:
            aliases = client.list_agents(timeout=0)
        except ctrlplane.ControlPlaneError as error:
            is_optional = (
                peer is None and control_plane.url is None and not isinstance(error, Unauthorized)
            )
            status: Status = "lacking" if is_optional else "failed"
            remedy = "check --url and --token"
            report.checks.append(Check.from_message("control plane", status, str(error), remedy))
            return report
        where = f"scope {client.scope!r} at {client.url}"
    report.checks.append(Check("control plane", "ok", f"agents in {where}: {len(aliases)}"))
    if peer is not None:
        diagnosis = PeerDiagnosis(control_plane, peer)
        report.checks += diagnosis.checks()
        report.peer = diagnosis.route
    return report


def show(report: Report) -> None:
    rows: list[tuple[str, str, str]] = []
    for check in report.checks:
        rows.append((check.name, check.status, check.detail))
        if check.remedy:
            rows.append(("", "", f"remedy: {check.remedy}"))
    print_table(("CHECK", "STATUS", "DETAIL"), rows)
