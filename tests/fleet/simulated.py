"""Joins members that have no data plane, so that a test can show the status page a large fleet."""

import msgspec

from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes, LinkReport, Report
from tests.control.support import record
from tests.support.waiting import DEADLINE


def full_mesh(client, size, *, cut_off):
    """Join `size` members, whose links are all up except those of the alias `cut_off`."""
    client.apply_topology({"links": [{"kind": "full-mesh"}]})
    aliases = [f"decode-{index}" for index in range(size)]
    down = LinkReport(None, "cannot be reached (timed out); check the firewall")
    for index, alias in enumerate(aliases):
        member = Membership(client, timeout=DEADLINE)
        mine = record(alias, role="decode", rack=str(index // 8))
        member.join(msgspec.structs.replace(mine, transports=["local", "rdma"]), Changes())
        links = {
            other: down
            if cut_off in (alias, other)
            else LinkReport("local" if index // 8 == at // 8 else "rdma")
            for at, other in enumerate(aliases)
            if other != alias
        }
        member.heartbeat(Report(1, links=links))
