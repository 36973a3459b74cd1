"""`meshrdma doctor`: this host, its control plane, and the way to one peer."""

from dataclasses import dataclass

import ctrlplane
from ctrlplane._schema.errors import Unauthorized
from ctrlplane._terminal import print_table
from meshrdma._cli.control_plane import Venue
from meshrdma._cli.doctor import host as doctor_host
from meshrdma._cli.doctor.host import Check, Status
from meshrdma._cli.doctor.peer import Route, Walk


@dataclass
class Report:
    checks: list[Check]
    peer: Route | None = None

    def failure(self) -> str | None:
        failed = (check for check in self.checks if check.status == "failed")
        return next((f"{check.name} failed: {check.detail}" for check in failed), None)


def run(venue: Venue, peer: str | None) -> Report:
    with venue.client() as client:
        report = Report(list(doctor_host.checks()))
        try:
            aliases = client.list_agents(timeout=0)
        except ctrlplane.ControlPlaneError as error:
            is_optional = peer is None and venue.url is None and not isinstance(error, Unauthorized)
            status: Status = "lacking" if is_optional else "failed"
            remedy = "check --url and --token"
            report.checks.append(Check.from_message("control plane", status, str(error), remedy))
            return report
        where = f"scope {client.scope!r} at {client.url}"
    report.checks.append(Check("control plane", "ok", f"agents in {where}: {len(aliases)}"))
    if peer is not None:
        walk = Walk(venue, peer)
        report.checks += walk.checks()
        report.peer = walk.route
    return report


def show(report: Report) -> None:
    rows: list[tuple[str, str, str]] = []
    for check in report.checks:
        rows.append((check.name, check.status, check.detail))
        if check.remedy:
            rows.append(("", "", f"remedy: {check.remedy}"))
    print_table(("CHECK", "STATUS", "DETAIL"), rows)
